"""A job from start to end, whether its rows are answered here or on a cluster."""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.batch.answers import Answered, answer
from handrail.batch.formats import format_for
from handrail.batch.identity import model_digest, model_stamps, settings_of
from handrail.batch.output import Tally, open_output
from handrail.batch.rows import BatchError, Json, Row
from handrail.batch.source import Source

# Runs of answered rows in order, each with the model and settings that made it. At least one, even for no rows.
Runs = Generator[tuple[Json, Iterable[Answered]], None, None]
Progress = Callable[[Tally], None]

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Order:
    model: str
    settings: Mapping[str, Any]
    source: Source
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Summary:
    tally: Tally
    resumed_after: int
    generated_tokens: int  # in this run


class Worker:
    """The loaded model, and in `maker` what the output records of it. A trainer may be saving beside it."""

    def __init__(self, order: Order) -> None:
        from handrail.assembly import plan_for, start  # imports torch, so the files are checked first
        from handrail.loading.checkpoint import open_checkpoint

        self._seed = order.seed
        found = open_checkpoint(order.model, order.settings, download=False)
        if not found.weights.downloaded:
            plan_for(found)  # a model that cannot fit is refused before its gigabytes are fetched
            found = open_checkpoint(order.model, order.settings)
        # Opening finds the files, but reads some too. So it is done again once they are stamped.
        stamps = model_stamps(found)
        checkpoint = open_checkpoint(order.model, order.settings)
        for note in checkpoint.notes:
            logger.info("%s", note)

        def check_unchanged() -> None:
            if model_stamps(checkpoint) != stamps:
                raise BatchError(
                    f"The files of {order.model} changed while it was loading. Wait until they are saved and run the "
                    "same command, or give a copy of the checkpoint."
                )

        plan = plan_for(checkpoint)
        try:
            digest = model_digest(checkpoint)
            self._service = start(checkpoint, plan)
        except Exception:
            check_unchanged()  # the true cause, if so
            raise
        try:
            check_unchanged()
            self.maker = {"model": digest, "settings": settings_of(checkpoint, self._service.plan)}
        except BaseException:
            self.close()
            raise

    def answer(self, rows: Iterable[Row]) -> Generator[Answered, None, None]:
        return answer(self._service, rows, self._seed)

    def close(self) -> None:
        self._service.close()


def here(order: Order, skip: int) -> Runs:
    with closing(Worker(order)) as worker, closing(worker.answer(order.source.rows(skip))) as answered:
        yield worker.maker, answered


def run_job(
    order: Order, path: Path, where: Callable[[Order, int], Runs] = here, progress: Progress = lambda _: None
) -> Summary:
    source = order.source
    if path.exists() and path.samefile(source.path):
        raise BatchError(f"{path} is both the input and the output. Name another output.")
    job = {
        "input": source.digest,
        "column": source.recipe.column,
        "template": source.recipe.template,
        "seed": order.seed,
    }
    with open_output(path, format_for(path, source), job) as output:
        done, tokens = output.tally.rows, 0
        with closing(where(order, done)) as runs:
            for maker, answered in runs:
                output.begin(maker)
                progress(output.tally)
                for row, reply in answered:
                    output.write(row, reply)
                    tokens += sum(one.get("generated_tokens", 0) for one in reply.get("replies", [reply]))
                    progress(output.tally)
        if output.tally.rows != source.count:
            raise BatchError(f"{path} has {output.tally.rows:,} rows, and the input has {source.count:,}.")
    return Summary(output.tally, done, tokens)
