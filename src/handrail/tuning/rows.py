"""Draws from a data set the rows that `tune` learns from, and those that it holds out to measure on."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean

from handrail.core.errors import TuneError
from handrail.data.rows import Row
from handrail.evaluation.candidates import Candidate
from handrail.evaluation.examples import Example, example_reader
from handrail.evaluation.own_prompts import find_own_prompts

LEAST_ROWS = 10
MOST_ROWS = 5000
_MOST_ROWS_WITH_IMAGES = 500
_MOST_CHARACTERS = 8_000_000  # in the rows that are learnt from
_HELD_OUT_CHARACTERS = 200  # a held-out reply that is longer counts as several rows, as it takes that much longer
_FIRST_ROWS = 500

Labelled = tuple[Row, Example]


class TuningRows:
    """A random sample of a data set, the same each time. Its size is bounded, and only the held-out rows are kept."""

    def __init__(self, candidate: Candidate, columns: Sequence[str], most_held_out: int) -> None:
        self._candidate, self._source = candidate, (source := candidate.job_spec.source)
        self._example_of = example_reader(source, columns)
        if source.count < LEAST_ROWS:
            raise TuneError(f"{source.data} has {source.count} rows, and tune needs {LEAST_ROWS}. Give all of them.")
        self._own = find_own_prompts(source, candidate.callers_format, _FIRST_ROWS)
        first = list(islice(source.rows_as_written(), _FIRST_ROWS))
        reply_length = fmean(len(self._example_of(row).expected or "") for row in first)
        row_length = reply_length + fmean(len(str(row.payload)) for row in first)
        affordable = int(most_held_out * _HELD_OUT_CHARACTERS / max(reply_length, _HELD_OUT_CHARACTERS))
        num_held_out = min(source.count // 5, max(LEAST_ROWS, affordable))
        most = _MOST_ROWS_WITH_IMAGES if source.image_column else MOST_ROWS
        size = min(source.count, num_held_out + max(LEAST_ROWS, min(most, int(_MOST_CHARACTERS / row_length))))
        numbers = random.Random(0).sample(range(1, source.count + 1), size)
        held_out = {row.number: (row, example) for row, example in self._read(set(numbers[:num_held_out]))}
        self.held_out: list[Labelled] = [held_out[number] for number in numbers[:num_held_out]]
        # Each row's place in the random order, by which any smaller sample is drawn from all over the file.
        self.ranks = {number: rank for rank, number in enumerate(numbers[num_held_out:])}

    def to_learn_from(self) -> Iterator[Labelled]:
        return self._read(set(self.ranks))

    def _read(self, numbers: set[int]) -> Iterator[Labelled]:
        """Yield those rows with the prompt that they were trained with, and each with its expected reply."""
        source = self._source
        for row in (row for row in source.rows_as_written() if row.number in numbers):
            example, row = self._example_of(row), source.images.attach(row) if source.images else row
            row = self._own.as_trained(self._candidate.ask(row), source)
            yield replace(row, withheld=example.answer_columns), example
