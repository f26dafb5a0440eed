"""The part of a `ShortConv` layer between its input and output projections."""

from dataclasses import dataclass

from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.language.arguments import F32Ptr, Int, Struct
from handrail.runners.fused.language.code import Code
from handrail.runners.fused.language.values import Value


@dataclass(frozen=True)
class GatedConv(Kernel):
    """target = c * convolution(b * x). One task takes a sequence's rows in order.

    A state holds the convolution's last inputs as [age, channel]. Each row reads it from one slot and writes it to
    another, which may be the same.
    """

    size: int
    conv_size: int
    stride: int

    class Args(Struct):
        source: F32Ptr  # b, c and x side by side
        conv: F32Ptr  # [tap, channel]
        bias: F32Ptr
        states: F32Ptr  # this layer's part of slot 0
        state_stride: Int
        target: F32Ptr

    def num_tasks(self, code: Code, args: Args, batch: ForwardBatch, rows: Value) -> Value:
        return batch.num_sequences

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        size, conv, bias = self.size, args.conv, args.bias
        for row in code.range(batch.sequence_starts[task], batch.sequence_starts[task + 1]):
            source, target = args.source + row * self.stride, args.target + row * self.stride
            old, new = (
                args.states + each[row] * args.state_stride for each in (batch.state_sources, batch.state_targets)
            )
            for offset, width in code.vectors(size, code.target.lanes):
                b, c, x = ((source + (offset + part * size)).load(width) for part in range(3))
                taps = [*((old + (offset + age * size)).load(width) for age in range(self.conv_size - 1)), b * x]
                total = (bias + offset).load(width)
                for age, tap in enumerate(taps):
                    total = code.multiply_add(tap, (conv + (offset + age * size)).load(width), total)
                for age, tap in enumerate(taps[1:]):
                    new[offset + age * size] = tap
                target[offset] = c * total
