"""Handrail, timed through its service."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from handrail.bench.local import UNAIDED, time_service
from handrail.core.engine_request import EngineRequest
from handrail.core.runner import BLOCK_SIZE, Work
from handrail.opening.checkpoint import open_checkpoint
from handrail.planning.cache_layout import CacheSize
from handrail.runners.fused.machine import Target
from handrail.runners.fused.runner import FusedModel
from handrail.service.assembly import load_service

_MOST_SCORED = 4096


class Handrail:
    def __init__(self, folder, threads, quantize):
        self._folder, self._threads, self._quantize = str(folder), threads, quantize
        self.service = load_service(self._folder, UNAIDED | {"threads": threads, "quantize": quantize})

    def time(self, prompts, new_tokens):
        return time_service(self.service, prompts, new_tokens)

    def logits(self, ids):
        """Return the logits at every position, from a separate `FusedModel`: the service gives only the top tokens."""
        blocks = range(len(ids) // BLOCK_SIZE + 1)
        model = self._model
        whole = Work(0, EngineRequest.from_token_ids(ids), ids, 0, len(ids), blocks, score=True)
        chunks = [replace(whole, start=start, stop=min(start + 128, len(ids))) for start in range(0, len(ids), 128)]
        return np.concatenate([model.forward([chunk])[0].copy() for chunk in chunks])

    @cached_property
    def _model(self):
        size = CacheSize(_MOST_SCORED // BLOCK_SIZE + 1)
        return FusedModel(open_checkpoint(self._folder, {}), self._quantize, size, self._threads, Target.host())

    def close(self):
        if "_model" in vars(self):
            self._model.close()
        self.service.close()
