"""The lookup of tokens' embeddings in a packed matrix, which may also be the output layer."""

from dataclasses import dataclass

from handrail.runners.fused.formats import GROUP, HALVES, TIGHT, WeightFormat
from handrail.runners.fused.kernels import ForwardBatch, Kernel
from handrail.runners.fused.kernels.integer import hadamard
from handrail.runners.fused.kernels.matmul import Panels
from handrail.runners.fused.kernels.tiles import cell_weights, panel_width
from handrail.runners.fused.language.arguments import F32Ptr, Float, Int, Struct
from handrail.runners.fused.language.code import Code
from handrail.runners.fused.language.values import F32, I8, I16, I32, I64, Pointer, Value


@dataclass(frozen=True)
class Embed(Kernel):
    """target = table[token] * multiplier, for a table of floats or of int8."""

    format: WeightFormat
    size: int
    stride: int

    class Args(Struct):
        table: Panels
        multiplier: Float
        skips_images: Int  # whether the rows of images are in the target already
        target: F32Ptr

    def run(self, code: Code, *, args: Args, batch: ForwardBatch, rows: Int, task: Int) -> None:
        format, table, width = self.format, args.table, panel_width(code.target)
        token = (args.skips_images > 0).select(batch.text_ids[task], batch.token_ids[task])
        values, depth = code.stack(HALVES * format.slices(self.size) * format.slice_depth), format.slice_depth
        with code.when(token >= 0):
            panel, column = token // width, token % width
            for half in code.range(0, HALVES):
                for index in code.range(0, table.slices):
                    cells = table.cells(half, panel) + index * (width * format.slice_bytes)
                    self._read_slice(code, cells, column, values + (half * table.slices + index) * depth)
            if format is TIGHT:
                self._restore(code, table, panel, column, values)
            for offset, lanes in code.vectors(self.size, code.target.lanes):
                args.target[task * self.stride + offset] = (values + offset).load(lanes) * args.multiplier

    def _read_slice(self, code: Code, cells: Pointer, column: Value, target: Pointer) -> None:
        if not self.format.group:
            for depth, [weight] in enumerate(cell_weights(code, self.format, cells, column)):
                target[depth] = weight
            return
        width, words = panel_width(code.target), code.stack(GROUP // 4, I32)
        for word in range(GROUP // 4):
            words[word] = (cells + 2 * width).cast(I32)[column + word * width]
        scale = (cells.cast(I16)[column].to(I32) << 16).bitcast(F32)
        target[0] = hadamard(code, words.cast(I8).load(GROUP).to(F32)) * scale

    def _restore(self, code: Code, table: Panels, panel: Value, column: Value, values: Pointer) -> None:
        """Apply a TIGHT row's scale and exceptions."""
        scale = table.scales[panel * panel_width(code.target) + column]
        for offset, lanes in code.vectors(self.size, code.target.lanes):
            values[offset] = (values + offset).load(lanes) * scale
        for index in code.range(table.exception_starts[panel], table.exception_starts[panel + 1]):
            entry = table.exceptions + index * 3
            with code.when(entry[1].to(I64).equals(column)):
                values[entry[0].to(I64)] = entry[2].bitcast(F32)
