"""Fuses all that lies between an attention layer's projections and its attention into one launch.

That is the norm of each query and key head where there is one, RoPE, and the write of keys and values to the cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from handrail.runners.gpu.transformers_model import Forwards
from handrail.runners.packed.attention import FORWARD_CONTEXT, ForwardContext, Store
from handrail.runners.packed.fusion.norm import NormParams, rms_params
from handrail.runners.packed.fusion.trace import (
    TOKENS,
    Call,
    Trace,
    attempt,
    is_linear,
    noise,
    probing,
    require_near,
    same,
    sample,
)
from handrail.runners.packed.kv_cache import AttentionParams
from handrail.runners.packed.triton_kernel import as_rows, padded, rows_at_once

Angles = tuple[torch.Tensor, torch.Tensor]  # the cosines and the sines, each [1, tokens, columns]


class Rotation(NamedTuple):
    """The way in which a family's RoPE pairs the values of a head, and finds each pair's angle."""

    pairs: int  # how many pairs are rotated, at the start of a head; the other values pass unchanged
    interleaved: bool = False  # a pair is neighbours, and not one lane from each half
    step: int = 1  # from one pair's column of the angles to the next's

    def plain(self, heads: torch.Tensor, angles: Angles) -> torch.Tensor:
        """Return the rotated heads, computed in plain torch."""
        cos, sin = (part[0, :, None, :: self.step][..., : self.pairs] for part in angles)
        first, second = slice(0, self.pairs), slice(self.pairs, 2 * self.pairs)
        if self.interleaved:
            first, second = slice(0, 2 * self.pairs, 2), slice(1, 2 * self.pairs, 2)
        turned = heads.clone()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return turned


@dataclass(frozen=True, slots=True)
class AttentionForward:
    """The forward pass that replaces an attention layer's own, and uses the fused kernel."""

    context: ForwardContext
    projections: Sequence[Module]  # Q, K and V, or one that gives all three
    widths: list[int]
    head_size: int
    norms: Sequence[Module]  # of the queries and of the keys, or none
    head_norms: Sequence[NormParams]  # the same, if they are RMS norms of a head, which the kernel takes over
    rotation: Rotation
    params: AttentionParams
    output: Module
    others: tuple[None, ...]  # what the layer returns after its output

    def __call__(self, hidden_states: torch.Tensor, *_: Any, position_embeddings: Angles, **__: Any) -> tuple[Any, ...]:
        assert self.context.attention is not None
        query, key, value = self.heads([layer(hidden_states) for layer in self.projections], not self.head_norms)
        attended = self.context.attention.attend(query, key, value, self.params, self.store(position_embeddings))
        return self.output(attended.reshape(1, len(attended), -1)), *self.others

    def heads(self, outputs: Sequence[torch.Tensor], normed: bool) -> list[torch.Tensor]:
        """Split the projections' outputs into the query, key and value, each [tokens, heads, size].

        With `normed`, the layer's own norms are applied to the query and the key.
        """
        parts = list(outputs if len(outputs) > 1 else torch.split(outputs[0], self.widths, dim=-1))
        for place, norm in enumerate(self.norms if normed else ()):
            size = next(norm.parameters()).shape[-1]  # a head's, or that of all heads together
            parts[place] = norm(torch.unflatten(parts[place], -1, (-1, size))).flatten(-2)
        return [torch.unflatten(part[0], -1, (-1, self.head_size)) for part in parts]

    def plain(self, outputs: Sequence[torch.Tensor], angles: Angles) -> list[torch.Tensor]:
        """Return the query, key and value that the kernel should give, computed in plain torch."""
        query, key, value = self.heads(outputs, normed=True)
        return [self.rotation.plain(query, angles), self.rotation.plain(key, angles), value]

    def store(self, angles: Angles) -> Store:
        return partial(rope_and_store, angles, self.rotation, self.head_norms)


def fuse_rope(trace: Trace, _: Forwards) -> Forwards:
    """Return a fused forward pass for each attention layer that a probe shows to compute what the kernel does."""
    forwards: Forwards = {}
    for module, call in trace.calls.items():
        if "position_embeddings" in call.kwargs and (forward := attempt(partial(_recognise, call))):
            _check(forward, call.output[0], call.kwargs["position_embeddings"])
            forwards[module] = forward
    return forwards


class _Listener:
    """An `Attention` for a probe. It records the query, key and value that it is given, and returns noise."""

    def inspect(self, module: Module, mask: Any, options: dict[str, Any]) -> None:
        """Do nothing: `self_check.Survey` has already refused any unknown mask or option."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, params: AttentionParams, store: Store
    ) -> torch.Tensor:
        self.heard, self.params = (query, key, value), params
        self.said = noise(query.shape[1] * value.shape[2], query.device, seed=9).view(TOKENS, query.shape[1], -1)
        return self.said.clone()


def _recognise(call: Call) -> AttentionForward | None:
    """Probe an attention layer, and return the `AttentionForward` that computes the same, or None if none does."""
    module, listener = call.module, _Listener()
    context = getattr(getattr(module, "config", None), FORWARD_CONTEXT, None)
    layers = [child for child in module.children() if is_linear(child)]
    if context is None or len(layers) not in (2, 4) or not (call.args or "hidden_states" in call.kwargs):
        return None
    args, kwargs = tree_map_only(torch.Tensor, _widened, (call.args, call.kwargs))
    inputs, angles = args[0] if args else kwargs["hidden_states"], kwargs["position_embeddings"]
    context.attention = listener
    with probing(module, inputs.device) as calls:
        outputs, *others = module.forward(*args, **kwargs)
    *first, last = calls
    if len(calls) != len(layers) or not hasattr(listener, "heard") or any(other is not None for other in others):
        return None
    if any(it.input is not inputs for it in first) or not same(last.input, listener.said):
        return None
    cos, _ = angles
    size, columns = listener.heard[0].shape[-1], cos.shape[-1]
    norms = [child for child in module.children() if child not in layers and list(child.parameters())]
    if not same(outputs, last.output) or len(norms) not in (0, 2) or cos.shape != (1, TOKENS, columns):
        return None
    head_norms = [it for it in map(rms_params, norms) if it and len(it.weight) == size]
    forward = AttentionForward(
        context,
        [it.module for it in first],
        [part[0].numel() for part in listener.heard],
        size,
        norms,
        head_norms if len({it[1:] for it in head_norms}) == 1 and len(head_norms) == 2 else (),
        Rotation(0),
        listener.params,
        last.module,
        tuple(others),
    )
    half = columns // 2
    for rotation in (Rotation(half), Rotation(columns), Rotation(half, True), Rotation(half, True, 2), Rotation(0)):
        candidate = replace(forward, rotation=rotation)
        if 2 * rotation.pairs <= size:
            expected = candidate.plain([it.output for it in first], angles)
            if all(map(same, listener.heard, expected)):
                return candidate
    return None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _check(forward: AttentionForward, like: torch.Tensor, angles: Angles) -> None:
    outputs = [sample(like.new_empty(1, TOKENS, sum(forward.widths)))]
    query, key, value = forward.heads(outputs, not forward.head_norms)
    keys, values = (like.new_zeros(2 * TOKENS, *part.shape[1:]) for part in (key, value))
    slots = torch.arange(2 * TOKENS - 1, 0, -2, device=like.device)
    query = forward.store(angles)(query, key, value, keys, values, slots)
    for found, expected in zip((query, keys[slots], values[slots]), forward.plain(outputs, angles), strict=True):
        require_near(found, expected)


def rope_and_store(
    angles: Angles,
    rotation: Rotation,
    norms: Sequence[NormParams],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    """Norm and rotate the query and key, write the key and value to the cache, and return the query.

    With its first three arguments bound, this function is a `Store`.
    """
    (count, query_heads, size), heads = query.shape, key.shape[1]
    turned = query.new_empty(query.shape)
    query, key, value = (as_rows(part.flatten(1)) for part in (query, key, value))
    cos, sin = (part.contiguous() for part in angles)
    gains = (norms[0].weight, norms[1].weight) if norms else (None, None)
    eps, offset = norms[0][1:] if norms else (0.0, 0.0)
    rows = rows_at_once(size)
    turn_and_store[(-(-count * query_heads // rows) + -(-count * heads // rows),)](
        query, key, value, cos, sin, *gains, turned, keys, values, slots,
        count, query.stride(0), key.stride(0), value.stride(0),
        QUERY_HEADS=query_heads, HEADS=heads, ROWS=rows, SIZE=size, SIZE_PAD=padded(size), COLUMNS=cos.shape[-1],
        PAIRS=rotation.pairs, INTERLEAVED=rotation.interleaved, STEP=rotation.step, EPS=eps, OFFSET=offset,
    )  # fmt: skip
    return turned


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def turn_and_store(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    query, key, value, cos, sin, query_gains, key_gains, turned, keys, values, slots,
    count, query_stride, key_stride, value_stride,
    QUERY_HEADS: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, SIZE_PAD: tl.constexpr,
    COLUMNS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, STEP: tl.constexpr,
    EPS: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Norm and rotate rows, each of which is one head of one token.

    The first programs take the queries. The others take the keys, and write them and the values to the cache.
    """
    program, lanes = tl.program_id(0), tl.arange(0, SIZE_PAD)[None, :]
    query_programs = tl.cdiv(count * QUERY_HEADS, ROWS)
    if program < query_programs:
        rows = (program * ROWS + tl.arange(0, ROWS))[:, None]
        tokens, heads = (rows // QUERY_HEADS).to(tl.int64), rows % QUERY_HEADS
        inside = (tokens < count) & (lanes < SIZE)
        _turn(
            query + tokens * query_stride + heads * SIZE, turned + rows.to(tl.int64) * SIZE, query_gains,
            cos + tokens * COLUMNS, sin + tokens * COLUMNS, lanes, inside, SIZE, PAIRS, INTERLEAVED, STEP, EPS, OFFSET,
        )  # fmt: skip
    else:
        rows = ((program - query_programs) * ROWS + tl.arange(0, ROWS))[:, None]
        tokens, heads = (rows // HEADS).to(tl.int64), rows % HEADS
        inside = (tokens < count) & (lanes < SIZE)
        entries = (tl.load(slots + tokens, mask=tokens < count, other=0) * HEADS + heads) * SIZE  # 64 bits
        _turn(
            key + tokens * key_stride + heads * SIZE, keys + entries, key_gains,
            cos + tokens * COLUMNS, sin + tokens * COLUMNS, lanes, inside, SIZE, PAIRS, INTERLEAVED, STEP, EPS, OFFSET,
        )  # fmt: skip
        given = tl.load(value + tokens * value_stride + heads * SIZE + lanes, mask=inside)
        tl.store(values + entries + lanes, given, mask=inside)


@triton.jit  # type: ignore[untyped-decorator]
def _turn(  # type: ignore[no-untyped-def]
    source, target, gains, cos, sin, lanes, inside,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, STEP: tl.constexpr,
    EPS: tl.constexpr, OFFSET: tl.constexpr,
):  # fmt: skip
    """Norm and rotate the heads at `source`, and write them to `target`.

    Each lane also loads the other value of its pair, so no thread needs another thread's values.
    """
    if INTERLEAVED:
        leads, pairs, partners = lanes % 2 == 0, lanes // 2, lanes ^ 1
    else:
        leads = lanes < PAIRS
        pairs, partners = tl.where(leads, lanes, lanes - PAIRS), tl.where(leads, lanes + PAIRS, lanes - PAIRS)
    turns = inside & (lanes < 2 * PAIRS)
    own = tl.load(source + lanes, mask=inside, other=0.0).to(tl.float32)
    other = tl.load(source + partners, mask=turns, other=0.0).to(tl.float32)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + EPS)[:, None]
        own *= scale * (tl.load(gains + lanes, mask=lanes < SIZE, other=0.0).to(tl.float32) + OFFSET)
        other *= scale * (tl.load(gains + partners, mask=lanes < 2 * PAIRS, other=0.0).to(tl.float32) + OFFSET)
    own *= tl.load(cos + pairs * STEP, mask=turns, other=1.0).to(tl.float32)
    other *= tl.load(sin + pairs * STEP, mask=turns, other=0.0).to(tl.float32)
    tl.store(target + lanes, tl.where(leads, own - other, own + other).to(target.dtype.element_ty), mask=inside)
