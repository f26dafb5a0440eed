"""Lets a command clean up after itself when it is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """Inside the block, make each signal that asks the process to stop raise KeyboardInterrupt, as Ctrl-C does.

    Python drops an exception that is raised inside a finaliser. So this yields a function that raises it again.
    """
    received: list[int] = []

    def check() -> None:
        if received:
            raise KeyboardInterrupt

    def handle(number: int, _: object) -> None:
        received.append(number)
        check()

    is_main = threading.current_thread() is threading.main_thread()
    wanted = (each for each in _SIGNALS if is_main and signal.getsignal(each) != signal.SIG_IGN)  # as under nohup
    before = {each: signal.signal(each, handle) for each in wanted}
    try:
        yield check
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
