"""The operations that work on each token's row independently."""

from dataclasses import dataclass

from handrail.core.runner import BLOCK_SIZE
from handrail.runners.fused.formats import GROUP
from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.kernels.activations import soft_cap
from handrail.runners.fused.kernels.attention import HeadLayout, Pages
from handrail.runners.fused.language.arguments import F32Ptr, Float, Int, Struct
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import Pointer, Value

_CAP_TASK = 8192  # logits in one task of `SoftCap`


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
        rms_norm(code, args.source + row, args.weight, args.target + row, self.size, self.eps)


@dataclass(frozen=True)
class NormalizeAndAdd(Kernel):
    """target = (target + RMSNorm(source)) * multiplier, in each of a row's `groups` runs of `size` numbers."""

    size: int
    eps: float
    stride: int

    class Args(Struct):
        source: F32Ptr
        weight: F32Ptr
        groups: Int
        multiplier: Float
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        normed, multiplier = code.stack(self.size), args.multiplier
        for group in code.range(0, args.groups):
            start = task * self.stride + group * self.size
            rms_norm(code, args.source + start, args.weight, normed, self.size, self.eps)
            target = args.target + start
            for offset, width in code.vectors(self.size, code.target.lanes):
                target[offset] = ((target + offset).load(width) + (normed + offset).load(width)) * multiplier


@dataclass(frozen=True)
class Multiply(Kernel):
    """An elementwise product: target *= source."""

    size: int
    stride: int

    class Args(Struct):
        source: F32Ptr
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        source, target = args.source + task * self.stride, args.target + task * self.stride
        for offset, width in code.vectors(self.size, code.target.lanes):
            target[offset] = (target + offset).load(width) * (source + offset).load(width)


@dataclass(frozen=True)
class AddDeepstack(Kernel):
    """The addition of one layer's DeepStack image features to the target. It has no tasks if the batch has none."""

    size: int
    stride: int

    class Args(Struct):
        layer: Int
        gathered: Int  # whether the target holds only the rows that need logits
        target: F32Ptr

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        return batch.deepstack.is_set().select(rows, 0)

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        row = Variable(task)
        with code.when(args.gathered > 0):
            row.set(batch.logit_row_indices[task])
        source = batch.deepstack + (args.layer * batch.rows + row.get()) * self.size
        target = args.target + task * self.stride
        for offset, width in code.vectors(self.size, code.target.lanes):
            target[offset] = (target + offset).load(width) + (source + offset).load(width)


@dataclass(frozen=True)
class SoftCap(Kernel):
    """Soft-capping of the logits, in place. A row is long, so it is split into several tasks."""

    cap: float
    stride: int

    class Args(Struct):
        logits: F32Ptr

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        return (rows * self.stride).ceil_div(_CAP_TASK)

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        logits, lanes = args.logits, code.target.lanes
        for offset in code.range(task * _CAP_TASK, ((task + 1) * _CAP_TASK).at_most(rows * self.stride), lanes):
            logits[offset] = soft_cap(code, (logits + offset).load(lanes), self.cap)


@dataclass(frozen=True)
class RopeAndCache(Kernel):
    """The per-head norms and RoPE of queries and keys, where a layer has them, and the write to the KV cache."""

    layout: HeadLayout
    rotary_dim: int  # 0 in a layer without RoPE
    q_norm_eps: float | None  # None without that norm
    k_norm_eps: float | None
    v_norm_eps: float | None

    class Args(Struct):
        queries: F32Ptr
        keys: F32Ptr  # None in a layer that shares another layer's keys and values
        values: F32Ptr  # may be `keys`
        q_norm: F32Ptr
        k_norm: F32Ptr
        cos_sin: F32Ptr  # in each row, the cosines and then the sines
        query_scales: F32Ptr  # one in each row, or None
        pages: Pages

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        layout, size, lanes, row = self.layout, self.layout.head_dim, code.target.lanes, task

        def prepare(head: Pointer, norm: Pointer, eps: float | None) -> None:
            if eps is not None:
                rms_norm(code, head, norm, head, size, eps)
            _rope(code, head, args.cos_sin + row * layout.row_stride, self.rotary_dim)

        for head in code.range(0, layout.num_heads):
            prepare(query := layout.query(args.queries, row, head), args.q_norm, self.q_norm_eps)
            with code.when(args.query_scales.is_set()):
                for offset, width in code.vectors(size, lanes):
                    query[offset] = (query + offset).load(width) * args.query_scales[row * layout.row_stride]

        with code.when(args.keys.is_set()):
            block = args.pages.choose(batch.blocks, batch.window_blocks)[row]
            slot = batch.positions[row] % BLOCK_SIZE
            for head in code.range(0, layout.num_kv_heads):
                key, value = layout.head(args.keys, row, head), layout.head(args.values, row, head)
                page = args.pages.page(block, head, layout.format)
                if self.v_norm_eps is not None:
                    rms_norm(code, value, None, normed := code.stack(size + GROUP), size, self.v_norm_eps)
                    value = normed
                layout.format.write_value(code, page, slot, value)
                prepare(key, args.k_norm, self.k_norm_eps)
                layout.format.write_key(code, page, slot, key)


@dataclass(frozen=True)
class GatherLogitRows(Kernel):
    """The move of the rows that need logits to the top of a buffer. It is one task, as a row may overwrite another."""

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


def dot(code: Code, left: Pointer, right: Pointer, size: int) -> Value:
    lanes = code.target.lanes
    products, tail = Variable(code.floats(0, lanes)), None
    for offset, width in code.vectors(size, lanes):
        a, b = (left + offset).load(width), (right + offset).load(width)
        if width == lanes:
            products.set(code.multiply_add(a, b, products.get()))
        else:
            tail = (a * b).sum()
    total = products.get().sum()
    return total if tail is None else total + tail


def rms_norm(code: Code, source: Pointer, weight: Pointer | None, target: Pointer, size: int, eps: float) -> None:
    mean = dot(code, source, source, size) / float(size)
    scale = mean.like(1.0) / code.sqrt(mean + eps)
    for offset, width in code.vectors(size, code.target.lanes):
        normed = (source + offset).load(width) * scale
        target[offset] = normed * (weight + offset).load(width) if weight else normed
