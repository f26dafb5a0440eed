"""The part of a Gated DeltaNet layer between its input and output projections.

Prefill and decode take the same steps, token by token. Each token reads the state from one slot and writes it to
another, which is the same slot within a run of tokens or in a plain decode. A state is therefore read from memory once
and written once, and never copied.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.kernels.activations import sigmoid, silu, softplus
from handrail.runners.fused.kernels.rowwise import dot, rms_norm
from handrail.runners.fused.language.arguments import F32Ptr, Float, Int, Struct
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.language.values import Pointer, Value

_PANEL = 4  # vectors in a panel: a strip of a state matrix that stays in the L1 cache for all of a sequence's tokens
_LINE = 16  # floats in a cache line
_L2_NORM_EPS = 1e-6
_LEAST_LOG_DECAY = -60.0  # keeps slow subnormal numbers out


@dataclass(frozen=True)
class DeltaRule(Kernel):
    """The causal convolution, the gated delta rule and the gated norm.

    One task takes a sequence's rows for one key head and the value heads that share it. The task's part of a state has
    the convolution's last inputs for the query, the key and the values, each as [age, channel], and then each value
    head's matrix, as [panel, key dimension, column].
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    eps: float
    stride: int

    class Args(Struct):
        qkv: F32Ptr  # overwritten, as are `a` and `b`
        z: F32Ptr
        a: F32Ptr
        b: F32Ptr
        conv: F32Ptr  # [tap, channel]
        decay_rates: F32Ptr  # -exp(A_log)
        dt_bias: F32Ptr
        norm: F32Ptr
        states: F32Ptr  # this layer's part of slot 0
        state_stride: Int
        target: F32Ptr

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        return batch.num_sequences * self.num_key_heads

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        key_dim, value_dim, group = self.key_dim, self.value_dim, self.num_value_heads // self.num_key_heads
        starts, head = batch.sequence_starts + task // self.num_key_heads, task % self.num_key_heads
        own_rows, past = (starts[0], starts[1]), self.conv_size - 1
        history_size, matrix_size = past * (2 * key_dim + group * value_dim), key_dim * value_dim
        part = args.states + head * (history_size + group * matrix_size)
        query, key = head * key_dim, (head + self.num_key_heads) * key_dim  # as columns of `qkv`
        values = head * (group * value_dim) + 2 * self.num_key_heads * key_dim

        def slots(row: Value, offset: Value | int) -> tuple[Pointer, Pointer]:
            """Return pointers to `offset` in the state that `row` reads and in the state that it writes."""
            source, target = batch.state_sources[row], batch.state_targets[row]
            return part + offset + source * args.state_stride, part + offset + target * args.state_stride

        def moves(row: Value) -> Value:
            return batch.state_sources[row].equals(batch.state_targets[row]).select(code.integer(0), 1)

        for row in code.range(*own_rows):
            qkv = args.qkv + row * self.stride
            self._convolve(code, qkv + query, args.conv + query, key_dim, *slots(row, 0))
            self._convolve(code, qkv + key, args.conv + key, key_dim, *slots(row, past * key_dim))
            self._convolve(code, qkv + values, args.conv + values, group * value_dim, *slots(row, 2 * past * key_dim))
            _l2_norm(code, qkv + query, key_dim, 1 / math.sqrt(key_dim))
            _l2_norm(code, qkv + key, key_dim, 1.0)

        for member in code.range(0, group):
            value_head = head * group + member
            decays, betas = args.a + value_head, args.b + value_head
            results = args.target + value_head * value_dim
            for row in code.range(*own_rows):
                at = row * self.stride
                log_decay = softplus(code, decays[at] + args.dt_bias[value_head]) * args.decay_rates[value_head]
                decays[at], betas[at] = code.exp(log_decay.at_least(_LEAST_LOG_DECAY)), sigmoid(code, betas[at])
            for column, width in code.vectors(value_dim, _PANEL * code.target.lanes):
                for row in code.range(*own_rows):
                    at, (source, target) = row * self.stride, slots(row, member * matrix_size + history_size)
                    code.call(
                        _update,
                        key_dim,
                        width,
                        key_dim % _LINE == value_dim % _LINE == 0,
                        source=source + column * key_dim,
                        target=target + column * key_dim,
                        bypass=(own_rows[1] - own_rows[0]).equals(1).select(moves(row), 0),
                        query=args.qkv + (at + query),
                        key=args.qkv + (at + key),
                        value=args.qkv + (at + values + member * value_dim + column),
                        decay=decays[at],
                        beta=betas[at],
                        result=results + (at + column),
                    )
            for row in code.range(*own_rows):
                result, gate = results + row * self.stride, args.z + (row * self.stride + value_head * value_dim)
                rms_norm(code, result, args.norm, result, value_dim, self.eps)
                for offset, width in code.vectors(value_dim, code.target.lanes):
                    result[offset] = (result + offset).load(width) * silu(code, (gate + offset).load(width))

    def _convolve(
        self, code: Code, inputs: Pointer, weights: Pointer, size: int, source: Pointer, target: Pointer
    ) -> None:
        """Apply the convolution and SiLU to one token's channels in place, and shift its inputs into the history."""
        channels = 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim
        for offset, width in code.vectors(size, code.target.lanes):
            taps = [(source + (offset + age * size)).load(width) for age in range(self.conv_size - 1)]
            taps.append((inputs + offset).load(width))
            total = code.floats(0, width)
            for age, tap in enumerate(taps):
                total = code.multiply_add(tap, (weights + (offset + age * channels)).load(width), total)
            for age, tap in enumerate(taps[1:]):
                target[offset + age * size] = tap
            inputs[offset] = silu(code, total)


def _l2_norm(code: Code, values: Pointer, size: int, length: float) -> None:
    norm = code.sqrt(dot(code, values, values, size) + _L2_NORM_EPS)
    scale = norm.like(length) / norm
    for offset, width in code.vectors(size, code.target.lanes):
        values[offset] = (values + offset).load(width) * scale


def _update(
    code: Code,
    depth: int,
    width: int,
    aligned: bool,
    *,
    source: F32Ptr,
    target: F32Ptr,
    bypass: Int,
    query: F32Ptr,
    key: F32Ptr,
    value: F32Ptr,
    decay: Float,
    beta: Float,
    result: F32Ptr,
) -> None:
    """Update a panel [depth, width] of the state matrix S for one token, to decay * S + outer(key, delta).

    `result` receives query @ the new matrix, computed from the old matrix in the same pass that finds delta. `bypass`
    means that the target is not in the processor's caches and will not be read soon, so the stores are non-temporal.
    """

    def old_rows(turn: int) -> Iterator[tuple[Value, Value]]:
        """Yield the panel's rows. Each of the two passes prefetches half of the next panel, to keep memory busy."""
        for index in code.range(0, depth):
            for line in range(0, width // 2, _LINE):
                code.prefetch(source + ((index + turn * depth) * (width // 2) + (depth * width + line)))
            yield index, (source + index * width).load(width)

    recalled, read = Variable(code.floats(0, width)), Variable(code.floats(0, width))
    for index, old in old_rows(0):
        recalled.set(code.multiply_add(old, key[index], recalled.get()))
        read.set(code.multiply_add(old, query[index], read.get()))
    delta = (value.load(width) - recalled.get() * decay) * beta
    result[0] = code.multiply_add(delta, dot(code, query, key, depth), read.get() * decay)
    for streams in code.switch(bypass * int(aligned), range(1 + aligned)):
        for index, old in old_rows(1):
            new = code.multiply_add(delta, key[index], old * decay)
            if streams:
                (target + index * width).stream(new)
            else:
                target[index * width] = new
