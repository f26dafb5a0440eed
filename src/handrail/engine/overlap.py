"""The choice of whether to schedule the next step while the device runs this one, or to wait for its tokens."""

from collections.abc import Sequence

_MEMORY = 0.8
# Overlap makes a new request wait for one more step, and spends a row on a reply that has just ended.
_LEAST_GAIN = 0.01


class OverlapPolicy:
    """Running estimates of what overlap gains, and of what it costs.

    Overlap hides the host's time between two steps. It rules out drafts, because a draft follows from the latest token,
    and the position after a draft depends on how much of it was accepted. So whichever gains more is used.
    """

    def __init__(self, timed: Sequence[float]) -> None:
        """`timed` has the seconds of a step of 0, 1, 2... tokens, or is empty."""
        self._timed = timed
        self._host_seconds = self._decode_seconds = self._draft_gain = 0.0

    def record_host(self, seconds: float) -> None:
        """Record how long it took to deliver one step's outputs and to schedule the next."""
        self._host_seconds += (1 - _MEMORY) * (seconds - self._host_seconds)

    def record_decode(self, seconds: float) -> None:
        self._decode_seconds = seconds

    def record_draft_gain(self, gain: float) -> None:
        self._draft_gain += (1 - _MEMORY) * (gain - self._draft_gain)

    def pays(self, rows: int) -> bool:
        """Return whether to schedule the next step while one of `rows` tokens runs."""
        seconds = max(self._decode_seconds, self._timed[min(rows, len(self._timed) - 1)] if self._timed else 0.0)
        return self._host_seconds > seconds * max(_LEAST_GAIN, self._draft_gain)
