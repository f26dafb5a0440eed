"""The `.resume` file beside an output, which says what job wrote it.

It is written before the first row and says nothing of progress, so the two files can never disagree.
"""

import json
import os
from pathlib import Path
from typing import Any

from handrail.batch import resume_migration
from handrail.batch.reading import Reading
from handrail.core.errors import BatchError
from handrail.core.files import write_atomically
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.repo.folder import some

FORMAT_VERSION = 1
START_OVER = "To start over, delete it or name another output."
_TABLES = ("settings", "adapters", "files", "data")


def read_job(output: Path) -> Json | None:
    """Return the job in the output's `.resume` file, migrated to the current form, or None if no output exists yet.

    Its key `reading` holds a `Reading`.
    """
    if not (os.path.isfile(output) and output.stat().st_size):  # noqa: PTH113
        return None
    file = _resume_path(output)
    try:
        stored = json.loads(file.read_bytes())
        version = stored["format_version"]
        if version == FORMAT_VERSION:
            stored = resume_migration.migrated(stored)
            tables = {name: dict(stored[name]) for name in _TABLES}
            return stored | tables | {"reading": Reading.from_json(stored["reading"])}
    except FileNotFoundError:
        raise BatchError(f"{output} exists, with no {file.name} beside it. {START_OVER}") from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BatchError(f"{file} cannot be read, so {output} cannot resume. {START_OVER}") from None
    raise BatchError(f"{file} has format_version {brief(version)}, from a later release. Upgrade Handrail.")


class ResumeFile:
    """Records a new job, and refuses to go on with an output that another job began.

    A job has two parts. `job` is the input and the options, which are compared at once. The provenance is the model
    and its settings, which are known only once the model has loaded.
    """

    def __init__(self, output: Path, job: Json) -> None:
        self._output, self._path, self._job = output, _resume_path(output), job
        self._stored = read_job(output)
        if self._stored:
            self._compare(self._stored, job)

    def begin(self, provenance: Json) -> None:
        """Store the provenance of a new job, or raise if it differs from the stored one."""
        own = (self._output.name, self._path.name)  # a handler may name these, and they change as the job runs
        data = {name: digest for name, digest in provenance.get("data", {}).items() if name not in own}
        now = {name: value for name, value in provenance.items() if name != resume_migration.KEY} | {"data": data}
        if self._stored and (old_form := resume_migration.in_stored_form(self._stored, provenance)):
            self._compare(self._stored, old_form)
            self._stored = None
        if self._stored:
            self._compare(self._stored, now)
        else:
            self._write(self._job | now)

    def _write(self, job: Json) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION} | job, indent=2) + "\n"
        write_atomically(self._path, text.encode())
        with self._path.open("ab") as stream:
            os.fsync(stream.fileno())
        self._stored = job

    def _compare(self, stored: Json, job: Json) -> None:
        if changes := [change for name, value in job.items() for change in _changes(name, stored.get(name), value)]:
            raise BatchError(f"{self._output} was begun by another job: {'; '.join(changes)}. {START_OVER}")


def _resume_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.resume")


def _changes(name: str, before: Any, now: Any) -> list[str]:
    """Return phrases that say how one key of a job differs from its stored value, for an error message."""
    if before == now or name == "reading":  # a resumed job takes over the stored way of reading its input
        return []
    if name == "settings":
        return _differences(before, now)
    if name == "adapters":
        return [f"the adapter {each} is another one, or was added or removed" for each in _changed(before, now)]
    if name == "files":
        return [f"these files differ: {some(_changed(before, now))}"]
    if name == "data":  # a file that has appeared since may be one that the handler made
        changed = [each for each in before if now.get(each) != before[each]]
        return [f"these files that the handler names differ: {some(changed)}"] if changed else []
    if name in ("input", "model"):
        return [f"the {name} is another one, or has changed"]
    flag = f"--{name.replace('_', '-')}"
    return _differences({flag: before}, {flag: now})


def _differences(before: Json, now: Json) -> list[str]:
    def shown(value: object) -> str:
        return "unset" if value is None else brief(value)

    return [f"{name} was {shown(before.get(name))} and is {shown(now.get(name))}" for name in _changed(before, now)]


def _changed(before: Json, now: Json) -> list[str]:
    return [name for name in sorted(before | now) if before.get(name) != now.get(name)]
