"""The `fused` runner, which lays each step's works out for the kernels, runs the program on them and samples."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.quantized import UnknownFormatError
from handrail.core.engine_request import EngineRequest, ImageSpan
from handrail.core.errors import LoadError
from handrail.core.resources import available_cores
from handrail.core.runner import BLOCK_SIZE, Runner, RunnerCapabilities, RunnerOutput, Work
from handrail.planning.cache_layout import CacheSize, fused_layout
from handrail.planning.memory import kv_cache_room
from handrail.planning.option import Quantize
from handrail.runners.fused.adapter import FusedAdapter, lora_batches
from handrail.runners.fused.cache import FusedCache
from handrail.runners.fused.calibration import CALIBRATION_TOKENS, calibration_sample
from handrail.runners.fused.decoder import Decoder, ImageRows, StepTokens
from handrail.runners.fused.disk_cache import DiskCache
from handrail.runners.fused.kernels import ForwardBatch, Segment
from handrail.runners.fused.kernels.forward import ThreadPool, default_threads
from handrail.runners.fused.language.arguments import Record, integers
from handrail.runners.fused.machine import Target
from handrail.runners.fused.program import Program
from handrail.runners.fused.sources import Sources
from handrail.runners.fused.support import description_of, kv_dtype, max_batched_tokens, weight_bytes
from handrail.runners.fused.weight_cache import WeightCache
from handrail.runners.sampling.host import sample

_CALIBRATION_BLOCKS = range(CALIBRATION_TOKENS // BLOCK_SIZE)
_CALIBRATION_CACHE = CacheSize(len(_CALIBRATION_BLOCKS), len(_CALIBRATION_BLOCKS), 1)


class FusedRunner:
    model: "FusedModel"
    cache_size: CacheSize

    def __init__(self, checkpoint: Checkpoint, quantize: Quantize = "none", cache_of: Runner | None = None) -> None:
        """Load the model. If `cache_of` is a `FusedRunner`, this is its draft model and shares its cache."""
        settings, config = checkpoint.settings, description_of(checkpoint)
        unloaded = weight_bytes(checkpoint, quantize)
        if isinstance(cache_of, FusedRunner):
            size, cache = cache_of.cache_size, cache_of.model.cache
        else:
            room = kv_cache_room("cpu", settings, unloaded=unloaded)
            layout = fused_layout(config, kv_dtype(checkpoint, quantize))
            size, cache = layout.size_for(room, settings, checkpoint.context_length), None
        self.cache_size = size
        threads = settings.threads or default_threads(available_cores(), unloaded)
        self.model = FusedModel(checkpoint, quantize, size, threads, Target.host(), cache)
        self.capabilities = RunnerCapabilities(
            name="fused",
            num_blocks=size.num_blocks,
            max_batched_tokens=self.model.max_batched_tokens,
            speculative_budget=6,
            step_bytes=self.model.program.bytes_per_step + (own.nbytes if (own := self.model.own_adapter) else 0),
            num_window_blocks=size.num_window_blocks,
            sliding_window=config.sliding_window,
            num_states=size.num_states,
            overwrites_states=True,
            rope_switch=config.rope_switch,
        )

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        return [sample(work, logits) for work, logits in zip(works, self.model.forward(works), strict=True)]

    def load_adapter(self, adapter: Adapter) -> FusedAdapter:
        return self.model.load_adapter(adapter)

    def release(self, sequence: int) -> None:
        """Do nothing, because a sequence has no state outside the engine's blocks and state slots."""

    def close(self) -> None:
        self.model.close()
        del self.model


class FusedModel:
    """A compiled model with its cache and threads, which computes the logits of a step's works."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        quantize: Quantize,
        size: CacheSize,
        threads: int,
        target: Target,
        cache: FusedCache | None = None,
    ) -> None:
        config = description_of(checkpoint)
        self._rope_switch, self._num_logits, self._threads = config.rope_switch, config.lm_head.out_features, threads
        self._config, self._sources, self._target = config, Sources(checkpoint, config), target
        self._num_mixtures, self._top_k = len(config.mixtures), config.top_k
        try:
            self._sources.check()  # the plan may have seen only the headers
        except UnknownFormatError as error:
            raise LoadError(f"The runner fused does not implement {error}. Set runner to packed.") from None
        size = CacheSize(*map(max, size, _CALIBRATION_CACHE))
        self.cache = cache or FusedCache(config, size, kv_dtype(checkpoint, quantize, target))
        self.max_batched_tokens = max_batched_tokens(checkpoint)
        self._disk = DiskCache(checkpoint.settings.disk_cache_bytes)
        with DiskCache.paused(), ThreadPoolExecutor(threads) as executor:
            own = self.load_adapter(checkpoint.adapter) if checkpoint.adapter else None
            # The base is rounded without it, so an adapter answers alike whichever one the model was started with.
            self.own_adapter: FusedAdapter | None = None
            self._load(checkpoint, quantize, executor)
            self.own_adapter = own

    def forward(self, works: Sequence[Work]) -> list[NDArray[np.float32]]:
        """Run one step, and return each work's `logit_rows` rows of logits. The next call overwrites them."""
        order = sorted(range(len(works)), key=lambda index: id(self._adapter(works[index])))
        with DiskCache.paused():
            self._pool.run(self.program.ops, 0, self.program.num_ops, self._prepare([works[index] for index in order]))
        ends = dict(zip(order, accumulate(works[index].logit_rows for index in order), strict=True))
        logits = self.program.logits[:, : self._num_logits]
        return [logits[ends[index] - work.logit_rows : ends[index]] for index, work in enumerate(works)]

    def load_adapter(self, adapter: Adapter) -> FusedAdapter:
        """Pack an adapter for this model. It changes nothing that a step uses, so any thread may call it."""
        return FusedAdapter(adapter, self._config, self._sources, self._target, self._disk)

    def close(self) -> None:
        self._pool.close()
        self._disk.close()

    def _load(self, checkpoint: Checkpoint, quantize: Quantize, executor: Executor) -> None:
        """Build the program and its threads, with the weights from the disk cache or else from the checkpoint."""
        config, target, disk = self._config, self._target, self._disk
        sample = calibration_sample(checkpoint.tokenizer, config.vocab_size) if quantize == "int4" else []
        # Calibration runs the model, so its result also depends on the KV cache's type.
        recipe = target.key, quantize, sample and (sample, self.cache.dtype)
        weights = WeightCache(disk, checkpoint, recipe)
        cached, rows = weights.load(executor.map), self.max_batched_tokens
        self.program = Program(config, self._sources, quantize, target, rows, executor, disk, cached)
        self._decoder = Decoder(config, self.program, self.cache)
        self._pool = ThreadPool(target, self.program.kernels, self._threads, disk)
        try:
            self._calibrate(sample)
        except BaseException:
            self.close()
            raise
        disk.trim_later()
        if not cached:
            weights.save_later(self.program.packed)

    def _adapter(self, work: Work) -> FusedAdapter | None:
        return work.request.adapter.weights if work.request.adapter else self.own_adapter

    def _calibrate(self, ids: list[int]) -> None:
        """Run a sample through the model, and round each int4 matrix just as the sample reaches it."""
        if not self.program.unfilled:
            return
        work = Work(0, EngineRequest.from_token_ids(ids), ids, 0, len(ids), _CALIBRATION_BLOCKS, score=True)
        batch = self._prepare([replace(work, window_table=_CALIBRATION_BLOCKS, state_targets=((len(ids), 0),))])
        for first, stop in pairwise([0, *self.program.unfilled]):
            self._pool.run(self.program.ops, first, stop, batch)
            self.program.unfilled.pop(stop)(len(ids))

    def _prepare(self, works: Sequence[Work]) -> Record:
        """Make the works' block copies, fill the program's input buffers, and return the step's `ForwardBatch`."""
        token_ids: list[int] = []
        long: list[bool] = []
        places: list[tuple[int, ...]] = []
        adapters: list[FusedAdapter | None] = []
        images: list[ImageRows] = []
        logit_rows: list[int] = []
        segments: list[Record] = []
        starts = list(accumulate((work.size for work in works), initial=0))
        for work, (start, stop) in zip(works, pairwise(starts), strict=True):
            self.cache.prepare(work)
            token_ids += work.tokens
            long += [len(work.token_ids) > (self._rope_switch or math.inf)] * work.size
            places += self._places(work)
            adapters += [self._adapter(work)] * work.size
            images += _image_rows(work, start)
            segments += self._segments(work, start, len(logit_rows))
            logit_rows += range(stop - work.logit_rows, stop)
        positions, blocks, window_blocks, state_sources, state_targets = map(integers, zip(*places, strict=True))
        has_axes = any(work.request.rope_positions is not None for work in works)
        rope_positions = np.concatenate([_rope_positions(work) for work in works]) if has_axes else None
        self._decoder.set_inputs(tokens := StepTokens(token_ids, positions, rope_positions, long, images))
        ids, text_ids = self._decoder.ids_to_embed(tokens)
        longest = max(work.start + work.size for work in works)
        return ForwardBatch.record(
            rows=len(token_ids),
            token_ids=integers(ids),
            text_ids=integers(text_ids),
            positions=positions,
            blocks=blocks,
            window_blocks=window_blocks,
            state_sources=state_sources,
            state_targets=state_targets,
            logit_rows=len(logit_rows),
            logit_row_indices=integers(logit_rows),
            num_sequences=len(works),
            sequence_starts=integers(starts),
            num_segments=len(segments),
            segments=Segment.array(segments),
            num_splits=self._decoder.num_splits(len(token_ids), len(segments), longest, self._threads),
            deepstack=self._decoder.deepstack(tokens),
            lora=lora_batches(adapters, logit_rows, self._num_mixtures, self._top_k) if any(adapters) else None,
            num_bands=integers([0] * self._num_mixtures),
        )

    def _places(self, work: Work) -> Iterator[tuple[int, int, int, int, int]]:
        """Yield each token's position, block and window block, and the state slots that it reads and writes.

        All tokens up to the length of one of `work.state_targets` write that target's slot, and all but the first of
        them also read it.
        """
        source = self.cache.empty_state if work.state_source is None else work.state_source
        for position in range(work.start, work.start + work.size):
            place = position // BLOCK_SIZE
            target = next((slot for length, slot in work.state_targets if length > position), 0)
            yield (
                position,
                work.block_table[place],
                work.window_table[place] if work.window_table else 0,
                source,
                target,
            )
            source = target

    def _segments(self, work: Work, row: int, logit_row: int) -> Iterator[Record]:
        """Yield the work's `Segment`s, cut at the row limit and at the edges of bidirectional image spans.

        `row` is the index of the work's first row in the step, and `logit_row` its index among rows that need logits.
        """
        block_table, window_table = integers(work.block_table), integers(work.window_table)
        most, without_logits, end = self._decoder.segment_rows, work.size - work.logit_rows, work.start + work.size
        spans = [span for span in _spans_in(work) if span.bidirectional]
        if spans and spans[-1].stop > end:
            raise IndexError("a work stops inside a bidirectional span")
        edges = {edge - work.start for span in spans for edge in (span.start, span.stop) if edge > work.start}
        for start, stop in pairwise(sorted({*range(0, work.size, most), *edges, work.size})):
            image = next((span for span in spans if span.start <= work.start + start < span.stop), None)
            yield Segment.record(
                row=row + start,
                rows=stop - start,
                position=work.start + start,
                logit_rows=max(0, stop - max(start, without_logits)),
                logit_row=logit_row + max(0, start - without_logits),
                image_start=image.start if image else end,
                image_stop=image.stop if image else 0,
                block_table=block_table,
                window_table=window_table,
            )


def _spans_in(work: Work) -> list[ImageSpan]:
    return [span for span in work.request.image_spans if span.start < work.stop and span.stop > work.start]


def _image_rows(work: Work, row: int) -> Iterator[ImageRows]:
    """Yield the part of each image span that the work feeds. `row` is the index of the work's first row in the step."""
    for span in _spans_in(work):
        start, stop = max(span.start, work.start), min(span.stop, work.stop)
        part, rows = (
            slice(start - span.start, stop - span.start),
            slice(row + start - work.start, row + stop - work.start),
        )
        yield ImageRows(rows, span.embeddings[part], None if span.deepstack is None else span.deepstack[:, part])


def _rope_positions(work: Work) -> NDArray[np.int64]:
    """Return the multi-axis RoPE positions of the work's tokens, as [token, axis]."""
    positions = np.arange(work.start, work.start + work.size)[:, None].repeat(3, axis=1)
    if (prompt := work.request.rope_positions) is not None:
        positions += prompt.max() + 1 - prompt.shape[1]
        in_prompt = prompt.T[work.start :][: work.size]
        positions[: len(in_prompt)] = in_prompt
    return positions
