"""The model that answers a job's rows, with the record of which files and settings it was loaded from.

That record is stored in `.resume` files, so its form may not change between releases.
"""

import logging
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from handrail.batch.spec import JobSpec
from handrail.bulk.answers import AS_HANDLER, Answered, RowProcessor, answer
from handrail.bulk.row_requests import prompt_token_ids
from handrail.core.errors import BatchError
from handrail.core.json_values import Json
from handrail.core.settings import Settings
from handrail.core.settings_sources import SettingsSources
from handrail.data.rows import Row
from handrail.data.source import Source
from handrail.handler.opening import ModelWithHandler

if TYPE_CHECKING:
    from handrail.checkpoint.checkpoint import Checkpoint
    from handrail.service.interface import Service


# These settings change a reply, but a job does not record them as they are: `reply_format` matters to a row only as
# "json", and the next two do not matter to it. Release 0.1.0 began jobs without `wrap_chats`.
_NOT_RECORDED = ("reply_format", "error_format", "reveal_prompt", "wrap_chats")


class JobModel:
    """Loads a job's model, and keeps in `provenance` the digests of its files and the settings that change a reply.

    A trainer may still be saving into the folder, so the load fails if a file changes meanwhile.
    """

    def __init__(self, job_spec: JobSpec) -> None:
        from handrail.batch.identity import JobFiles
        from handrail.service.assembly import plan_for, start  # imports torch, so the files are checked first

        self._seed = job_spec.seed
        model = ModelWithHandler(job_spec.model, job_spec.settings, job_spec.handler)
        found = model.open_checkpoint()
        plan_for(found)  # a model that cannot fit is refused before its gigabytes are fetched or hashed
        # Record only the adapters that rows name, so the others may change between runs. A hook may choose any.
        adapters = [each for each in found.adapters if model.handler or _may_choose(job_spec.source, each)]
        stamps = JobFiles(found.download(), adapters, job_spec.handler).stamps()
        del found  # or two tokenizers would be in memory from here on
        # The first opening read some files before their stamps were taken, so open the checkpoint again.
        with without_settings_warnings():
            checkpoint = model.open_checkpoint().download()
        files = JobFiles(checkpoint, adapters, job_spec.handler)

        def check_unchanged() -> None:
            if files.stamps() != stamps:
                raise BatchError(
                    f"The files of {job_spec.model} changed while it was loading. Wait until they are saved and run "
                    "the same command, or give a copy of the checkpoint."
                )

        try:
            digests = files.digests()
            self._service: Service = start(checkpoint)
        except Exception:
            check_unchanged()  # if a file changed, report that as the cause
            raise
        try:
            check_unchanged()
            settings = settings_of(checkpoint, self._service.info.plan, adapters)
            self._service = model.with_hooks(self._service)
            if model.handler:
                settings["handler"] = model.handler.digest
            self.provenance: Json = digests | {"settings": settings}
        except BaseException:
            self.close()
            raise

    def answer(self, rows: Iterable[Row], processor: RowProcessor = AS_HANDLER) -> Generator[Answered, None, None]:
        return answer(self._service, rows, self._seed, processor)

    def prompt_token_ids(self, row: Row) -> tuple[int, ...] | None:
        return prompt_token_ids(self._service, row)

    def close(self) -> None:
        self._service.close()


def _may_choose(source: Source, adapter: str) -> bool:
    """Return whether a row may be answered by this adapter. OpenAI's requests can name any as their `model`."""
    return source.mapping.is_openai_batch or adapter in source.adapter_ids


@contextmanager
def without_settings_warnings() -> Iterator[None]:
    """Silence the warnings about settings, while a model that has already given them is opened again."""
    settings_logger = logging.getLogger(SettingsSources.__module__)
    level = settings_logger.level
    settings_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        settings_logger.setLevel(level)


def settings_of(checkpoint: "Checkpoint", plan: Mapping[str, Any], adapters: Iterable[str] = ()) -> Json:
    """Return the settings that change a reply, with those in which any of `adapters` differs as `ADAPTER.SETTING`.

    Those at their defaults are left out, so that a release which adds a setting still resumes older jobs.
    """
    from handrail.checkpoint.fingerprint import load_settings

    served = recorded_settings(checkpoint.settings)
    settings = served | load_settings(checkpoint, plan)
    for adapter in adapters:
        own = checkpoint.adapters[adapter].settings
        recorded, values = recorded_settings(own), own.model_dump(mode="json")
        differing = [name for name in served | recorded if served.get(name) != recorded.get(name)]
        differing += ["wrap_chats"] if own.wrap_chats != checkpoint.settings.wrap_chats else []
        settings |= {f"{adapter}.{name}": "unset" if values[name] is None else values[name] for name in differing}
    return dict(sorted(settings.items()))


def recorded_settings(settings: Settings) -> Json:
    """Return those of one version's settings that change a row's reply and are not at their defaults."""
    from handrail.checkpoint.fingerprint import answer_settings

    values = {name: value for name, value in answer_settings(settings).items() if name not in _NOT_RECORDED}
    return values | ({"reply_format": "json"} if settings.reply_format == "json" else {})
