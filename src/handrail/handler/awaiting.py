"""Runs blocking work on a thread of its own for a coroutine, and cancels that work when the coroutine is cancelled.

The event loop's default pool is left alone, because a few long replies would fill it.
"""

import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any, TypeVar

from handrail.core.cancellation import run_cancellable

T = TypeVar("T")

# Jupyter's stop button queues the cancellation without waking the event loop, so a wait wakes the loop this often.
_WAKE_SECONDS = 0.25


async def run_on_thread(work: Callable[[], T]) -> T:
    """Return the result of `work` without blocking the event loop."""
    with _thread() as run:
        result: T = await run(work)
        return result


async def iterate_on_thread(make: Callable[[], Iterable[T]]) -> AsyncGenerator[T, None]:
    """Yield the items of `make()` without blocking the event loop. Each is made only when it is asked for."""

    def boxed() -> Generator[list[T], None, None]:
        items = iter(make())
        try:
            for item in items:
                yield [item]
        finally:
            if isinstance(items, Generator):
                items.close()

    boxes = boxed()
    with _thread(last=boxes.close) as run:
        while box := await run(lambda: next(boxes, None)):
            yield box[0]


@contextmanager
def _thread(last: Callable[[], None] = lambda: None) -> Iterator[Callable[[Callable[[], Any]], Awaitable[Any]]]:
    """Yield a function that awaits work on one thread, in a copy of the caller's context.

    Leaving the block cancels that work without waiting for it. The thread then runs `last` and ends.
    """
    import asyncio  # imported here to keep `import handrail` fast

    thread, context, cancelled = ThreadPoolExecutor(1, "handrail-async"), copy_context(), threading.Event()

    async def run(work: Callable[[], Any]) -> Any:
        future = asyncio.wrap_future(thread.submit(context.run, run_cancellable, work, cancelled))
        try:
            while not future.done():
                await asyncio.wait([future], timeout=_WAKE_SECONDS)
            return future.result()
        finally:
            future.cancel()

    try:
        yield run
    finally:
        cancelled.set()
        with suppress(RuntimeError):  # the interpreter is exiting
            thread.submit(context.run, last)
        thread.shutdown(wait=False)
