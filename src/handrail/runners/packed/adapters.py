"""Gives each row of a step its own request's adapter.

Consecutive rows with one adapter are a *run*. In plain torch a run costs two products for each layer. The Triton kernel
serves all short runs at once, cut into *tiles* of up to `TILE_ROWS` rows. It finds their factors through addresses in a
buffer, so a CUDA graph can hold it whichever adapters come and go.

An expert gets only the tokens that are routed to it, so its rows cannot be traced to their requests. The works of an
adapter that changes experts or routers therefore get a forward pass of their own within the step.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import NamedTuple

import torch

from handrail.checkpoint.adapter import Adapter
from handrail.core.errors import EngineError
from handrail.core.runner import Work
from handrail.hf.lora import Factors
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.lora import AdaptableModel, AdapterWeights
from handrail.runners.transfers import upload

Product = Callable[[torch.Tensor], torch.Tensor]

TILE_ROWS = 16
GRAPH_RANK = 512  # a step with a higher rank runs without a graph
_LONGEST_TILED = 64  # cuBLAS is better at a longer run


@dataclass(frozen=True, eq=False)
class TabledWeights(AdapterWeights):
    """An adapter's tensors, with the table of their addresses that the Triton kernel reads."""

    table: torch.Tensor  # for each of the model's linear layers, the addresses of its `Factors` and its rank, or zeros
    rank: int  # the highest of any layer
    alone: bool = False  # it needs a pass of its own, as it reaches layers that cannot tell one row from another


class Run(NamedTuple):
    """Consecutive rows of a batch that use the same adapter."""

    weights: TabledWeights
    first: int
    stop: int


class AdapterMapping(NamedTuple):
    """The assignment of adapters to the rows of a forward pass."""

    size: int  # the number of rows
    runs: Sequence[Run] = ()  # the rows that plain torch adapts
    tiles: torch.Tensor | None = None  # the rows that the kernel adapts; see `tiles_of`
    rank: int = 0  # at least the highest rank of the tiles' adapters
    layers: Container[str] = ()  # includes every layer that the tiles' adapters change
    swaps: Sequence[hf.Swap] = ()  # for the whole pass, see `Adapters._swaps_for`


class Columns(NamedTuple):
    """The columns that each linear layer takes in the output of a product that may join several layers."""

    names: Sequence[str]
    widths: Sequence[int]
    parts: torch.Tensor  # for each layer: its row of a table, its first column and its width
    like: torch.Tensor  # a dummy tensor that tells the kernel the factors' type


LoraKernel = Callable[[torch.Tensor, torch.Tensor, Columns, torch.Tensor, int], None]


class Adapters(AdaptableModel):
    """The adapters' state within `packed`. A request that names no adapter gets `own`, the checkpoint's."""

    def __init__(self, model: hf.Model) -> None:
        super().__init__(model)
        self.own: TabledWeights | None = None
        self.served: dict[str, Columns] = {}  # the layers whose forward pass is an `Adapted`
        self.kernel: LoraKernel | None = None
        self.mapping: AdapterMapping | None = None  # for the running pass; None gives all rows `own`
        self._places = {name: place for place, name in enumerate(self.layers)}
        self._home = hf.devices(model)[0]

    def load(self, adapter: Adapter) -> TabledWeights:
        weights = self.read(adapter)
        wrapped = {name for name, layer in self.layers.items() if layer.module is not layer.base}
        alone = bool(weights.mixture or (weights.factors.keys() | wrapped) - self.served.keys())
        return replace(self.tabled(weights.factors), mixture=weights.mixture, alone=alone)

    def passes(self, works: Sequence[Work]) -> list[list[int]]:
        """Divide a step's works into the groups that can share a forward pass. Return each group's indices."""
        groups = defaultdict[str | None, list[int]](list)
        for place, work in enumerate(works):
            adapter = work.request.adapter
            groups[adapter.digest if adapter and adapter.weights.alone else None].append(place)
        return list(groups.values())

    def _swaps_for(self, works: Sequence[Work]) -> list[hf.Swap]:
        """Return the swaps that apply a group's adapter to the layers that cannot give each row its own adapter."""
        adapter = works[0].request.adapter if works else None
        return self.swaps(adapter.weights, skipped=self.served) if adapter and adapter.weights.alone else []

    def tabled(self, factors: Mapping[str, Factors]) -> TabledWeights:
        """Return the factors together with the kernel's table of their addresses."""
        table = [[0] * 4] * len(self.layers)
        for name, parts in factors.items():
            table[self._places[name]] = [*(0 if part is None else part.data_ptr() for part in parts), len(parts.a)]
        return TabledWeights(
            factors, torch.tensor(table, device=self._home), max((row[-1] for row in table), default=0)
        )

    def columns(self, names: Sequence[str]) -> Columns:
        widths, first = [self.layers[name].out_features for name in names], self.layers[names[0]]
        parts = list(zip(map(self._places.get, names), accumulate(widths, initial=0), widths, strict=False))
        like = torch.empty(1, dtype=first.dtype, device=first.device)
        return Columns(names, widths, torch.tensor(parts, device=first.device), like)

    def apply_to(self, works: Iterable[Work]) -> bool:
        """Return whether any of the works uses an adapter, named or the checkpoint's own."""
        return self.own is not None or any(work.request.adapter for work in works)

    def runs(self, rows: Iterable[tuple[Work, int]]) -> list[Run]:
        """Return the runs of rows that have an adapter. `rows` has each work and its number of rows, in order."""
        runs, first = [], 0
        for adapter, group in groupby(rows, lambda pair: pair[0].request.adapter):
            stop = first + sum(count for _, count in group)
            if stop > first and (weights := adapter.weights if adapter else self.own):
                runs.append(Run(weights, first, stop))
            first = stop
        return runs

    def eager_mapping(self, works: Sequence[Work]) -> AdapterMapping:
        """Return the mapping for a step without a graph, whose `works` are in the batch's order.

        Short runs go to the kernel, if there is one, and the others to plain torch.
        """
        size, runs = sum(work.size for work in works), self.runs((work, work.size) for work in works)
        short = [run for run in runs if self.kernel and run.stop - run.first <= _LONGEST_TILED]
        swaps = self._swaps_for(works)
        if not short:
            return AdapterMapping(size, runs, swaps=swaps)
        tiles, used = upload(tiles_of(short), self._home), {run.weights for run in short}
        layers = set[str]().union(*(weights.factors for weights in used))
        return AdapterMapping(
            size, [run for run in runs if run not in short], tiles, max(it.rank for it in used), layers, swaps
        )


def tiles_of(runs: Iterable[Run], least: int = 0) -> torch.Tensor:
    """Cut runs into the kernel's tiles, and return them as a host tensor, padded with zeros to `least` tiles.

    Each tile has the address of its adapter's table, its first row and its number of rows.
    """
    tiles = [
        (weights.table.data_ptr(), start, min(TILE_ROWS, stop - start))
        for weights, first, stop in runs
        for start in range(first, stop, TILE_ROWS)
    ]
    return torch.tensor(tiles + [(0, 0, 0)] * (least - len(tiles)))


def add_runs(inputs: torch.Tensor, outputs: torch.Tensor, columns: Columns, runs: Iterable[Run]) -> None:
    """Apply each run's adapter to its rows of `outputs`, in place and in plain torch."""
    for weights, first, stop in runs:
        for name, end, width in zip(columns.names, accumulate(columns.widths), columns.widths, strict=True):
            if factors := weights.factors.get(name):
                factors.add(inputs[first:stop], outputs[first:stop, end - width : end])


@dataclass(frozen=True, slots=True)
class Adapted:
    """The forward pass of one linear layer, or of several joined ones, which applies each row's adapter."""

    adapters: Adapters
    product: Product
    columns: Columns

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs, mapping, own = self.product(inputs), self.adapters.mapping, self.adapters.own
        if mapping is None and own is None:
            return outputs
        outputs = outputs.contiguous()
        given, rows = inputs.reshape(-1, inputs.shape[-1]), outputs.view(-1, outputs.shape[-1])
        mapping = mapping or AdapterMapping(len(rows), [Run(own, 0, len(rows))] if own else ())
        if len(rows) != mapping.size:  # the kernel would write out of bounds
            raise EngineError(f"{self.columns.names[0]} got {len(rows)} rows in a step of {mapping.size} tokens.")
        add_runs(given, rows, self.columns, mapping.runs)
        if mapping.tiles is not None and any(name in mapping.layers for name in self.columns.names):
            assert self.adapters.kernel is not None
            self.adapters.kernel(given, rows, self.columns, mapping.tiles, mapping.rank)
        return outputs
