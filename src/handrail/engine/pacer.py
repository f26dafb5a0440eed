"""The size of a step's prefill: as large as the device likes, and as small as those who wait for a token need."""

from collections.abc import Sequence

from handrail.core.runner import RunnerCapabilities

# The target seconds of a step while replies are streaming, and while none is. The second bounds how long a new request
# or a cancellation waits.
_STREAMING_STEP = 0.2
_QUIET_STEP = 1.0
_MOST_FIXED_SHARE = 0.25  # a step is made longer than its target, rather than spend more of its time on the fixed cost


class PrefillPacer:
    """An estimate of how many tokens a step can prefill without making other requests wait long.

    A large step has a fixed cost, such as widening 8-bit weights, and a cost for each token. The first is known if the
    runner timed its steps at load. The second is that of the last large step, so it follows the machine, the model and
    the context.
    """

    def __init__(self, capabilities: RunnerCapabilities) -> None:
        self._small_step = capabilities.speculative_budget
        self._max_batched_tokens = capabilities.max_batched_tokens
        self._timed = capabilities.step_seconds
        self._fixed, self._tokens_per_second = _fit(self._timed) if self._timed else (0.0, 8.0 * self._small_step)
        self._highest_rate = 2 * self._tokens_per_second

    def record(self, num_tokens: int, seconds: float, has_prefill: bool) -> None:
        if self._timed:
            if has_prefill and self._is_large(num_tokens):
                # The fixed cost varies, and a small step may not pay it at all, so a quick step counts only so far.
                self._tokens_per_second = num_tokens / max(seconds - self._fixed, num_tokens / self._highest_rate)
            return
        rate = num_tokens / max(seconds, 1e-6)
        # A small step's time is mostly that of reading the weights, so its rate counts only if it beats the estimate.
        if (has_prefill and num_tokens >= 2 * self._small_step) or rate > self._tokens_per_second:
            self._tokens_per_second = rate

    def prefill_budget(self, num_decodes: int) -> int:
        seconds = max(_STREAMING_STEP if num_decodes else _QUIET_STEP, self._fixed / _MOST_FIXED_SHARE)
        fits = int(self._tokens_per_second * (seconds - self._fixed)) - num_decodes
        # Where even a small step is too slow, a smaller one would only waste the pass over the weights.
        least = max(2 * self._small_step, num_decodes) if num_decodes else 6 * self._small_step
        return max(0, min(max(fits, least), self._max_batched_tokens - num_decodes))

    def _is_large(self, num_tokens: int) -> bool:
        """Return whether the cost for each token is a good part of such a step's time."""
        timed = self._timed[min(num_tokens, self._max_batched_tokens)]
        return timed > 1.5 * max(self._fixed, self._timed[1]) or num_tokens >= self.prefill_budget(1)


def _fit(seconds: Sequence[float]) -> tuple[float, float]:
    """Return the fixed seconds and the tokens per second of the line through the largest step and one half its size."""
    most = len(seconds) - 1
    half = most // 2
    per_token = max((seconds[most] - seconds[half]) / (most - half), seconds[most] / most / 100)
    fixed = max(0.0, seconds[most] - most * per_token)
    return fixed, most / (seconds[most] - fixed)
