"""The part of the Arm tests that runs under the emulator, which has no torch.

    python -m tests.support.arm_guest FOLDER QUANTIZE

It saves the logits of the ids in FOLDER/ids.npy, whole and in chunks, and prints the processor and a greedy reply.
"""

import json
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np

from handrail import EndpointHandler
from handrail.core.engine_request import EngineRequest
from handrail.core.runner import Work
from handrail.runners.fused.machine import Target

folder, quantize = Path(sys.argv[1]), sys.argv[2]
ids = np.load(folder / "ids.npy").tolist()
request, blocks = EngineRequest.from_token_ids(ids), range(len(ids) // 16 + 1)

with EndpointHandler(str(folder), quantize=quantize, threads=2, device="cpu", disk_cache_bytes=10**9) as handler:
    [reply] = handler({"inputs": "Hello", "parameters": {"max_new_tokens": 12, "details": True, "ignore_eos": True}})
    model = handler._service.engine._runner.model

    def logits(start, stop):
        states = {"state_source": 0 if start else None, "state_targets": ((stop, 0),)}
        return model.forward([Work(0, request, ids, start, stop, blocks, (), None, True, blocks, **states)])[0].copy()

    parts = [logits(start, stop) for start, stop in pairwise([0, 1, 3, 6, 13, 30, 31, len(ids)])]
    np.save(folder / "logits.npy", [logits(0, len(ids)), np.concatenate(parts)])
print(json.dumps({"target": Target.host().key, "tokens": [token["id"] for token in reply["details"]["tokens"]]}))
