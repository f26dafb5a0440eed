"""The CUDA kernel for rows. It reads keys and values where they lie, and its grid does not depend on their number.

Importing this needs Triton, which torch's CUDA builds for Linux bring.
"""

import torch
import triton
import triton.language as tl

from handrail.core.runner import BLOCK_SIZE
from handrail.runners.packed.batch import Batch
from handrail.runners.packed.kv_cache import AttentionParams

_SMALLEST_DOT = 16


class TritonKernel:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __call__(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        batch, (count, query_heads, _), (_, heads, value_size) = self._batch, query.shape, values.shape
        # A few rows would leave most of the card idle, so each context is split among several programs.
        splits = 16 if count <= 8 else 4
        parts = query.new_empty((count, query_heads, splits, value_size), dtype=torch.float32)
        totals = query.new_empty((count, query_heads, splits), dtype=torch.float32)
        # One stage: Triton 3.1 cannot pipeline loads whose addresses are themselves loaded.
        attend_split[count, heads, splits](
            query.contiguous(), keys, values, batch.positions, batch.tables, batch.blocks, parts, totals,
            **constants(query, values, params, splits), num_warps=4, num_stages=1,
        )  # fmt: skip
        if params.sinks is not None:
            totals = torch.cat([totals, params.sinks.float().view(1, -1, 1).expand(count, -1, -1)], dim=-1)
        return (parts * totals.softmax(-1)[..., :splits, None]).sum(2).to(values.dtype)


def constants(query: torch.Tensor, values: torch.Tensor, params: AttentionParams, splits: int) -> dict[str, float]:
    heads, group, key_size, value_size = (
        values.shape[1],
        query.shape[1] // values.shape[1],
        query.shape[2],
        values.shape[2],
    )
    return {
        "SCALE": params.scale,
        "SOFTCAP": params.softcap or 0.0,
        "WINDOW": params.window or 0,
        "HEADS": heads,
        "GROUP": group,
        "KEY": key_size,
        "VALUE": value_size,
        "GROUP_PAD": _padded(group),
        "KEY_PAD": _padded(key_size),
        "VALUE_PAD": _padded(value_size),
        "SPLITS": splits,
        "PAGE": BLOCK_SIZE,
        # A T4 has 64 KB of shared memory for a tile of keys and a tile of values.
        "TILE": 32 if _padded(key_size) * values.element_size() <= 256 else 16,
    }


def _padded(size: int) -> int:
    padded = _SMALLEST_DOT
    while padded < size:
        padded *= 2
    return padded


@triton.jit  # type: ignore[untyped-decorator]
def attend_split(  # type: ignore[no-untyped-def]  # Triton gives annotations a meaning of its own
    query, keys, values, positions, tables, blocks, parts, totals,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    GROUP_PAD: tl.constexpr, KEY_PAD: tl.constexpr, VALUE_PAD: tl.constexpr,
    SPLITS: tl.constexpr, PAGE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """One row, one key head, one part of the context: that part's attention, and the log of its total weight."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    stop = tl.load(positions + row).to(tl.int32) + 1
    first = tl.maximum(stop - WINDOW, 0) if WINDOW > 0 else stop * 0
    share = (stop - first + SPLITS * TILE - 1) // (SPLITS * TILE) * TILE
    first += split * share
    stop = tl.minimum(stop, first + share)
    table = blocks + tl.load(tables + row)

    members, key_lanes, value_lanes = tl.arange(0, GROUP_PAD), tl.arange(0, KEY_PAD), tl.arange(0, VALUE_PAD)
    real, in_key, in_value = members < GROUP, key_lanes[None, :] < KEY, value_lanes[None, :] < VALUE
    queries = (row * HEADS + head) * GROUP + members
    asked = tl.load(query + queries[:, None] * KEY + key_lanes[None, :], mask=real[:, None] & in_key, other=0.0)

    top = tl.full([GROUP_PAD], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_PAD], tl.float32)
    summed = tl.zeros([GROUP_PAD, VALUE_PAD], tl.float32)
    for start in range(first, stop, TILE):
        at = start + tl.arange(0, TILE)
        seen = at < stop
        entries = (tl.load(table + at // PAGE, mask=seen, other=0) * PAGE + at % PAGE) * HEADS + head  # 64 bits
        key = tl.load(keys + entries[:, None] * KEY + key_lanes[None, :], mask=seen[:, None] & in_key, other=0.0)
        scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * SCALE
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1) * SOFTCAP  # tanh
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        at_values = values + entries[:, None] * VALUE + value_lanes[None, :]
        value = tl.load(at_values, mask=seen[:, None] & in_value, other=0.0)
        summed = summed * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        top = new_top

    total = tl.maximum(total, 1.0)  # only an empty part has less, and its top of -inf gives it no weight
    outputs = queries * SPLITS + split
    tl.store(totals + outputs, top + tl.log(total), mask=real)
    at_parts = parts + outputs[:, None] * VALUE + value_lanes[None, :]
    tl.store(at_parts, summed / total[:, None], mask=real[:, None] & in_value)
