"""Runs a step in the fixed shapes of a CUDA graph or a compiler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from handrail.core.engine_request import EngineRequest
from handrail.core.runner import Work, blocks_for
from handrail.planning.step_memory import GRAPH_ROWS
from handrail.runners import UnsupportedError
from handrail.runners.packed import experts
from handrail.runners.packed.adapters import GRAPH_RANK, TILE_ROWS, AdapterMapping, Run, tiles_of
from handrail.runners.packed.attention import PagedAttention
from handrail.runners.packed.batch import (
    LONGEST_DRAFT,
    TILE_TOKENS,
    Batch,
    head_length,
    tiles_in,
)
from handrail.runners.packed.eager import EagerRunner, feeds_images, recurrence_of
from handrail.runners.sampling.device import Sampled
from handrail.runners.transfers import staged

Forward = Callable[[], torch.Tensor]
Capture = Callable[[Forward], Forward]

# The numbers of tokens that graphs have room for. Above 64, padding adds at most a quarter.
SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# Most steps with named adapters have a few, of a common rank. Their graphs launch far fewer empty programs.
_FEW_ADAPTERS, _COMMON_RANK = 4, 64
# The tile kernel's work is fixed by its shapes, so each size comes with room for these mean lengths of context.
_CONTEXTS = (256, 1024, 4096)
_MOST_TILED_TOKENS = 1 << 16


@dataclass(frozen=True, slots=True)
class Graph:
    """One captured step, with the room that it has."""

    size: int  # tokens
    tiles: int  # of attention; 0 for a kernel that needs none
    batch: Batch
    step: Forward
    adapter_tiles: int = 0  # 0 if it does not launch the LoRA kernel
    rank: int = 0


class GraphRunner:
    """Runs steps by replaying captured graphs. Between replays, only the contents of the buffers change.

    Every token goes as a row, so decoding, drafts and prompts all fit. A step with an image's tokens takes no graph.
    With `named`, the graphs launch the LoRA kernel for every linear layer, and so serve any named adapter. Otherwise
    they serve only the checkpoint's own adapter.
    """

    def __init__(
        self,
        eager: EagerRunner,
        context_length: int,
        largest: int,
        capture: Capture,
        compiled: bool = False,
        named: bool = False,
        longest_prefill: int = 0,
        output: torch.Tensor | None = None,
    ) -> None:
        """Capture graphs for decoding up to `largest` tokens, and for prompts of up to `longest_prefill`.

        `output` is that of other graphs for the same `largest`, which never run together with these.
        """
        model = eager.model
        self._eager, self._builder, self._adapters = eager, eager.builder, model.adapters
        self._compiled = torch.compile(self._forward, fullgraph=True) if compiled else None
        self._largest = next((size for size in SIZES if size >= largest), SIZES[-1])
        most = min(max(self._largest, longest_prefill), experts.most_tokens(model.expert_bytes))
        if not (sizes := [size for size in SIZES if size <= most]):
            raise UnsupportedError("its experts are too large to be copied for each token")
        if model.experts_wait:
            raise UnsupportedError("its rounded experts need their Triton kernel for that")
        rows = max(self._largest, GRAPH_ROWS)
        # All graphs write their logits here, so that none keeps memory of its own in their pool.
        self.output = _logits_like(eager, rows) if output is None else output
        blocks = 1 + min(rows, sizes[-1]) * blocks_for(context_length)
        room = head_length(sizes[-1]) + 2 * blocks  # with window blocks
        self._buffer = torch.zeros(room, dtype=torch.long, device=model.devices[0])
        self._tiles = self._buffer.new_zeros(self._largest, 3)

        self.captured: list[Graph] = []
        for size in reversed(sizes):  # the largest first, so that the others fit in the memory that it leaves
            self._fill([], size)
            forms = product(self._attention_forms(size, context_length), self._mappings(size, named))
            for (tiles, prefill), mapping in reversed(list(forms)):
                batch = Batch.over(self._buffer, size, tiles, prefill=prefill)
                lora = (len(mapping.tiles), mapping.rank) if mapping and mapping.tiles is not None else ()
                self.captured.insert(0, Graph(size, tiles, batch, capture(partial(self._step, batch, mapping)), *lora))

    def graph_for(self, works: Sequence[Work]) -> Graph | None:
        """Return the smallest graph that can run these works, or None if they must run eagerly."""
        sizes, kernel = [work.size for work in works], self._eager.kernel
        size, longest = sum(sizes), max(sizes)
        if size > self.captured[-1].size or longest > (self._builder.longest_steps or longest):
            return None
        if size > len(self.output) and sum(max(1, work.logit_rows) for work in works) > len(self.output):
            return None
        named = [work.request.adapter.weights for work in works if work.request.adapter]
        if any(weights.alone for weights in named) or any(map(feeds_images, works)):
            return None
        if longest > LONGEST_DRAFT and not all(kernel.takes(works, self._buffer.device)):
            return None
        prefill = longest > LONGEST_DRAFT or size > self._largest
        tiles = sum(map(tiles_in, works)) if kernel.needs_tiles else 0
        runs = self._runs(works) if named else []
        adapter_tiles = sum(-(-(stop - first) // TILE_ROWS) for _, first, stop in runs)
        rank = max((run.weights.rank for run in runs), default=0)
        for graph in self.captured:
            fits = size <= graph.size and (not graph.tiles or tiles + graph.size - size <= graph.tiles)
            if fits and graph.batch.prefill == prefill and adapter_tiles <= graph.adapter_tiles and rank <= graph.rank:
                return graph
        return None

    def logits(self, works: Sequence[Work], graph: Graph, sampled: Sampled | None = None) -> torch.Tensor:
        """Replay the graph on the works, and return a copy of their logits."""
        self._fill(works, graph.size, sampled)
        graph.batch.feed(sampled)
        if graph.adapter_tiles:
            tiles = staged(tiles_of(self._runs(works), graph.adapter_tiles), self._tiles.device)
            self._tiles[: graph.adapter_tiles].copy_(tiles, non_blocking=True)
        return graph.step()[: sum(work.logit_rows for work in works)].clone()

    def _fill(self, works: Sequence[Work], size: int, sampled: Sampled | None = None) -> None:
        packed, _ = self._builder.pack(works, [True] * len(works), size, sampled)
        self._buffer[: len(packed)].copy_(staged(packed, self._buffer.device), non_blocking=True)

    def _runs(self, works: Sequence[Work]) -> list[Run]:
        order = self._builder.order(works, [True] * len(works))
        return self._adapters.runs((works[index], works[index].size) for index in order)

    def _step(self, batch: Batch, mapping: AdapterMapping | None) -> torch.Tensor:
        """Run the model on the buffers' contents, and return the wanted rows of logits and then spare ones."""
        model, output = self._eager.model, self.output[: len(batch.tokens)]
        wanted = batch.wanted[: len(output)]
        compiled = self._compiled if len(batch.tokens) <= self._largest else None
        with torch.no_grad(), model.engaged(fused=not compiled, mapping=mapping):  # the compiler fuses for itself
            if len(batch.tokens) == len(output):
                return torch.index_select((compiled or self._forward)(batch), 0, wanted, out=output)
            with model.selecting(wanted):
                return output.copy_(self._forward(batch))

    def _forward(self, batch: Batch) -> torch.Tensor:
        eager = self._eager
        attention = PagedAttention(eager.cache, batch, eager.kernel)
        return eager.model.all_logits(batch, attention, recurrence_of(eager.cache, batch))

    def _attention_forms(self, size: int, context_length: int) -> list[tuple[int, bool]]:
        """Return the variants of graph to capture for `size` tokens: each one's tiles, and whether it is for prefill.

        The tile kernel gets no graph for prefill, as it would read a work's history once for each token.
        """
        decodes = size <= self._largest
        if self._eager.kernel.needs_tiles:
            tokens = {min(size * min(context, context_length), _MOST_TILED_TOKENS) for context in _CONTEXTS}
            return [(max(size, -(-count // TILE_TOKENS)), False) for count in sorted(tokens) if decodes]
        prefills = min(size, self._builder.longest_steps or size) > LONGEST_DRAFT
        return [(0, prefill) for prefill, wanted in ((False, decodes), (True, prefills)) if wanted]

    def _mappings(self, size: int, named: bool) -> Sequence[AdapterMapping | None]:
        """Return the variants of the LoRA kernel's launches for `size` tokens, the cheapest first.

        None stands for plain torch with the checkpoint's own adapter, which is the faster for a long prompt.
        """
        adapters, tiles = self._adapters, -(-size // TILE_ROWS)
        if named:
            forms = ((min(size, tiles + _FEW_ADAPTERS - 1), _COMMON_RANK), (size, GRAPH_RANK))
            return [AdapterMapping(size, (), self._tiles[:count], rank, adapters.served) for count, rank in forms]
        if adapters.own and adapters.kernel and not self._compiled and size <= self._largest:
            return [AdapterMapping(size, (), self._tiles[:tiles], adapters.own.rank, adapters.own.factors)]
        return [None]


def _logits_like(eager: EagerRunner, rows: int) -> torch.Tensor:
    """Return room for `rows` rows of logits. Their width and type are found by running one token in the spare block."""
    cache = eager.cache
    request, window_table = EngineRequest.from_token_ids([0]), [cache.spare_window_block or 0]
    row = eager.logits([Work(0, request, [0], 0, 1, [cache.spare_block], window_table=window_table)])
    return torch.empty(rows, row.shape[1], dtype=row.dtype, device=row.device)
