"""Runs a step eagerly, which suits one of any shape."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import torch

from handrail.core.runner import Work
from handrail.runners.gpu.images import ImagePiece, pieces_of, refuse, rope_positions
from handrail.runners.packed.adapters import AdapterMapping
from handrail.runners.packed.attention import AttentionKernel, PagedAttention
from handrail.runners.packed.batch import (
    Batch,
    BatchBuilder,
    has_prefill,
    tiles_in,
)
from handrail.runners.packed.kv_cache import KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.state import SlotRecurrence
from handrail.runners.sampling.device import Sampled
from handrail.runners.transfers import upload


class EagerRunner:
    """Runs a step of any shape through the model, without a graph."""

    def __init__(self, model: PackedModel, cache: KVCache, kernel: AttentionKernel) -> None:
        self.model, self.cache, self.kernel = model, cache, kernel
        longest_steps = cache.states.kernel.longest if cache.states else None
        self.builder = BatchBuilder(cache.spare_block, model.rope_switch, cache.spare_window_block, longest_steps)

    @torch.inference_mode()
    def logits(
        self, works: Sequence[Work], rows: Sequence[bool] | None = None, sampled: Sampled | None = None
    ) -> torch.Tensor:
        """Run the works, and return `logit_rows` rows of logits for each, in order.

        `rows` overrides the kernel's choice of which works go as rows and which as chunks. `sampled` has any tokens
        that are `PENDING`.
        """
        home = self.model.devices[0]
        rows = self.kernel.takes(works, home) if rows is None else rows
        size = sum(work.size for work in works)
        buffer, parts = self.builder.pack(works, rows, size, sampled)
        tiles = sum(map(tiles_in, compress(works, rows))) if self.kernel.needs_tiles else 0
        batch = Batch.over(upload(buffer, home), size, tiles, parts, has_prefill(compress(works, rows)))
        batch.feed(sampled)
        placed, count = [works[index] for index in self.builder.order(works, rows)], sum(w.logit_rows for w in works)
        adapters, images = self.model.adapters, self.model.images
        mappings = None
        if adapters.apply_to(works):
            output_mapping = AdapterMapping(max(1, count), adapters.runs((work, work.logit_rows) for work in works))
            mappings = adapters.eager_mapping(placed), output_mapping
        batch, pieces = self._with_images(batch, placed) if any(map(feeds_images, works)) else (batch, [])
        attention = PagedAttention(self.cache, batch, self.kernel, bool(images.sliding_only))
        with images.embedding(pieces):
            return self.model.wanted_logits(batch, attention, count, recurrence_of(self.cache, batch), mappings)

    def _with_images(self, batch: Batch, works: Sequence[Work]) -> tuple[Batch, list[ImagePiece]]:
        """Return the batch with its images' positions and attention, and the pieces of images that it holds.

        `works` must be in the batch's order.
        """
        images, pieces, positions, first = self.model.images, [], [], 0
        for work in works:
            pieces += (own := pieces_of(work.request, work.start, work.stop, first))
            for size in (len(span.embeddings) for span, *_ in own if span.bidirectional):
                if images.sliding_only is None:
                    refuse(work.request, "packed", "let its tokens see each other")
                if size > (images.spared_window or size):
                    refuse(work.request, "packed", f"let more than {images.spared_window} of its tokens see each other")
                batch = replace(batch, bidirectional=True)
            positions.append(rope_positions(work.request, work.start, work.start + work.size))
            first += work.size
        if (axes := max(map(len, positions))) > 1:
            rotary = np.concatenate([np.broadcast_to(each, (axes, each.shape[1])) for each in positions], axis=1)
            batch = replace(batch, rotary=upload(rotary, batch.tokens.device))
        return batch, pieces


def feeds_images(work: Work) -> bool:
    """Return whether the work holds tokens of an image. Text after an image needs only its positions shifted."""
    return bool(work.request.image_spans and pieces_of(work.request, work.start, work.stop))


def recurrence_of(cache: KVCache, batch: Batch) -> SlotRecurrence | None:
    return SlotRecurrence(cache.states, batch) if cache.states else None
