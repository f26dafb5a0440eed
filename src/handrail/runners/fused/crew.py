"""The threads that join the engine's thread in each forward pass."""

import ctypes
import queue
import sys
import threading
from collections.abc import Callable


def give_way_address() -> int:
    """The system's function that offers this thread's core to another."""
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Crew:
    """Between steps the threads sleep, so an idle model costs nothing and shares no pool with torch."""

    def __init__(self, forward: Callable[[int, int], None], size: int) -> None:
        self.size = size
        self._forward = forward
        self._inboxes: list[queue.SimpleQueue[tuple[int, object] | None]] = [
            queue.SimpleQueue() for _ in range(1, size)
        ]
        self._threads = [
            threading.Thread(target=self._help, args=(number, inbox), name=f"handrail-kernels-{number}", daemon=True)
            for number, inbox in enumerate(self._inboxes, 1)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, step: int, memory: object) -> None:
        """Returns when the step is done. A thread may still look into it later, so it is handed the step's `memory`."""
        for inbox in self._inboxes:
            inbox.put((step, memory))
        self._forward(step, 0)

    def close(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)
        for thread in self._threads:
            thread.join(timeout=1)  # it may be the very thread that collected the handler, and so waits for us

    def _help(self, number: int, inbox: "queue.SimpleQueue[tuple[int, object] | None]") -> None:
        while job := inbox.get():
            self._forward(job[0], number)
