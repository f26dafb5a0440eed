"""All that `packed` asks of CUDA itself: graphs, and how much memory a step takes."""

import warnings
from collections.abc import Callable, Sequence

import torch

from handrail.runners.packed.steps import Step
from handrail.runners.probe import UnsupportedError


class GraphCapture:
    """Turns a step into the replay of a CUDA graph. The graphs share their memory, as they never run together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, step: Step) -> Step:
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                step()  # compiles kernels and makes cuBLAS's workspace for this stream, which a capture cannot do
                _require_no_waiting(step)
                graph = torch.cuda.CUDAGraph()
                # The outer stream context matters: when a capture fails, torch's own does not restore the stream.
                # Thread-local mode lets the rest of the process go on using CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = step()
            torch.cuda.synchronize()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay


def peak_memory(devices: Sequence[torch.device], action: Callable[[], object]) -> dict[torch.device, int]:
    """The most that the action holds at once on each CUDA device."""
    before = {device: torch.cuda.memory_allocated(device) for device in devices if device.type == "cuda"}
    for device in before:
        torch.cuda.reset_peak_memory_stats(device)
    action()
    return {device: torch.cuda.max_memory_allocated(device) - held for device, held in before.items()}


def _require_no_waiting(step: Step) -> None:
    """A capture that breaks off can leave torch's allocator unusable, so the usual cause is looked for first."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # not "error": the mode is the whole process's
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing CUDA operation" in str(warning.message) for warning in caught):
        raise UnsupportedError("the model reads values back from the GPU within a step")
