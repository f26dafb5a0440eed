import pytest

from handrail.core.runner import RunnerCapabilities
from handrail.engine.pacer import PrefillPacer

pytestmark = pytest.mark.once


def settled(seconds_for, decoding):
    pacer = PrefillPacer(RunnerCapabilities("fake", 10, max_batched_tokens=512, speculative_budget=6))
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
