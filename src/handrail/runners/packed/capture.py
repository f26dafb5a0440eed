"""The capture of a step as a CUDA graph."""

import threading
import warnings

import torch

from handrail.runners import UnsupportedError
from handrail.runners.packed.graphs import Forward


class GraphCapture:
    """Turns a step into the replay of a CUDA graph. The graphs share their memory, as they never run together.

    It keeps every graph that it has begun, used or not. When torch frees a graph, it frees the cuBLAS workspace of that
    graph's stream, which the other graphs still write to (pytorch#193402). So keep this until all of them may go.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, step: Forward) -> Forward:
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                step()  # compiles kernels and makes cuBLAS's workspace for this stream, which a capture cannot do
                _require_no_waiting(step)
                self._graphs.append(graph := torch.cuda.CUDAGraph())
                # The outer stream context matters: when a capture fails, torch's own does not restore the stream.
                # Thread-local mode lets the rest of the process go on using CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = step()
            torch.cuda.synchronize()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay


def _require_no_waiting(step: Forward) -> None:
    """Run the step, and raise UnsupportedError if it waits for the GPU.

    Waiting is the usual reason that a capture breaks off, which can leave torch's allocator unusable.
    """
    mode, caught = torch.cuda.get_sync_debug_mode(), list[tuple[int, str]]()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        # Another thread may be copying a vision tower or an adapter to the GPU.
        warnings.showwarning = lambda message, *_, **__: caught.append((threading.get_ident(), str(message)))
        torch.cuda.set_sync_debug_mode("warn")  # not "error": the mode is the whole process's
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any(thread == threading.get_ident() and "called a synchronizing CUDA" in text for thread, text in caught):
        raise UnsupportedError("the model reads values back from the GPU within a step")
