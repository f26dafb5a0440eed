"""A fast comparison of long sequences of token ids."""

from collections.abc import Sequence


def common_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """Return the length of the common prefix of two lists, or of two tuples.

    It bisects, because comparing slices is much faster than a loop over their items.
    """
    same, most = 0, min(len(ours), len(theirs))
    while same < most:
        middle = (same + most + 1) // 2
        if ours[same:middle] == theirs[same:middle]:
            same = middle
        else:
            most = middle - 1
    return same
