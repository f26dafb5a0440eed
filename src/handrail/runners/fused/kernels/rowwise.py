"""The operations that take each token's row by itself."""

from dataclasses import dataclass

from handrail.core.runner import BLOCK_SIZE
from handrail.runners.fused.jit import Code, F32Ptr, Int, Pointer, Struct, Value, Variable
from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.kernels.attention import HeadLayout


@dataclass(frozen=True)
class Normalize(Kernel):
    """RMSNorm."""

    size: int
    eps: float
    stride: int

    class Args(Struct):
        source: F32Ptr
        weight: F32Ptr
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        row = task * self.stride
        _rms_norm(code, args.source + row, args.weight, args.target + row, self.size, self.eps)


@dataclass(frozen=True)
class RopeAndCache(Kernel):
    """Normalize and turn each head of the queries and keys, if the layer does, and put keys and values in the cache."""

    layout: HeadLayout
    q_norm_eps: float | None  # None without that norm
    k_norm_eps: float | None

    class Args(Struct):
        queries: F32Ptr
        keys: F32Ptr
        values: F32Ptr
        q_norm: F32Ptr
        k_norm: F32Ptr
        cos_sin: F32Ptr  # for each row, the cosines and then the sines; None in a layer without RoPE
        cache: F32Ptr  # this layer's pages in block 0

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        layout, size, row = self.layout, self.layout.head_dim, task

        def prepare(head: Pointer, norm: Pointer, eps: float | None) -> None:
            if eps is not None:
                _rms_norm(code, head, norm, head, size, eps)
            with code.when(args.cos_sin.is_set()):
                _rope(code, head, args.cos_sin + row * size, size)

        for head in code.range(0, layout.num_heads):
            prepare(layout.head(args.queries, row, head), args.q_norm, self.q_norm_eps)

        block, slot = batch.blocks[row], batch.positions[row] % BLOCK_SIZE
        for head in code.range(0, layout.num_kv_heads):
            key, value = layout.head(args.keys, row, head), layout.head(args.values, row, head)
            page = layout.page(args.cache, block, head)
            prepare(key, args.k_norm, self.k_norm_eps)
            for dimension in code.range(0, size):
                page[dimension * BLOCK_SIZE + slot] = key[dimension]
            for offset, width in code.vectors(size, code.target.lanes):
                page[slot * size + offset + layout.values_offset] = (value + offset).load(width)


@dataclass(frozen=True)
class GatherLogitRows(Kernel):
    """Move the rows that need logits to the top of a buffer. It is one task, as a row may take another's place."""

    stride: int

    class Args(Struct):
        buffer: F32Ptr
        width: Int

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        return code.integer(1)

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        buffer, width, lanes = args.buffer, args.width, code.target.lanes
        for row in code.range(0, batch.logit_rows):
            old = batch.logit_row_indices[row]
            with code.when(old > row):
                for offset in code.range(0, width, lanes):
                    buffer[row * self.stride + offset] = (buffer + (old * self.stride + offset)).load(lanes)


def _rope(code: Code, head: Pointer, cos_sin: Pointer, size: int) -> None:
    half = size // 2
    for offset, width in code.vectors(half, code.target.lanes):
        low, high, cos, sin = ((at + offset).load(width) for at in (head, head + half, cos_sin, cos_sin + half))
        head[offset] = low * cos - high * sin
        head[offset + half] = high * cos + low * sin


def _rms_norm(code: Code, source: Pointer, weight: Pointer, target: Pointer, size: int, eps: float) -> None:
    lanes = code.target.lanes
    squares, tail = Variable(code.floats(0, lanes)), None
    for offset, width in code.vectors(size, lanes):
        values = (source + offset).load(width)
        if width == lanes:
            squares.set(code.multiply_add(values, values, squares.get()))
        else:
            tail = (values * values).sum()
    total = squares.get().sum()
    mean = (total if tail is None else total + tail) / float(size)
    scale = mean.like(1.0) / code.sqrt(mean + eps)
    for offset, width in code.vectors(size, lanes):
        target[offset] = (source + offset).load(width) * scale * (weight + offset).load(width)
