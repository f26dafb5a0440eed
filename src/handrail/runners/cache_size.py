"""How large a KV cache to make."""

from handrail.core.errors import LoadError
from handrail.core.runner import BLOCK_SIZE
from handrail.core.settings import Settings

MIN_TOKENS = 256


def num_blocks(settings: Settings, context_length: int, bytes_per_token: int, room: int) -> int:
    """Blocks that fit in `room` bytes, and no more than a full batch of full contexts could use."""
    fits = room // max(1, bytes_per_token)
    needed = settings.cache_tokens or min(MIN_TOKENS, context_length)
    if needed > fits:
        fix = "Lower cache_tokens" if settings.cache_tokens else "Set quantize"
        raise LoadError(
            f"A KV cache of {needed:,} tokens needs {needed * bytes_per_token / 1e6:,.0f} MB, and "
            f"{max(0, room) / 1e6:,.0f} MB of memory is left for it. {fix}, or use a machine with more memory."
        ) from MemoryError()  # so that the load steps down to lighter weights
    tokens = settings.cache_tokens or min(fits, context_length * settings.max_batch_size)
    return -(-tokens // BLOCK_SIZE)
