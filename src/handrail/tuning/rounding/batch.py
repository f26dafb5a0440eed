"""Lays calibration rows out as one batch, in which rows that begin alike share the tokens of that beginning."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handrail.models import ModelConfig

TOKENS = 16_384  # the most in a batch, including padding and the general text
_ACTIVATION_VALUES = 14_336 * 12_288  # the most in one layer's outputs for a batch, which bounds a wide model's memory
_GENERAL_SHARE = 0.25  # the most of a batch that is general text
_SHORTEST_SEQUENCE, _LONGEST_ROW = 512, 1024


@dataclass(frozen=True)
class CalibrationBatch:
    """Sequences of one length. Each array is [sequence, slot]."""

    ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    importance: NDArray[np.float32]  # how much each token's error counts, which is 0 for padding
    # [sequence, slot, slot]: which slots each slot attends to. It is None if each sequence is a single row.
    visible: NDArray[np.bool_] | None
    task_rows: int


class _PrefixTree:
    """Rows of tokens, with one slot for each distinct prefix."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, int], int] = {}  # by the slot before it, or -1, and the token

    def cost(self, row: Sequence[int]) -> int:
        """Return how many slots adding a row would take."""
        slot = -1
        for shared, token in enumerate(row):
            if (slot := self.slots.get((slot, token), -1)) < 0:
                return len(row) - shared
        return 0

    def add(self, row: Sequence[int]) -> list[int]:
        """Add a row, and return the slots of its tokens."""
        path = [-1]
        for token in row:
            path.append(self.slots.setdefault((path[-1], token), len(self.slots)))
        return path[1:]


def general_rows(tokenizer: Any, vocab_size: int) -> list[list[int]]:
    """Return passages on many subjects, which keep the rounding from neglecting what the task's rows never use."""
    text = resources.files(__package__).joinpath("general_text.txt").read_text(encoding="utf-8")
    return [[token for token in tokenizer.encode(passage) if token < vocab_size] for passage in text.split("\n\n\n")]


def calibration_batch(
    config: ModelConfig, task: Sequence[Sequence[int]], general: Sequence[Sequence[int]], eager: bool
) -> CalibrationBatch:
    """Fill a batch with the `general` rows and as many of the `task` rows as fit, taking the earlier ones first.

    With `eager` attention, which holds every score at once, sequences are kept short.
    """
    widest = max(linear.out_features for linear in config.projections if linear != config.lm_head)
    budget = min(TOKENS, _ACTIVATION_VALUES // widest)
    longest = min(_SHORTEST_SEQUENCE if eager else _LONGEST_ROW, max(map(len, task)))
    length = _SHORTEST_SEQUENCE if eager else max(_SHORTEST_SEQUENCE, 2 * longest)
    # A mask cannot keep rows apart in a recurrent layer, and it would replace a sliding layer's own.
    length = min([length, *(each.sliding_window or length for each in config.attentions)])
    packs = not config.state_values and length >= longest
    if not packs:
        length = longest = min(longest, int(np.quantile([len(row) for row in task], 0.9, method="higher")))
    trees = [_PrefixTree() for _ in range(max(2, budget // length))]
    placed: list[tuple[int, list[int]]] = []

    def place(row: list[int], sequences: int) -> bool:
        for index, tree in enumerate(trees[:sequences]):
            if len(tree.slots) + tree.cost(row) <= length and (packs or not tree.slots):
                placed.append((index, row))
                tree.add(row)
                return True
        return False

    for row in general:
        step = max(1, length - 1)
        for start in range(1, len(row), step):  # each piece keeps the first token, which may be a BOS
            place([row[0], *row[start : start + step]], max(1, int(len(trees) * _GENERAL_SHARE)))
    task_rows = sum(place(_shortened(row, longest), len(trees)) for row in task)
    ids, positions, importance, visible = _arrays([tree for tree in trees if tree.slots], placed, length)
    return CalibrationBatch(ids, positions, importance, visible if packs else None, task_rows)


def _shortened(row: Sequence[int], length: int) -> list[int]:
    """Cut the middle out of a row that is too long, as its start has the instructions and its end has the reply."""
    return list(row) if len(row) <= length else [*row[: length // 4], *row[length // 4 - length :]]


def _arrays(
    trees: list[_PrefixTree], placed: list[tuple[int, list[int]]], length: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float32], NDArray[np.bool_]]:
    """Return the arrays of a `CalibrationBatch`. `placed` has each row, after the index of its sequence.

    A prefix that many rows share, such as a system prompt, counts as the square root of their number.
    """
    ids, positions = np.zeros((2, len(trees), length), np.int64)
    visible = np.tile(np.eye(length, dtype=np.bool_), (len(trees), 1, 1))
    for sequence, tree in enumerate(trees):
        for (before, token), slot in tree.slots.items():
            ids[sequence, slot] = token
            if before >= 0:
                positions[sequence, slot] = positions[sequence, before] + 1
                visible[sequence, slot] |= visible[sequence, before]
    whole, uses, prefixes = _PrefixTree(), Counter[int](), {}
    for sequence, row in placed:
        uses.update(path := whole.add(row))
        prefixes.update({(sequence, slot): prefix for slot, prefix in zip(trees[sequence].add(row), path, strict=True)})
    importance, copies = np.zeros(ids.shape, np.float32), Counter(prefixes.values())
    for place, prefix in prefixes.items():
        importance[place] = uses[prefix] ** 0.5 / copies[prefix]
    return ids, positions, importance, visible
