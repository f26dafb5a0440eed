"""How fast memory can be read: the limit on decoding, which reads every weight for each token."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from handrail.core.resources import available_memory
from handrail.runners.fused.jit import Code, Module, Target, Value, Variable
from handrail.runners.fused.memory import address, reserve

_SIZE = 1 << 30  # several times any processor's caches
_STREAMS = 4
_TRIES = 5


def host_bandwidth(threads: int) -> float:
    """Bytes a second, at best. Read in several prefetched streams, which a plain sum falls well short of."""
    share = min(_SIZE, available_memory() // 2) // threads // (_STREAMS * 4096) * _STREAMS * 4096
    memory, sums = reserve(share * threads), np.zeros((threads, 16), np.float32)
    memory.view(np.float32)[:] = 1
    module = Module(Target.host())
    function = module.define(_read)
    read = module.compile().function(function)

    def read_share(thread: int) -> None:
        read(address(memory) + thread * share, share // _STREAMS // 4, address(sums[thread]))

    with ThreadPoolExecutor(threads) as pool:
        return share * threads / _quickest(lambda: list(pool.map(read_share, range(threads))))


def device_bandwidth(device: str) -> float:
    """The same for a GPU, by torch's sum. The block is small, as the model and its cache have taken the memory."""
    block = torch.ones(_SIZE // 16, device=device)
    return 20 * block.nbytes / _quickest(lambda: torch.stack([block.sum() for _ in range(20)]).cpu())


def _quickest(action: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_TRIES):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def _read(code: Code, start: Value, length: Value, result: Value) -> None:
    totals = [Variable(code.floats(0, 16)) for _ in range(_STREAMS)]
    for offset in code.range(0, length, 16):
        for stream, total in enumerate(totals):
            line = start.pointer() + (length * stream + offset)
            code.prefetch(line.address + 1024, level=1)
            total.set(total.get() + line.load(16))
    result.pointer()[0] = sum((total.get() for total in totals[1:]), totals[0].get())
