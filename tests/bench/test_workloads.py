import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.bench.workloads import speed_of
from handrail.core.errors import EngineError

pytestmark = pytest.mark.once


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(2, 9))
def test_decoding_is_timed_only_while_every_sequence_runs(starts, new_tokens):
    """Steps take 3 s until the last sequence has started, and then 0.5 s."""
    starts, last = sorted(starts), max(starts)

    def tokens():
        for step in range(last + new_tokens):
            moment = 100 + 3 * min(step + 1, last + 1) + 0.5 * max(0, step - last)
            yield from ((index, moment) for index, start in enumerate(starts) if start <= step)
        pytest.fail("more tokens were read than are timed")

    speed = speed_of(100, tokens(), len(starts), new_tokens)
    assert (speed.first_token, speed.decoded_a_second) == pytest.approx((3 * (last + 1), 2 * len(starts)))


def test_sequences_that_take_turns_get_no_figure():
    with pytest.raises(EngineError, match="2 sequences did not run together"):
        speed_of(0, [(0, 1), (0, 2), (0, 3)], 2, 3)
