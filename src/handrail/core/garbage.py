"""Less time in the garbage collector, which searches the many lasting objects of torch and transformers in vain."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_THRESHOLD = 20_000  # new objects, which is far more than one step of the engine holds


def collect_less_often() -> None:
    """Raise the collector's first threshold, for the whole process. It stays as it is if it is higher, or 0."""
    if 0 < gc.get_threshold()[0] < _THRESHOLD:
        gc.set_threshold(_THRESHOLD)


@contextmanager
def without_collections() -> Iterator[None]:
    """Pause the garbage collector during a block of imports, which make many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this moves the new objects to the oldest generation, unexamined
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
