"""Finds races between the programs of one launch in Triton's interpreter.

The interpreter runs programs one after another, and a card runs them in any order. So a right result proves nothing if
one program writes where another reads, or if two write different values to one place.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np

_NO_READS = np.empty((0, 2), np.int64)


@contextmanager
def watched_for_races():
    """Use it within `interpreted`. Yields a set that gains each kernel's name with each kind of race that it has."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.interpreter import interpreter_builder as builder

    races, reads, writes = set(), [], []
    run, load, store = InterpretedFunction.run, builder.create_masked_load, builder.create_masked_store

    def accesses(pointers, mask, *values):
        """A row for each element: its address, the program's number, and the bits of any value."""
        program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
        bits = (value.data.view(f"i{value.data.itemsize}") for value in values)
        *columns, inside = np.broadcast_arrays(pointers.data, program, *bits, mask.data)
        return np.stack([column[inside.astype(bool)].astype(np.int64) for column in columns], axis=1)

    def watched_load(pointers, mask, *rest):
        reads.append(accesses(pointers, mask))
        return load(pointers, mask, *rest)

    def watched_store(pointers, value, mask, *rest):
        writes.append(accesses(pointers, mask, value))
        return store(pointers, value, mask, *rest)

    def watched_run(kernel, *args, **options):
        run(kernel, *args, **options)
        if writes:
            races.update(
                (kernel.fn.__name__, kind)
                for kind in _races(np.concatenate([_NO_READS, *reads]), np.concatenate(writes))
            )
        reads.clear()
        writes.clear()

    with (
        mock.patch.multiple(builder, create_masked_load=watched_load, create_masked_store=watched_store),
        mock.patch.object(InterpretedFunction, "run", watched_run),
    ):
        yield races


def _races(reads, writes):
    if not len(writes):
        return
    addresses, programs, values = writes[np.argsort(writes[:, 0])].T
    written, firsts = np.unique(addresses, return_index=True)
    lowest, highest = np.minimum.reduceat(programs, firsts), np.maximum.reduceat(programs, firsts)
    # Padding tokens all write the same key to the spare block, which is harmless.
    if ((lowest != highest) & (np.minimum.reduceat(values, firsts) != np.maximum.reduceat(values, firsts))).any():
        yield "two writes"
    at = np.searchsorted(written, reads[:, 0]).clip(max=len(written) - 1)
    if ((written[at] == reads[:, 0]) & ((lowest[at] != reads[:, 1]) | (highest[at] != reads[:, 1]))).any():
        yield "a read and a write"
