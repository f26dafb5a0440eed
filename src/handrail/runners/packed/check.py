"""The self-check: the probe's texts through a way of running steps, against the stock model's logits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise, product, zip_longest

import torch

from handrail.core.request import Request
from handrail.core.runner import BLOCK_SIZE, Work
from handrail.runners.packed.attention import Kernel, current_device
from handrail.runners.packed.batch import Batch, Packer, tiles_in
from handrail.runners.packed.cache import Cache, Layer
from handrail.runners.packed.tiles import TileKernel
from handrail.runners.probe import TOLERANCES, Probe, UnsupportedError

CHECK_BLOCKS = 4
_HISTORIES = ((1100,), (1, 2, 16, 17, 32, 33, 129, 300, 700))

Logits = Callable[[Sequence[Work]], torch.Tensor]


def check(probe: Probe, logits: Logits, most_tokens: int | None = None) -> None:
    """The texts share steps: a first chunk, a second on top of it, then single tokens, in blocks that are apart.

    With `most_tokens`, they go in equal chunks that fill steps of that size instead.
    """
    texts = [_works(probe, index, most_tokens) for index in range(len(probe.texts))]
    if most_tokens == 1:
        steps = [[work] for works in texts for work in works]
    else:
        steps = [[work for work in works if work] for works in zip_longest(*texts)]
    found: list[list[torch.Tensor]] = [[] for _ in texts]
    for works in steps:
        for work, rows in zip(works, torch.split(logits(works), [work.size for work in works]), strict=True):
            found[work.sequence].append(rows)
    for index, parts in enumerate(found):
        probe.check(index, 0, torch.cat(parts))


@torch.inference_mode()
def check_kernel(kernel: Kernel, layers: Sequence[Layer], lengths: Sequence[Sequence[int]] = _HISTORIES) -> None:
    """Against the portable kernel, on random histories longer than the probe's, for each kind of layer."""
    kinds = {replace(layer, scoring=layer.scoring._replace(sinks=None)): layer for layer in layers}
    for layer, histories in product(kinds.values(), lengths):
        chance = torch.Generator().manual_seed(0)
        count = -(-max(histories) // BLOCK_SIZE)
        cache = Cache([layer], count)
        [keys], [values] = cache.keys, cache.values
        query = torch.empty(len(histories), layer.query_heads, layer.key_size, dtype=layer.dtype, device=layer.device)
        for part in (query, keys, values):
            part.copy_(torch.randn(part.shape, generator=chance))
        works = [
            Work(0, Request.from_token_ids([0]), [0] * n, n - 1, n, torch.randperm(count, generator=chance).tolist())
            for n in histories
        ]
        buffer, _ = Packer(cache.spare_block).pack(works, [True] * len(works), len(works))
        batch = Batch.over(buffer.to(layer.device), len(works), sum(map(tiles_in, works)))
        scoring = layer.scoring._replace(scale=layer.key_size**-0.5)
        with current_device(layer.device):
            found, expected = (it(batch)(query, keys, values, scoring) for it in (kernel, TileKernel))
        errors = (found - expected).float().flatten(1).norm(dim=1) / expected.float().flatten(1).norm(dim=1)
        if not (error := float(errors.max())) <= TOLERANCES[layer.dtype] / 3:
            raise UnsupportedError(f"it differs from the portable kernel by {error:.1%}")


def _works(probe: Probe, index: int, most_tokens: int | None) -> list[Work]:
    text = probe.texts[index]
    if most_tokens is None:
        stops = {len(text) // 3, *range(len(text) - 2, len(text))}
    else:
        stops = set(range(0, len(text), max(1, most_tokens // len(probe.texts))))
    edges = sorted({0, len(text)} | {stop for stop in stops if stop > 0})
    blocks = range(index, CHECK_BLOCKS, len(probe.texts))[::-1]
    request = Request.from_token_ids(text)
    return [Work(index, request, text, a, b, blocks, score=True) for a, b in pairwise(edges)]
