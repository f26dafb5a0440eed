"""A job from start to end, whether its rows are answered here or on a cluster.

The settings that identify a job are stored, so their form may not change between releases.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.batch.answers import AS_HANDLER, Answered, RowProcessor, answer
from handrail.batch.output import RowCounts, format_for, open_output
from handrail.core.errors import BatchError, LoadError, suggest
from handrail.core.json_values import Json
from handrail.core.prompt_template import field_names
from handrail.core.settings import EngineSettings, LoadingSettings, ServerSettings, Settings
from handrail.core.settings_sources import SettingsSources
from handrail.core.validation import brief
from handrail.data.pictures import COLUMNS, Pictures
from handrail.data.rows import REPLY, REPLY_KEYS, ColumnMapping, Row, folded
from handrail.data.source import Source
from handrail.handler.file import warn_if_unused
from handrail.handler.opening import ModelWithHandler
from handrail.protocols.grammars import default_grammar

if TYPE_CHECKING:
    from handrail.checkpoint.checkpoint import Checkpoint
    from handrail.service.interface import Service


# Runs of answered rows in order, each with the model and settings that made it. At least one, even for no rows.
Runs = Generator[tuple[Json, Iterable[Answered]], None, None]
Progress = Callable[[RowCounts], None]

# The loading settings count through what they loaded, and the others change no row. Release 0.1.0 began jobs
# without `wrap_chats`, so that is left out too.
_WITHOUT_EFFECT = frozenset(
    {*ServerSettings.model_fields, *EngineSettings.model_fields, *LoadingSettings.model_fields}
    | {"extend_host", "reply_format", "error_format", "reveal_prompt", "wrap_chats"}
)
# With one of these, a reply may have keys that the schema's `properties` lack.
_OPENING = frozenset({"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"})

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class JobSpec:
    """What a batch job is to do: which model answers which rows, and with which settings."""

    model: str
    settings: Mapping[str, Any]
    source: Source
    seed: int = 0
    handler: Path | None = None
    reply_keys: tuple[str, ...] = REPLY_KEYS  # those that a table has a column for


def make_job_spec(
    model: str,
    flags: Mapping[str, Any],
    path: Path,
    mapping: ColumnMapping,
    seed: int = 0,
    handler: Path | None = None,
    *,
    image_column: str | None = None,
    image_root: Path | None = None,
    schema: Json | None = None,
) -> JobSpec:
    """The files are checked before the model loads, and its settings say which columns they have.

    An empty `image_column` says that there is none. A `schema` makes each reply JSON that follows it.
    """
    from handrail.checkpoint.classifier import claims_head
    from handrail.checkpoint.find import find_files
    from handrail.checkpoint.run_settings import settings_file_of
    from handrail.repo.locate import find_repo

    if schema is not None:
        if "grammar" in flags:
            raise BatchError("--schema and --grammar both say what a reply must match. Give one of them.")
        flags = {**flags, "grammar": {"type": "json_schema", "value": schema}, "reply_format": "json"}
    name, arguments = ModelWithHandler(model, flags, handler).arguments
    sources = SettingsSources(arguments, warn=False)
    classifies, has_tower = False, True
    with suppress(LoadError):  # the load reports it
        root = find_repo(name)
        sources = sources.with_file(settings_file_of(root, []))
        files = find_files(root, sources.resolve(), [])
        classifies, has_tower = claims_head(files), bool(files.base.json("config.json").get("vision_config"))
    settings = sources.resolve()
    default_grammar(settings)
    mapping = replace(mapping, fields=field_names(settings.prompt_template), takes_adapters=bool(settings.adapters))
    sees = has_tower and settings.images
    wanted = bool(image_column or image_root or mapping.prompt is not None or path.is_dir())
    if wanted and not (sees or handler):
        why = "the setting images is false" if has_tower else f"{model} has no vision tower"
        what = "A folder, --prompt, --image-column and --image-root are for pictures"
        raise BatchError(f"{what}, and {why}. Give a file of prompts, or a model that takes images.")
    if wanted or (sees and image_column is None):
        source = _survey_with_pictures(path, mapping, image_column, image_root, settings.max_image_bytes)
    else:
        source = Source.survey(path, mapping)
    if settings.adapters and (unknown := sorted(source.adapter_ids - settings.adapters.keys())):
        hint = suggest(unknown[0], settings.adapters)
        logger.warning(
            "Rows that name the adapter %s will fail: the setting `adapters` lacks it.%s", brief(unknown[0]), hint
        )
    if not handler:
        warn_if_unused(model)
    has_labels = classifies or settings.candidate_labels or "labels" in source.optional_keys
    keys = [*REPLY_KEYS, *(["labels"] if has_labels else ())]
    keys = [settings.reply_names.get(key, key) for key in keys]
    keys = [REPLY] if settings.reply_format == "json" else [*keys, REPLY] if handler else keys
    if schema and isinstance(properties := schema.get("properties"), dict):
        closed = not handler and not schema.keys() & _OPENING and not schema.get("additionalProperties")
        keys = [*(name for name in properties if name != "error"), *(() if closed else keys)]
    return JobSpec(model, flags, source, seed, handler and handler.absolute(), tuple(dict.fromkeys(keys)))


def _survey_with_pictures(
    path: Path, mapping: ColumnMapping, column: str | None, root: Path | None, max_bytes: int
) -> Source:
    if root and not root.is_dir():
        raise BatchError(f"--image-root {root} is not a folder.")
    mapping = replace(mapping, picture_columns=(column,) if column else COLUMNS)
    if path.is_dir() and not mapping.fits([COLUMNS[0], "folder"]):
        raise BatchError(f"The input {path} is a folder. Say what to ask about each picture in it with --prompt TEXT.")
    roots = (path if path.is_dir() else path.parent, *([root] if root else ()))
    source = Source.survey(path, mapping, Pictures(tuple(each.resolve() for each in roots), max_bytes))
    if source.count and column and folded(column) not in map(folded, source.own_names):
        raise BatchError(f"{path} {ColumnMapping(column).misfit(source.own_names)}")
    return source


@dataclass(frozen=True, slots=True)
class Summary:
    counts: RowCounts
    resumed_after: int
    generated_tokens: int  # in this run


class Worker:
    """The loaded model, and in `provenance` what the output records of it. A trainer may be saving beside it."""

    def __init__(self, job_spec: JobSpec) -> None:
        from handrail.batch.identity import JobFiles
        from handrail.service.assembly import plan_for, start  # imports torch, so the files are checked first

        self._seed = job_spec.seed
        model = ModelWithHandler(job_spec.model, job_spec.settings, job_spec.handler)
        found = model.open_checkpoint()
        plan_for(found)  # a model that cannot fit is refused before its gigabytes are fetched or hashed
        # A hook may choose any adapter. Those that no row can reach are free to change between runs.
        adapters = [each for each in found.adapters if model.handler or each in job_spec.source.adapter_ids]
        stamps = JobFiles(found.download(), adapters, job_spec.handler).stamps()
        # Opening finds the files, but reads some too. So it is done again once they are stamped.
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
            check_unchanged()  # the true cause, if so
            raise
        try:
            check_unchanged()
            settings = settings_of(checkpoint, self._service.info.plan)
            self._service = model.with_hooks(self._service)
            if model.handler:
                settings["handler"] = model.handler.digest
            self.provenance: Json = digests | {"settings": settings}
        except BaseException:
            self.close()
            raise

    def answer(self, rows: Iterable[Row], processor: RowProcessor = AS_HANDLER) -> Generator[Answered, None, None]:
        return answer(self._service, rows, self._seed, processor)

    def close(self) -> None:
        self._service.close()


@contextmanager
def without_settings_warnings() -> Iterator[None]:
    """For a second opening, which would repeat those of the first."""
    settings_logger = logging.getLogger(SettingsSources.__module__)
    level = settings_logger.level
    settings_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        settings_logger.setLevel(level)


def here(job_spec: JobSpec, skip: int) -> Runs:
    with closing(Worker(job_spec)) as worker, closing(worker.answer(job_spec.source.rows(skip))) as answered:
        yield worker.provenance, answered


def run_job(
    job_spec: JobSpec, path: Path, where: Callable[[JobSpec, int], Runs] = here, progress: Progress = lambda _: None
) -> Summary:
    source = job_spec.source
    if path.exists() and path.samefile(source.path):
        raise BatchError(f"{path} is both the input and the output. Name another output.")
    job = {
        "input": source.digest,
        "column": source.mapping.column,
        "template": source.mapping.template,
        "seed": job_spec.seed,
        "prompt": source.mapping.prompt,
        "image_column": source.picture_column,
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
    """As far as a reply says, which may be of the user's own shape."""
    match reply:
        case {"generated_tokens": int(count)}:
            return count
        case {"replies": list(replies)}:
            return sum(map(_generated_tokens, replies))
    return 0


def settings_of(checkpoint: "Checkpoint", plan: Mapping[str, Any]) -> Json:
    """Settings at their defaults are left out, so that a release which adds one still resumes older jobs."""
    values, defaults = checkpoint.settings.model_dump(mode="json"), Settings().model_dump(mode="json")
    settings = {name: values[name] for name in values.keys() - _WITHOUT_EFFECT if values[name] != defaults[name]}
    settings |= {"dtype": plan["dtype"], "quantize": plan["quantize"]}
    if checkpoint.settings.reply_format == "json":  # the one format that shapes a row
        settings["reply_format"] = "json"
    if (cache := checkpoint.settings.cache_tokens) and cache < checkpoint.context_length:
        settings["cache_tokens"] = cache  # it is the context, then
    return dict(sorted(settings.items()))
