"""What benchmarks/gpu.py times on a model: Handrail's engine, and transformers."""

import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import cycle, takewhile
from typing import Any

import torch
import transformers

from benchmarks.gpu_models import CONTEXT
from handrail.bench.workloads import DECODE_128, Prompts, Speed, Workload, reply_limit, speed_of, wait_until_idle
from handrail.checkpoint.adapter import Adapter
from handrail.core.engine_request import EngineRequest, LoadedAdapter
from handrail.core.identity import Identity
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.engine.engine import Engine
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.build import build_packed_runner

_PATIENCE = 120  # seconds to wait for a reply of transformers, after which the workload fails
_LATE_STEPS = 8  # how many steps after the first of transformers' sequences the last may start


class Handrail:
    """An engine on the `packed` runner. A batch's prompts take the `adapters` in turn."""

    def __init__(self, engine: Engine, vocab_size: int, adapters: Sequence[LoadedAdapter]) -> None:
        self.engine, self.vocab_size, self._adapters = engine, vocab_size, adapters

    def fits(self, workload: Workload) -> bool:
        return workload.fits(self.engine, DECODE_128.sequences, CONTEXT)

    def time(self, prompts: Prompts, new_tokens: int, params: SamplingParams) -> Speed:
        params = params.replace(max_new_tokens=reply_limit(prompts, new_tokens, CONTEXT))
        events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        requests = [
            (EngineRequest(tuple(ids), params, adapter=adapter), _Streamer(index, events))
            for index, (ids, adapter) in enumerate(zip(prompts, cycle(self._adapters or [None])))
        ]

        def tokens() -> Iterator[tuple[int, float]]:
            while isinstance(event := events.get(), tuple):
                yield event
            if event:
                raise event

        began, sequences = time.perf_counter(), self.engine.submit(requests)
        try:
            return speed_of(began, tokens(), len(prompts), new_tokens)
        finally:
            for sequence in sequences:
                sequence.cancel()
            wait_until_idle(self.engine)


class _Streamer:
    """Queues the sequence's number and the time for each token, and then its error or None."""

    def __init__(self, index: int, events: queue.SimpleQueue[Any]) -> None:
        self._index, self._events = index, events

    def on_token(self, token: object, reason: object) -> bool:
        self._events.put((self._index, time.perf_counter()))
        return False

    def on_finish(self, final: Any) -> None:
        self._events.put(final.error)


@contextmanager
def handrail(model: Any, compile: bool, adapters: Sequence[Adapter] = ()) -> Iterator[tuple[Handrail, Handrail]]:
    """Yield a system without speculation and one with it.

    They share one runner and its KV cache, to save a load. So only one of them may run at a time.
    """
    settings = Settings(
        prefix_cache=False,
        compile=compile,
        max_batch_size=DECODE_128.sequences,
        cache_tokens=DECODE_128.cache_tokens,
        max_adapter_bytes=sum(adapter.weights.nbytes for adapter in adapters) or None,
        threads=torch.get_num_threads(),
    )
    vocab_size = model.config.vocab_size
    runner = build_packed_runner(model, settings, CONTEXT, Reference.of(model, settings, vocab_size, CONTEXT))
    named = [LoadedAdapter(Identity(str(n), "", str(n)), runner.load_adapter(it)) for n, it in enumerate(adapters)]
    unaided = settings.model_copy(update={"speculation": False})
    with closing(Engine(runner, unaided)) as plain, closing(Engine(runner, settings)) as drafting:
        yield Handrail(plain, vocab_size, named), Handrail(drafting, vocab_size, named)


class ContinuousBatching:
    """transformers' continuous batching. It notes each token's time itself, so it pays nothing for streaming."""

    def __init__(self, manager: Any, vocab_size: int) -> None:
        self._manager, self.vocab_size = manager, vocab_size

    def fits(self, workload: Workload) -> bool:
        return workload.reply == "greedy"

    def time(self, prompts: Prompts, new_tokens: int, params: SamplingParams) -> Speed:
        began, moments = time.perf_counter(), []
        for ids in prompts:
            self._manager.add_request(ids, max_new_tokens=new_tokens + _LATE_STEPS, record_timestamps=True)
        for _ in prompts:
            if (reply := self._manager.get_result(timeout=_PATIENCE)) is None or reply.error:
                raise RuntimeError(reply.error if reply else "transformers gave no reply")
            moments.append(reply.timestamps)
        first_end = min(each[-1] for each in moments)
        tokens = sorted(((index, at) for index, each in enumerate(moments) for at in each), key=lambda token: token[1])
        return speed_of(began, takewhile(lambda token: token[1] <= first_end, tokens), len(prompts), new_tokens)


@contextmanager
def continuous_batching(model: Any) -> Iterator[ContinuousBatching]:
    """Yield one manager for every workload, so that its warm-up is not timed.

    Its steps are as large as Handrail's. Its default of 8,192 tokens would take memory from the cache of 128 sequences.
    """
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=CONTEXT)
    # On a CPU it would otherwise take most of the machine's memory.
    limits = {"num_blocks": 256, "max_batch_tokens": 256} if model.device.type == "cpu" else {"max_batch_tokens": 2048}
    config = transformers.ContinuousBatchingConfig(**limits)
    with model.continuous_batching_context_manager(greedy, continuous_batching_config=config) as manager:
        yield ContinuousBatching(manager, model.config.vocab_size)
