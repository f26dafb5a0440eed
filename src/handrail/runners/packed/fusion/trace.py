"""Finds out what a module computes, from a trace of one forward pass and from probes of the module alone.

A probe calls the module in float32, with noise in place of its linear layers' outputs. What is left is the module's own
arithmetic, free of weights and of 16-bit rounding, so a formula can be told from one that is only near it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from handrail.runners import SelfCheckError
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.transformers_model import forward_swaps, swapped
from handrail.runners.packed.batch import Batch, head_length
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.self_check import Survey, kernel_tolerance, largest_error

# A probe has a token for each of these magnitudes. The least shows an epsilon, and the greatest any clamp.
MAGNITUDES = (1e-3, 1.0, 30.0, 1e4)
TOKENS = len(MAGNITUDES)


class Call(NamedTuple):
    """One recorded call of a module."""

    module: Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any

    @property
    def input(self) -> torch.Tensor | None:
        """The call's only argument, if the module took one tensor and returned one tensor. Otherwise None."""
        simple = len(self.args) == 1 and not self.kwargs and isinstance(self.output, torch.Tensor)
        return self.args[0] if simple and isinstance(self.args[0], torch.Tensor) else None


@dataclass(frozen=True, slots=True)
class Trace:
    """A record of the modules' calls in one forward pass of `TOKENS` tokens."""

    calls: dict[Module, Call]  # of the modules that ran exactly once
    residual_sums: dict[Module, torch.Tensor]  # the sum, for each module whose output is only added to a residual

    @classmethod
    @torch.no_grad()
    def of(cls, model: hf.Model, packed: PackedModel, context_length: int) -> Self:
        """Run the model once, and record its calls.

        The positions reach the end of the context, where some models begin to scale their queries.
        """
        batch = Batch.over(torch.zeros(head_length(TOKENS), dtype=torch.long, device=packed.devices[0]), TOKENS, 0)
        for positions in (batch.positions, batch.rotary):
            positions.copy_(torch.linspace(1, context_length - 1, TOKENS))
        with ExitStack() as stack:
            recorder = stack.enter_context(_Recorder())
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(recorder.returned, with_kwargs=True))
            packed.wanted_logits(batch, Survey(), TOKENS)
        calls = {module: found[0] for module, found in recorder.calls.items() if len(found) == 1}
        sums = {module: uses[0] for module, uses in recorder.outputs.values() if len(uses) == 1 and module in calls}
        return cls(calls, {module: total for module, total in sums.items() if total is not None})


class _Recorder(TorchFunctionMode):
    """Records each module's calls, and how each module's output is used afterwards.

    Outputs are told apart by `id`, which is safe because the recorded calls keep them all alive.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls = defaultdict[Module, list[Call]](list)
        # By a tensor's id: the last module to return it, and its uses since, each as a sum or as None.
        self.outputs: dict[int, tuple[Module, list[torch.Tensor | None]]] = {}

    def returned(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        self.calls[module].append(Call(module, args, kwargs, output))
        if isinstance(output, torch.Tensor):
            self.outputs[id(output)] = module, []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        added = func in (torch.Tensor.add, torch.Tensor.__add__) and not kwargs and all(map(torch.is_tensor, args))
        added = added and all((it.shape, it.dtype) == (result.shape, result.dtype) for it in args)
        for argument in tree_leaves((args, kwargs)):
            if id(argument) in self.outputs:
                self.outputs[id(argument)][1].append(result if added else None)
        return result


def is_linear(module: Module) -> bool:
    """Return whether the module is a linear layer, be it plain, quantised or wrapped by an adapter."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def noise(width: int, device: torch.device, seed: int = 0) -> torch.Tensor:
    """Return a probe's random input, [1, TOKENS, width] in float32, with one of `MAGNITUDES` for each token.

    Its mean is not 0, which tells a layer norm from an RMS norm.
    """
    values = torch.randn(1, TOKENS, width, generator=torch.Generator().manual_seed(seed)) + 0.5
    return (values * torch.tensor(MAGNITUDES)[:, None]).to(device)


@contextmanager
def probing(module: Module, device: torch.device) -> Iterator[list[Call]]:
    """Make the module's linear layers return noise within the block. Yield a list that collects their calls."""
    calls: list[Call] = []

    def stub(layer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        calls.append(Call(layer, args, kwargs, noise(layer.out_features, device, seed=1 + len(calls))))
        output: torch.Tensor = calls[-1].output
        return output.clone()  # the module may work in place

    with swapped(forward_swaps({child: partial(stub, child) for child in module.children() if is_linear(child)})):
        yield calls


def attempt(recognise: Callable[[], Any]) -> Any:
    """Return the result of `recognise`, or None if it raises.

    A module that rejects a probe is not of the kind that is looked for.
    """
    try:
        return recognise()
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


def same(found: Any, expected: torch.Tensor) -> bool:
    """Return whether a probe's result equals a formula's, to float32's rounding."""
    if not isinstance(found, torch.Tensor) or found.numel() != expected.numel():
        return False
    return largest_error(found.reshape(TOKENS, -1), expected.reshape(TOKENS, -1)) < 1e-5


def require_near(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Raise SelfCheckError unless a kernel's result is within a few roundings of `expected` for every token."""
    error = largest_error(found.reshape(-1, found.shape[-1]), expected.reshape(-1, found.shape[-1]))
    if not error <= kernel_tolerance(found.dtype):
        raise SelfCheckError(f"it differs from what it replaces by {error:.1%}")


def sample(like: torch.Tensor, seed: int = 0) -> torch.Tensor:
    """Return a random tensor like `like` for a kernel's check, with values of the size of real activations."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed)).to(like)
