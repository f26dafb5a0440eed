"""Rounds each matrix of a model as a forward pass reaches it.

The batch runs twice over: its first half through the exact weights, and its second through the rounded ones. Before a
matrix is rounded, it is refitted to give the exact half's outputs from the rounded half's inputs. So it also corrects
the error of the layers before it, as in GPTAQ and Qronos. A matrix whose result is added to the residual stream
corrects the error that is in that stream too.
"""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from handrail.checkpoint.merge import MergedWeights
from handrail.core.errors import ExportError
from handrail.hf.layerwise import LayerwiseModel
from handrail.models import ModelConfig
from handrail.models.config import MLP, ExpertLinear, Experts, Linear
from handrail.tuning.rounding.batch import CalibrationBatch
from handrail.tuning.rounding.coverage import is_rounded, spared_layers
from handrail.tuning.rounding.gptq import Hessian, Rounded

# A token counts as if its inputs, and its residual stream, were at most this many times as long as the median token's.
_LONGEST_INPUT, _LONGEST_RESIDUAL = 3.0, 1.0
_CORRECTION = 0.6  # how far a matrix moves towards its fit; the whole way would fit the sample's noise too
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


class Calibration:
    """One pass over a batch. `keep` is given each layer's name and its new matrix, rounded or in bfloat16."""

    def __init__(
        self,
        model: LayerwiseModel,
        config: ModelConfig,
        weights: MergedWeights,
        bits: int,
        keep: Callable[[str, Rounded | Tensor], None],
    ) -> None:
        self._model, self._weights, self._bits, self._keep = model, weights, bits, keep
        self._spared = spared_layers(config, bits)
        self._multipliers = _residual_multipliers(config)
        self._importance = self._residual = torch.empty(0)
        self._latest: tuple[weakref.ref[Tensor], Hessian] | None = None  # the last layer's inputs, and their Hessian
        linears = [each for each in config.projections if is_rounded(config, each) and each.is_module]
        forwards: dict[str, Callable[..., Tensor]] = {each.name: partial(self._linear, each) for each in linears}
        model.replace(forwards | {each.experts.name: partial(self._experts, each.experts) for each in config.mixtures})
        norms = [norm.name for layer in config.layers for norm in (layer.attention_norm, layer.mlp_norm) if norm]
        model.watch(norms, self._note_residual)

    @torch.no_grad()
    def run(self, batch: CalibrationBatch, device: torch.device) -> Tensor:
        """Round every matrix, and return the last hidden states as [half, sequence, slot, hidden]."""
        self._importance = torch.from_numpy(batch.importance).flatten().to(device)
        ids, positions, visible = (
            None if each is None else torch.cat([torch.from_numpy(each).to(device)] * 2)
            for each in (batch.ids, batch.positions, batch.visible)
        )
        assert ids is not None and positions is not None
        return self._model.run(ids, positions, visible).view(2, *batch.ids.shape, -1)

    def _note_residual(self, hidden: Tensor) -> None:
        self._residual = hidden

    def _linear(self, linear: Linear, inputs: Tensor) -> Tensor:
        weight, halves = self._model.read(linear.weight_name), inputs.reshape(2, -1, linear.in_features)
        if not (self._latest and self._latest[0]() is inputs):
            self._latest = None
            importance = self._importance
            if linear.name in self._multipliers:
                norms = torch.linalg.vector_norm(self._residual, dim=-1).view(2, -1)[0]
                importance = _limited(importance, norms, _LONGEST_RESIDUAL)
            self._latest = weakref.ref(inputs), _hessian(linear.name, halves[1], importance)
        hessian, outputs = self._latest[1], inputs.new_empty(2, halves.shape[1], linear.out_features)
        wanted = torch.mm(halves[0], weight.T, out=outputs[0])
        if multiplier := self._multipliers.get(linear.name):
            exact, rounded = self._residual.reshape(outputs.shape)
            wanted = torch.sub(exact, rounded, out=outputs[1]).div_(multiplier).add_(wanted)
            self._latest = None  # no other layer reads these inputs
        torch.mm(halves[1], self._round(linear.name, hessian, weight, wanted).T, out=outputs[1])
        if linear.bias:
            outputs += self._model.read(linear.bias_name)
        return outputs.view(*inputs.shape[:-1], -1)

    def _experts(self, experts: Experts, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Stand in for transformers' experts. Each is calibrated on the tokens that the rounded half sends it."""
        halves, outputs = inputs.view(2, -1, experts.hidden_size), torch.zeros_like(inputs)
        chosen, shares = chosen.view(2, halves.shape[1], -1), shares.view(2, halves.shape[1], -1)
        linears = [each for each in experts.modules() if isinstance(each, ExpertLinear)]
        stacks, activation = [self._weights.matrices(each) for each in linears], _ACTIVATIONS[experts.activation]
        for expert in range(experts.num_experts):
            names = [each.of_expert(expert).name for each in linears]
            gate, up, down = (torch.from_numpy(stack[expert]).to(inputs.device) for stack in stacks)
            tokens = (chosen == expert).any(dim=2).any(dim=0).nonzero()[:, 0]
            own_shares = (shares[:, tokens] * (chosen[:, tokens] == expert)).sum(dim=2)
            (exact, rounded), importance = halves[:, tokens], self._importance[tokens] * own_shares[1].square()

            hessian, gates, ups = _hessian(names[0], rounded, importance), exact @ gate.T, exact @ up.T
            gate, up = self._round(names[0], hessian, gate, gates), self._round(names[1], hessian, up, ups)
            exact, rounded = (activation(gates) * ups) @ down.T, activation(rounded @ gate.T) * (rounded @ up.T)
            down = self._round(names[2], _hessian(names[2], rounded, importance), down, exact)
            results = torch.stack([exact, rounded @ down.T]) * own_shares[..., None]
            outputs.view(halves.shape).index_add_(1, tokens, results)
        return outputs

    def _round(self, name: str, hessian: Hessian, weight: Tensor, wanted: Tensor) -> Tensor:
        """Round a matrix so that it gives the `wanted` outputs, and return its rounded values."""
        fitted = weight.lerp(hessian.fit(weight, wanted), _CORRECTION)
        kept = fitted.bfloat16() if name in self._spared else hessian.round(fitted, self._bits)
        values = kept.dequantize() if isinstance(kept, Rounded) else kept.float()
        if not values.sum().isfinite():
            raise _not_finite(name)
        self._keep(name, kept)
        return values


def _hessian(name: str, inputs: Tensor, importance: Tensor) -> Hessian:
    """Return the Hessian of a layer's inputs. A first token's can be huge, and is kept from drowning the rest."""
    norms = torch.linalg.vector_norm(inputs, dim=1)
    if not norms.isfinite().all():
        raise _not_finite(name)
    return Hessian(inputs, _limited(importance, norms, _LONGEST_INPUT))


def _limited(importance: Tensor, norms: Tensor, most: float) -> Tensor:
    """Return `importance`, lowered for each token whose norm is more than `most` times the median."""
    limit = most * norms[importance > 0].median()
    return torch.where(norms > limit, importance * (limit / norms).square(), importance)


def _not_finite(name: str) -> ExportError:
    return ExportError(
        f"{name} cannot be rounded, as its weights or inputs are infinite or NaN. Training may have diverged: give an "
        "earlier checkpoint."
    )


def _residual_multipliers(config: ModelConfig) -> dict[str, float]:
    """Return the layers whose results are added straight to the input of the norm before them, and by what factor."""
    found = {}
    for layer in config.layers:
        if layer.attention_norm and not layer.post_attention_norm:
            found[layer.attention.o_proj.name] = layer.residual_multiplier
        if layer.mlp_norm and not layer.post_mlp_norm and isinstance(layer.mlp, MLP):
            found[layer.mlp.down_proj.name] = layer.residual_multiplier
    return found
