"""An RMS norm in one launch, which also adds the residual that comes before it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import Module

from handrail.runners.gpu.transformers_model import Forwards
from handrail.runners.packed.fusion.trace import Trace, attempt, noise, require_near, same, sample
from handrail.runners.packed.triton_kernel import padded, rows_at_once


class NormParams(NamedTuple):
    weight: torch.Tensor
    eps: float
    offset: float  # Gemma stores its weights less 1


def rms_params(module: Module) -> NormParams | None:
    """Return the module's parameters if it computes an RMS norm of the last dimension, and otherwise None."""
    weights = list(module.parameters())
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if len(weights) != 1 or weights[0].ndim != 1 or not isinstance(eps, float):
        return None
    [weight] = weights
    inputs = noise(len(weight), weight.device)
    found, unit = attempt(lambda: module.forward(inputs)), inputs * (inputs.square().mean(-1, True) + eps).rsqrt()
    return next((NormParams(weight, eps, it) for it in (0.0, 1.0) if same(found, unit * (weight.float() + it))), None)


class Norm:
    """The forward pass of a fused RMS norm."""

    def __init__(self, params: NormParams) -> None:
        self._params = params
        self._ready: tuple[torch.Tensor, torch.Tensor] | None = None

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        ready, self._ready = self._ready, None
        return ready[1] if ready and ready[0] is inputs else rms_norm(inputs, None, self._params)[1]

    def add(self, residual: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Return `residual + inputs`. The same launch computes the sum's norm, which is kept for the next call."""
        self._ready = rms_norm(inputs, residual, self._params)
        return self._ready[0]


class PendingResidual:
    """A stand-in for a module's output, which the model only adds to the residual.

    Adding it runs the fused addition and norm, so the decoder layer's own code needs no change.
    """

    def __init__(self, forward: Callable[..., torch.Tensor], norm: Norm, *args: Any, **kwargs: Any) -> None:
        self._output, self._norm = forward(*args, **kwargs), norm

    def __add__(self, residual: torch.Tensor) -> torch.Tensor:
        return self._norm.add(residual, self._output)

    __radd__ = __add__


def fuse_norms(trace: Trace, _: Forwards) -> Forwards:
    """Return a fused forward pass for each module that computes an RMS norm."""
    forwards: Forwards = {}
    for module, call in trace.calls.items():
        if call.input is None or call.input.dtype != call.output.dtype or not (params := rms_params(module)):
            continue
        if call.input.shape[-1] == len(params.weight):
            forwards[module], inputs = Norm(params), sample(call.input)
            require_near(forwards[module](inputs), module(inputs))
    return forwards


def fuse_residuals(trace: Trace, fused: Forwards) -> Forwards:
    """Return forward passes that move each residual addition into the launch of the fused norm that follows it."""
    norms = {id(trace.calls[module].input): (module, it) for module, it in fused.items() if isinstance(it, Norm)}
    forwards: Forwards = {}
    for module, total in trace.residual_sums.items():
        if id(total) in norms:
            following, norm = norms[id(total)]
            residual, inputs = sample(total), sample(total, seed=1)
            require_near(found := norm.add(residual, inputs), residual + inputs)
            require_near(norm(found), following(residual + inputs))
            forwards[module] = partial(PendingResidual, fused.get(module, module.forward), norm)
    return forwards


def rms_norm(
    inputs: torch.Tensor, residual: torch.Tensor | None, params: NormParams
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sum of the inputs and any residual, and the RMS norm of that sum."""
    inputs, size = inputs.contiguous(), len(params.weight)
    outputs, sums = torch.empty_like(inputs), inputs if residual is None else torch.empty_like(inputs)
    count, rows = inputs.numel() // size, rows_at_once(size)
    add_and_norm[(-(-count // rows),)](
        inputs, None if residual is None else residual.contiguous(), params.weight, sums, outputs, count,
        EPS=params.eps, OFFSET=params.offset, SIZE=size, SIZE_PAD=padded(size), ROWS=rows,
        num_warps=8 if size > 2048 else 4,
    )  # fmt: skip
    return sums, outputs


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def add_and_norm(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    inputs, residual, weight, sums, outputs, count,
    EPS: tl.constexpr, OFFSET: tl.constexpr, SIZE: tl.constexpr, SIZE_PAD: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, lanes = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, SIZE_PAD)[None, :]
    at, inside = rows.to(tl.int64) * SIZE + lanes, (rows < count) & (lanes < SIZE)
    given = tl.load(inputs + at, mask=inside, other=0.0)
    if residual is not None:  # the sum is rounded before its norm is taken, as in the model
        given = (given.to(tl.float32) + tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)).to(given.dtype)
        tl.store(sums + at, given, mask=inside)
    wide = given.to(tl.float32)
    gains = tl.load(weight + lanes, mask=lanes < SIZE, other=0.0).to(tl.float32) + OFFSET
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + EPS)[:, None] * gains
    tl.store(outputs + at, normed.to(given.dtype), mask=inside)
