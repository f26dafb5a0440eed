"""How many prompt tokens a step may read without making anybody wait long."""

from handrail.core.runner import RunnerCapabilities

# Seconds for a step while replies are streaming, and otherwise; the second bounds the wait of a newcomer or a cancel.
_STREAMING_STEP = 0.2
_QUIET_STEP = 1.0


class Pacer:
    """Scales the last large step to the time allowed, so it follows the machine, the model and the context."""

    def __init__(self, capabilities: RunnerCapabilities) -> None:
        self._capabilities = capabilities
        self._tokens_a_second = 8.0 * capabilities.speculative_budget

    def record(self, tokens: int, seconds: float, read_prompt: bool) -> None:
        rate = tokens / max(seconds, 1e-6)
        # A small step pays for reading the weights, so it says little about a large one unless it was faster still.
        if (read_prompt and tokens >= 2 * self._capabilities.speculative_budget) or rate > self._tokens_a_second:
            self._tokens_a_second = rate

    def prompt_budget(self, decoding: int) -> int:
        fits = int(self._tokens_a_second * (_STREAMING_STEP if decoding else _QUIET_STEP)) - decoding
        # Where even a small step is too slow, reading less would only waste the pass over the weights.
        least = (
            max(2 * self._capabilities.speculative_budget, decoding)
            if decoding
            else 6 * self._capabilities.speculative_budget
        )
        return max(0, min(max(fits, least), self._capabilities.max_batched_tokens - decoding))
