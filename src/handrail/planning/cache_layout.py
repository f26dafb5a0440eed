"""What a model's cache costs, and how a budget is divided among blocks, window blocks and recurrent states."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from handrail.core.errors import LoadError
from handrail.core.runner import BLOCK_SIZE, blocks_for, sequences_with_states
from handrail.core.settings import Settings
from handrail.models.config import Attention, ModelConfig

KvDtype = Literal["float32", "float16", "int8"]  # the types in which `fused` can hold keys and values

_KV_BYTES = {"float32": 4, "float16": 2, "int8": 1}
_INT8_DIMS = 32  # an 8-bit head is padded to a multiple of this
_MIN_TOKENS = 256
_CHUNK_TOKENS = 512  # room in the window blocks for a prefill chunk, beyond the window itself
_MIN_STATES = 4
_STATES_PER_SEQUENCE, _SPARE_STATES = 3, 24  # see `CacheManager`


class CacheSize(NamedTuple):
    """The sizes of a cache's three pools, under the names that they have in `RunnerCapabilities`."""

    num_blocks: int
    num_window_blocks: int = 0
    num_states: int = 0

    @property
    def num_tokens(self) -> int:
        return self.num_blocks * BLOCK_SIZE

    def max_sequences(self, max_batch_size: int) -> int:
        """Return how many sequences can run at once, however short."""
        return min(max_batch_size, sequences_with_states(self.num_states) if self.num_states else self.num_blocks)


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """The bytes that a model's cache takes for each token and for each recurrent state."""

    token_bytes: int  # one token's keys and values, in the layers with full attention
    window_token_bytes: int = 0  # one token's keys and values, in the sliding layers
    sliding_window: int = 0  # the widest window of any sliding layer
    state_bytes: int = 0  # one sequence's state, in all recurrent layers together
    fused_dtype: KvDtype | None = None  # the type of keys and values, if this is `fused`'s cache
    convolution_values: int = 0  # the part of a state that `widened` has yet to add to `state_bytes`
    extra_states: int = 0  # the slots that the runner keeps for itself

    def widened(self, width: int) -> Self:
        """Convert a layout that counts one byte for each key or value to `width` bytes.

        A convolution's state takes that width too. A delta rule's stays in float32.
        """
        return replace(
            self,
            token_bytes=width * self.token_bytes,
            window_token_bytes=width * self.window_token_bytes,
            state_bytes=self.state_bytes + width * self.convolution_values,
            convolution_values=0,
        )

    def packed(self, context_length: int, gathered_bytes: int) -> Self:
        """Return the layout as `packed` has it, with two extra states, and no window that the context cannot pass.

        `gathered_bytes` is a token's keys and values in the largest layer, if attention copies a layer's context. It
        may widen that copy too.
        """
        layout = replace(self, token_bytes=self.token_bytes + 2 * gathered_bytes, extra_states=2)
        if self.sliding_window < context_length:
            return layout
        return replace(
            layout, token_bytes=layout.token_bytes + self.window_token_bytes, window_token_bytes=0, sliding_window=0
        )

    def bytes_of(self, size: CacheSize) -> int:
        tokens = size.num_blocks * self.token_bytes + size.num_window_blocks * self.window_token_bytes
        return BLOCK_SIZE * tokens + (size.num_states + self.extra_states) * self.state_bytes

    def least_size(self, tokens: int, context_length: int, max_batch_size: int) -> CacheSize:
        """Return the smallest cache that holds sequences with `tokens` tokens in all."""
        states = _MIN_STATES if self.state_bytes else 0
        if not self.window_token_bytes:
            return CacheSize(blocks_for(tokens), 0, states)
        # A long sequence needs window blocks for few of its tokens, and a short one for all. A quarter suits a mix.
        window = self.sliding_window + BLOCK_SIZE
        share = max(window, tokens // 4, tokens * window // context_length)
        return CacheSize(
            blocks_for(tokens), blocks_for(min(tokens, _CHUNK_TOKENS + min(share, max_batch_size * window))), states
        )

    def fewest_bytes(self, settings: Settings, context_length: int) -> int:
        """Return the least room for which `size_for` gives a cache."""
        tokens = _fewest_tokens(settings, context_length)
        return self.bytes_of(self.least_size(tokens, context_length, settings.max_batch_size))

    def size_for(self, room: int, settings: Settings, context_length: int) -> CacheSize:
        """Return the largest cache that fits in `room` bytes, up to what a full batch of full contexts could use."""

        def least(tokens: int) -> CacheSize:
            return self.least_size(tokens, context_length, settings.max_batch_size)

        tokens = _fewest_tokens(settings, context_length)
        if (needed := self.fewest_bytes(settings, context_length)) > room:
            fix = "Lower cache_tokens" if settings.cache_tokens else "Set quantize"
            raise LoadError(
                f"A KV cache of {tokens:,} tokens needs {needed / 1e6:,.0f} MB, and "
                f"{max(0, room) / 1e6:,.0f} MB of memory is left for it. {fix}, or use a machine with more memory."
            ) from MemoryError()  # so that the load steps down to lighter weights
        more_states = 0
        if self.state_bytes:  # further states take up to half of the room that is left
            wanted = _STATES_PER_SEQUENCE * settings.max_batch_size + _SPARE_STATES
            more_states = min(wanted, (room - needed) // 2 // self.state_bytes)
            room -= more_states * self.state_bytes
        if not settings.cache_tokens:
            choices = range(tokens, context_length * settings.max_batch_size + 1)
            tokens = choices[bisect_right(choices, room, key=lambda count: self.bytes_of(least(count))) - 1]
        size = least(tokens)
        return size._replace(num_states=size.num_states + more_states)


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a cache holds at once."""

    tokens: int
    sequences: int  # however short they are
    window_tokens: int = 0  # in the sliding layers, if they have blocks of their own
    sliding_window: int = 0

    @classmethod
    def of(cls, size: CacheSize, sliding_window: int, max_batch_size: int) -> Self:
        window_tokens = size.num_window_blocks * BLOCK_SIZE
        return cls(size.num_tokens, size.max_sequences(max_batch_size), window_tokens, sliding_window)

    def requests(self, lengths: Sequence[int]) -> int:
        """Return how many requests fit at once, if their tokens of prompt and reply are like `lengths`.

        They are taken to share no prefix, and all to be at their last token.
        """
        blocks = [blocks_for(length) + 1 for length in lengths]  # a running sequence keeps a block spare
        counts = [self.sequences, blocks_for(self.tokens) * len(blocks) // sum(blocks)]
        if self.window_tokens:
            in_window = sum(min(each, blocks_for(self.sliding_window) + 2) for each in blocks)
            counts.append(blocks_for(self.window_tokens) * len(blocks) // in_window)
        return max(min(counts), int(min(lengths) <= self.tokens))


def _fewest_tokens(settings: Settings, context_length: int) -> int:
    return settings.cache_tokens or min(_MIN_TOKENS, context_length)


def padded_head_dim(dtype: KvDtype, head_dim: int) -> int:
    return head_dim + (-head_dim % _INT8_DIMS if dtype == "int8" else 0)


def page_bytes(dtype: KvDtype, head_dim: int) -> int:
    """Return the bytes that `fused` takes for a page: one head's keys and values in one block, with any scales."""
    return 2 * BLOCK_SIZE * (padded_head_dim(dtype, head_dim) * _KV_BYTES[dtype] + (4 if dtype == "int8" else 0))


def fused_layout(config: ModelConfig, dtype: KvDtype) -> CacheLayout:
    """Return the layout of `fused`'s cache, with keys and values of this type. Recurrent states are float32."""
    return CacheLayout(
        token_bytes=_token_bytes([each for each in config.attentions if not each.sliding_window], dtype),
        window_token_bytes=_token_bytes([each for each in config.attentions if each.sliding_window], dtype),
        sliding_window=config.sliding_window,
        state_bytes=4 * config.state_values,
        fused_dtype=dtype,
    )


def _token_bytes(attentions: list[Attention], dtype: KvDtype) -> int:
    """Return the bytes that one token's keys and values take in these layers, with padding.

    A block is padded to an odd number of pages, so that one head's pages in successive blocks fall into different sets
    of the processor's cache.
    """
    if not attentions:
        return 0
    page = max(page_bytes(dtype, each.head_dim) for each in attentions)
    block = sum(each.num_kv_heads * page_bytes(dtype, each.head_dim) for each in attentions if each.kv_layer is None)
    return page * (-(-block // page) | 1) // BLOCK_SIZE
