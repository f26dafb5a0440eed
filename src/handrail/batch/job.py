"""Runs a job from start to end, whether its rows are answered here or on a cluster."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handrail.batch.formats import format_for
from handrail.batch.model import JobModel
from handrail.batch.output import RowCounts, open_output
from handrail.batch.reading import Reading
from handrail.batch.spec import JobSpec
from handrail.bulk.answers import Answered
from handrail.core.errors import BatchError
from handrail.core.json_values import Json

# Yields consecutive runs of answered rows, each with the provenance (model and settings) that answered it. There is at
# least one run, even if there are no rows.
Runs = Generator[tuple[Json, Iterable[Answered]], None, None]
Progress = Callable[[RowCounts], None]


@dataclass(frozen=True, slots=True)
class Summary:
    counts: RowCounts
    resumed_after: int
    generated_tokens: int  # in this run


def here(job_spec: JobSpec, skip: int) -> Runs:
    """Answer the rows after the first `skip` in this process, as a single run."""
    with closing(JobModel(job_spec)) as model, closing(model.answer(job_spec.source.rows(skip))) as answered:
        yield model.provenance, answered


def run_job(
    job_spec: JobSpec, path: Path, where: Callable[[JobSpec, int], Runs] = here, progress: Progress = lambda _: None
) -> Summary:
    """Answer the job's rows into the file `path`, after any rows that it already has.

    `where` answers the rows, in this process or on a cluster.
    """
    source = job_spec.source
    if path.exists() and any(path.samefile(file.path) for file in source.data.files):
        raise BatchError(f"{path} is both the input and the output. Name another output.")
    job = {
        "input": source.digest,
        "column": source.mapping.column,
        "template": source.mapping.template,
        "seed": job_spec.seed,
        "prompt": source.mapping.prompt,
        "image_column": source.image_column,
        "continue_final_message": (source.mapping.continue_final_message and source.mapping.uses_layouts) or None,
        "reading": Reading.of(source).to_json(),
    }
    with open_output(path, format_for(path, source, job_spec.reply_keys), job) as output:
        done, tokens = output.counts.rows, 0
        with closing(where(job_spec, done)) as runs:
            for provenance, answered in runs:
                output.begin(provenance)
                progress(output.counts)
                for row, reply in answered:
                    output.write(row, reply)
                    tokens += _generated_tokens(reply)
                    progress(output.counts)
        if output.counts.rows != source.count:
            raise BatchError(f"{path} has {output.counts.rows:,} rows, and the input has {source.count:,}.")
    return Summary(output.counts, done, tokens)


def _generated_tokens(reply: Any) -> int:
    """Return the number of tokens that a reply says were generated, or 0 for a custom reply that does not say."""
    match reply:
        case {"generated_tokens": int(count)}:
            return count
        case {"body": {"usage": {"completion_tokens": int(count)} | {"output_tokens": int(count)}}}:
            return count
        case {"replies": list(replies)}:
            return sum(map(_generated_tokens, replies))
    return 0
