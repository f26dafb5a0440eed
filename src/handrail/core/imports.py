"""Quicker imports, which are most of a start from the disk cache."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
