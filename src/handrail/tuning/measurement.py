"""Measures a model's speed, memory and answers on the rows that `tune` held out."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from handrail.bulk.answers import answer
from handrail.core.errors import TuneError
from handrail.data.rows import Row
from handrail.evaluation.candidates import Candidate
from handrail.evaluation.matching import Rule
from handrail.evaluation.trial import Answer, Scoring
from handrail.service.interface import Service
from handrail.service.prepared import PreparedRequest
from handrail.tuning.progress import Progress
from handrail.tuning.rows import Labelled

_TIMED_ROWS, _TIMED_SECONDS = 20, 20.0  # the timing of the original ends at either limit


@dataclass(frozen=True, slots=True)
class Measurement:
    plan: str
    weight_bytes: int
    timed_rows: int
    tokens_per_second: float  # for one caller, with the time that the prompts take
    answers: list[Answer]
    right: list[bool]  # for a row without an expected reply, whether the answer is the original's


class _OneCaller(Scoring):
    def requests(self, service: Service, row: Row, prepared: list[PreparedRequest]) -> list[PreparedRequest]:
        """Return the row's request as a caller of a server makes it, which learns nothing from earlier rows."""
        [each] = super().requests(service, row, prepared)
        return [replace(each, engine_request=replace(each.engine_request, learns_drafts=False))]


def measure(
    service: Service,
    candidate: Candidate,
    rows: Sequence[Labelled],
    rule: Rule,
    original: Measurement | None,
    progress: Progress,
) -> Measurement:
    """Answer the first rows one at a time and time them, and then the rest together."""
    examples, answers, seconds = {example.number: example for _, example in rows}, list[Answer](), 0.0
    stage = "Measuring the tuned model" if original else "Measuring the original"

    def ask(scoring: Scoring, some: Sequence[Labelled]) -> None:
        with closing(answer(service, (row for row, _ in some), 0, scoring)) as answered:
            for _, reply in answered:
                answers.append(scoring.answer(reply))
                progress(stage, len(answers), len(rows))

    for labelled in rows[: original.timed_rows if original else _TIMED_ROWS]:
        began = time.perf_counter()
        ask(_OneCaller(examples, candidate, with_loss=False), [labelled])
        if (seconds := seconds + time.perf_counter() - began) > _TIMED_SECONDS and not original:
            break
    timed_rows, speed = len(answers), sum(each.tokens for each in answers) / seconds
    ask(Scoring(examples, candidate, with_loss=False), rows[timed_rows:])
    if all(each.error for each in answers):
        raise TuneError(f"Every held-out row failed. The first is row {rows[0][0].number:,}: {answers[0].error}")
    right = [
        got.is_right(first.text, first.is_call, rule)
        if example.expected is None
        else got.is_right(example.expected, example.is_call, rule)
        for (_, example), got, first in zip(rows, answers, original.answers if original else answers, strict=True)
    ]
    plan = service.info.plan
    return Measurement(plan["summary"], plan["weight_bytes"], timed_rows, speed, answers, right)
