"""The cache of the recurrent layers' states, and the operations that read and write it in a forward pass.

The tokens before a batch's first recurrent chunk are *steps*. Their slots are in index tensors, so one call serves them
all and a CUDA graph can hold it. Each chunk after them is a call of its own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from handrail.runners.packed.batch import ZERO_STATE, Batch
from handrail.runners.packed.recurrent.layers import ChunkRule, DeltaInputs

EPSILON = 1e-6  # under the root, where queries and keys are normalised


class StepKernel(NamedTuple):
    """A kernel that applies the delta rule to all of a batch's steps in one call.

    `run` takes the steps' inputs, a layer's states, and each token's source slot, target slot and offset in its work.
    """

    run: Callable[[DeltaInputs, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
    longest: int  # the most tokens that a work may have to go as steps


@dataclass(frozen=True, slots=True)
class StateLayer:
    """The shape, type and device of the state that one recurrent operation keeps for a sequence.

    A convolution keeps its last inputs, [width - 1, channels]. A delta rule keeps [heads, key size, value size].
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StateSurvey:
    """A `Recurrence` that records the shape of each layer's state, and computes nothing."""

    def __init__(self) -> None:
        self.layers: list[StateLayer] = []
        self.delta_inputs: list[DeltaInputs] = []

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        self.layers.append(StateLayer((weight.shape[1] - 1, len(weight)), inputs.dtype, inputs.device))
        return inputs

    def delta_rule(self, inputs: DeltaInputs, chunk_rule: ChunkRule) -> torch.Tensor:
        _, heads, value_size = inputs.value.shape
        self.layers.append(StateLayer((heads, inputs.key.shape[2], value_size), torch.float32, inputs.key.device))
        self.delta_inputs.append(inputs)
        return inputs.value


class StateCache:
    """The recurrent states of every layer, in `count` slots and two extra ones.

    The slot `ZERO_STATE` holds zeros for a new sequence. `NO_STATE` takes unwanted states, and is never read.
    """

    def __init__(self, layers: Sequence[StateLayer], count: int, kernel: StepKernel) -> None:
        self.kernel = kernel
        self.states = [torch.empty(count + 2, *it.shape, dtype=it.dtype, device=it.device) for it in layers]
        for states in self.states:
            states[ZERO_STATE] = 0


class SlotRecurrence:
    """The `Recurrence` of one forward pass over a `StateCache`. Layers are told apart by the order of their calls."""

    def __init__(self, cache: StateCache, batch: Batch) -> None:
        self._cache, self._layer = cache, 0
        self._chunks = batch.parts.recurrent_chunks
        self._steps = self._chunks[0].first if self._chunks else len(batch.tokens)
        self._indices = [part[: self._steps] for part in (batch.state_sources, batch.state_targets, batch.offsets)]
        self._windows: dict[tuple[int, torch.device], torch.Tensor] = {}

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        states, (sources, targets, offsets) = self._next_layer()
        parts = []
        if self._steps:
            if (name := (weight.shape[1], inputs.device)) not in self._windows:
                self._windows[name] = _windows(offsets, weight.shape[1])
            seen = torch.cat([inputs[: self._steps], states[sources].flatten(0, 1)])[self._windows[name]]
            states[targets] = seen[:, 1:]
            parts.append((seen * weight.T).sum(1))
        for chunk in self._chunks:
            seen = torch.cat([states[chunk.source], inputs[chunk.first : chunk.stop]])
            states[chunk.target] = seen[chunk.stop - chunk.first :]
            parts.append(torch.nn.functional.conv1d(seen.T[None], weight[:, None], groups=len(weight))[0].T)
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def delta_rule(self, inputs: DeltaInputs, chunk_rule: ChunkRule) -> torch.Tensor:
        states, indices = self._next_layer()
        parts = [self._cache.kernel.run(inputs.part(0, self._steps), states, *indices)] if self._steps else []
        for chunk in self._chunks:
            own, state = inputs.part(chunk.first, chunk.stop), states[chunk.source][None]
            if len(own.key) == 1:  # a draft's token, which a chunk would pad to 64
                output = _advance(own, state := state.clone())
            else:
                [output], state = chunk_rule(
                    *(part[None] for part in own),
                    initial_state=state,
                    output_final_state=True,
                    use_qk_l2norm_in_kernel=True,
                )
            states[chunk.target] = state[0]
            parts.append(output)
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _next_layer(self) -> tuple[torch.Tensor, list[torch.Tensor]]:
        states = self._cache.states[self._layer]
        self._layer += 1
        return states, [part.to(states.device) for part in self._indices]


def _windows(offsets: torch.Tensor, width: int) -> torch.Tensor:
    """Return the indices of the `width` inputs that each token's convolution reads, as [tokens, width].

    They index a tensor that holds the tokens' inputs, followed by the source state of each token.
    """
    tokens = torch.arange(len(offsets), device=offsets.device)[:, None]
    lags = torch.arange(width - 1, -1, -1, device=offsets.device)
    in_state = len(offsets) + (tokens + 1) * (width - 1) + offsets[:, None] - lags
    return torch.where(lags <= offsets[:, None], tokens - lags, in_state)


def _advance(inputs: DeltaInputs, states: torch.Tensor) -> torch.Tensor:
    """Apply the delta rule for one token to each of `states`, in place, and return the tokens' outputs."""
    query, key, value, g, beta = (part.float() for part in inputs)
    query, key = (part * (part.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for part in (query, key))
    query, key = (part.repeat_interleave(value.shape[1] // part.shape[1], dim=1) for part in (query, key))
    states *= g.exp()[..., None, None]
    correction = (value[:, :, None] - key[:, :, None] @ states) * beta[..., None, None]
    states.addcmul_(key[..., None], correction)
    outputs: torch.Tensor = (query[:, :, None] @ states)[:, :, 0] * key.shape[-1] ** -0.5
    return outputs.to(inputs.value.dtype)


def _single_steps(
    inputs: DeltaInputs, states: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    outputs = _advance(inputs, own := states[sources])
    states[targets] = own
    return outputs


PORTABLE = StepKernel(_single_steps, longest=1)
