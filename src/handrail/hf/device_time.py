"""Times work on a GPU as a CUDA graph would run it, with no pause for Python between its launches."""

from collections.abc import Callable

import torch

# It returns the seconds that the action's launches take on the device.
Timer = Callable[[Callable[[], object], torch.device], float]

_REPEATS = 3
_FIRST_HOLD, _LONGEST_HOLD = 1 << 22, 1 << 28  # in the GPU's cycles: about 3 ms and 0.2 s


def device_seconds(action: Callable[[], object], device: torch.device) -> float:
    """Return the shortest of a few times that the action takes on a CUDA device. It must not wait for the device.

    The device is kept busy until the host has queued all of the action's launches. Capturing a graph would do as well,
    but dropping it can free the cuBLAS workspace of another model's graphs.
    """
    if device.type != "cuda":
        raise ValueError(f"{device} is no CUDA device")
    times, hold = list[float](), _FIRST_HOLD
    with torch.cuda.device(device):
        action()  # compiles its kernels and allocates its memory
        while len(times) < _REPEATS:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            torch.cuda._sleep(hold)  # type: ignore[no-untyped-call]
            start.record()
            action()
            end.record()
            began_early = start.query()  # type: ignore[no-untyped-call]
            end.synchronize()
            if not began_early:
                times.append(start.elapsed_time(end) / 1000)
            elif (hold := 4 * hold) > _LONGEST_HOLD:
                raise TimeoutError("the host cannot queue its launches ahead of the GPU")
    return min(times)
