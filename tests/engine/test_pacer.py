import pytest

from handrail.core.runner import RunnerCapabilities
from handrail.engine.pacer import PrefillPacer

pytestmark = pytest.mark.once


def settled(seconds_for, decoding, most=512, at_load=None):
    timed = [at_load(tokens) for tokens in range(most + 1)] if at_load else ()
    pacer = PrefillPacer(RunnerCapabilities("fake", 10, most, speculative_budget=6, step_seconds=timed))
    for _ in range(10):
        tokens = pacer.prefill_budget(decoding) + decoding
        pacer.record(tokens, seconds_for(tokens), has_prefill=True)
    return tokens


def test_steps_shrink_to_a_fifth_of_a_second_only_while_somebody_streams():
    def seconds_for(tokens):
        return 0.03 + tokens / 200

    assert 0.15 < seconds_for(settled(seconds_for, decoding=2)) <= 0.2
    assert 0.9 < seconds_for(settled(seconds_for, decoding=0)) <= 1


def test_a_fast_machine_fills_the_step_and_a_slow_one_still_moves():
    assert settled(lambda tokens: tokens / 1e5, decoding=2) == 512
    assert settled(lambda tokens: 1 + tokens / 10, decoding=2) == 14


def widening(tokens):
    """Return the seconds of an 8B model in `int8` on a T4, by estimate. A large step widens all weights first."""
    return 0.035 + tokens / 2000 if tokens <= 64 else 0.135 + tokens / 2000


def test_a_large_fixed_cost_is_spread_over_enough_tokens():
    def share_of_the_best_rate(tokens):
        return tokens / widening(tokens) / (2048 / widening(2048))

    assert share_of_the_best_rate(settled(widening, 2, 2048)) < 0.4
    tokens = settled(widening, 2, 2048, at_load=widening)
    assert share_of_the_best_rate(tokens) > 0.8 and widening(tokens) <= 0.55


@pytest.mark.parametrize("slowdown", [0.7, 1, 3, 30])
def test_times_from_load_give_way_to_those_of_real_steps(slowdown):
    def at_load(tokens):
        return max(0.02, tokens / 4000)

    def seconds_for(tokens):  # as with a long context
        return max(0.02, slowdown * tokens / 4000)

    assert seconds_for(settled(seconds_for, 2, 2048, at_load)) == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize("stall", [3, 8, 600])
def test_one_stalled_step_does_not_keep_the_budget_low(stall):
    pacer = PrefillPacer(RunnerCapabilities("fake", 10, 2048, step_seconds=list(map(widening, range(2049)))))
    before = pacer.prefill_budget(1)
    pacer.record(400, stall, has_prefill=True)
    assert pacer.prefill_budget(1) < 64
    for _ in range(3):
        pacer.record(tokens := pacer.prefill_budget(1) + 1, widening(tokens), has_prefill=True)
    assert pacer.prefill_budget(1) == pytest.approx(before, rel=0.01)
