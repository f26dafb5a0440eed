"""An MLP's activation and its product with the up projection, in one launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
import triton
import triton.language as tl
from torch.nn import Module, functional

from handrail.runners.gpu.transformers_model import Forwards
from handrail.runners.packed.fusion.trace import Trace, attempt, is_linear, noise, probing, require_near, same, sample
from handrail.runners.packed.triton_kernel import as_rows, padded, rows_at_once

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_WIDEST_TILE = 1024


@dataclass(frozen=True, slots=True)
class Mlp:
    """The forward pass that replaces an MLP's own, and uses the fused activation."""

    projections: Sequence[Module]  # the gate and up, one that gives both, or a lone one that nothing multiplies
    down: Module
    activation: str
    order: tuple[int, ...]  # where the gate, and any up, are among the projections' outputs

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.down(self.hidden([layer(inputs) for layer in self.projections]))
        return outputs

    def hidden(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return activate(self.activation, *self._ordered(outputs))

    def plain_hidden(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        gate, *up = self._ordered(outputs)
        return _ACTIVATIONS[self.activation](gate) * (up[0] if up else 1)

    def _ordered(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        parts = outputs if len(outputs) == len(self.order) else outputs[0].chunk(2, dim=-1)
        return [parts[place] for place in self.order]


def fuse_activations(trace: Trace, _: Forwards) -> Forwards:
    """Return a fused forward pass for each MLP that a probe shows to compute what the kernel does."""
    forwards: Forwards = {}
    for module, call in trace.calls.items():
        if call.input is not None and (mlp := attempt(partial(_recognise, module, call.input))):
            outputs = [sample(call.input.new_empty(3, it.out_features), n) for n, it in enumerate(mlp.projections)]
            require_near(mlp.hidden(outputs), mlp.plain_hidden([output.float() for output in outputs]))
            forwards[module] = mlp
    return forwards


def _recognise(module: Module, like: torch.Tensor) -> Mlp | None:
    """Probe a module, and return the `Mlp` that computes the same, or None if none does."""
    layers = [child for child in module.children() if is_linear(child)]
    in_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}
    if len(layers) not in (2, 3) or any(id(parameter) not in in_layers for parameter in module.parameters()):
        return None
    inputs = noise(like.shape[-1], like.device)
    with probing(module, like.device) as calls:
        outputs = module.forward(inputs)
    *first, last = calls
    if len(calls) != len(layers) or not same(outputs, last.output) or any(it.input is not inputs for it in first):
        return None
    gated = len(first) == 2 or first[0].output.shape[-1] != last.args[0].shape[-1]
    for activation, order in product(_ACTIVATIONS, [(0, 1), (1, 0)] if gated else [(0,)]):
        mlp = Mlp([call.module for call in first], last.module, activation, order)
        if same(last.input, mlp.plain_hidden([call.output for call in first])):
            return mlp
    return None


def activate(activation: str, gate: torch.Tensor, up: torch.Tensor | None = None) -> torch.Tensor:
    """Return the activation of `gate`, multiplied by `up` if that is given.

    Either tensor may be some columns of a wider product, and is then read without a copy.
    """
    outputs, size = gate.new_empty(gate.shape), gate.shape[-1]
    gate, up = as_rows(gate), None if up is None else as_rows(up)
    rows, tile = rows_at_once(size), min(_WIDEST_TILE, padded(size))
    activate_and_multiply[-(-len(gate) // rows), -(-size // tile)](
        gate, up, outputs, len(gate), gate.stride(0), 0 if up is None else up.stride(0),
        ACTIVATION=activation, SIZE=size, ROWS=rows, TILE=tile,
    )  # fmt: skip
    return outputs


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def activate_and_multiply(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    gate, up, outputs, count, gate_stride, up_stride,
    ACTIVATION: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lanes = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    inside = (rows < count) & (lanes < SIZE)
    x = tl.load(gate + rows * gate_stride + lanes, mask=inside, other=0.0).to(tl.float32)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if up is not None:
        x *= tl.load(up + rows * up_stride + lanes, mask=inside, other=0.0).to(tl.float32)
    tl.store(outputs + rows * SIZE + lanes, x.to(outputs.dtype.element_ty), mask=inside)
