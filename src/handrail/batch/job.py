"""A job from start to end, whether its rows are answered here or on a cluster.

The digest and the settings that identify a job are stored, so neither may change between releases.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.batch.answers import Answered, answer
from handrail.batch.output import Tally, format_for, open_output
from handrail.batch.rows import REPLY, REPLY_KEYS, Json, Recipe, Row
from handrail.batch.source import Source
from handrail.core.errors import BatchError, LoadError
from handrail.core.prompt_template import field_names
from handrail.core.settings import FILE_NAME, EngineSettings, LoadingSettings, ServerSettings, Settings, SettingsSources
from handrail.handler_file import HandlerFile, warn_if_unused

if TYPE_CHECKING:
    from handrail.loading.checkpoint import Checkpoint


# Runs of answered rows in order, each with the model and settings that made it. At least one, even for no rows.
Runs = Generator[tuple[Json, Iterable[Answered]], None, None]
Progress = Callable[[Tally], None]

# The loading settings count through what they loaded, and the others change no row. Release 0.1.0 began jobs
# without `wrap_chats`, so that is left out too.
_WITHOUT_EFFECT = frozenset(
    {*ServerSettings.model_fields, *EngineSettings.model_fields, *LoadingSettings.model_fields}
    | {"extend_host", "reply_format", "error_format", "wrap_chats"}
)
_DESCRIPTIONS = ("config.json", "adapter_config.json", "tokenizer.json")


@dataclass(frozen=True, slots=True)
class Order:
    model: str
    settings: Mapping[str, Any]
    source: Source
    seed: int = 0
    handler: Path | None = None
    reply_keys: tuple[str, ...] = REPLY_KEYS  # those that a table has a column for


def make_order(
    model: str, flags: Mapping[str, Any], path: Path, recipe: Recipe, seed: int = 0, handler: Path | None = None
) -> Order:
    """The files are checked before the model loads, and its settings say which columns they have."""
    from handrail.loading.classifier import claims_head
    from handrail.loading.find import find_files, find_repo

    name, arguments = HandlerFile(handler).arguments(model, flags) if handler else (model, flags)
    sources = SettingsSources(arguments, warn=False)
    classifies = False
    with suppress(LoadError):  # the load reports it
        root = find_repo(name)
        sources = sources.with_file(root.file(FILE_NAME) if FILE_NAME in root else None)
        classifies = claims_head(find_files(root, sources.resolve(), []))
    settings = sources.resolve()
    source = Source.survey(path, replace(recipe, fields=field_names(settings.prompt_template)))
    if not handler:
        warn_if_unused(model)
    has_labels = classifies or settings.candidate_labels or "labels" in source.optional_keys
    keys = [*REPLY_KEYS, *(["labels"] if has_labels else ())]
    keys = [settings.reply_names.get(key, key) for key in keys]
    keys = [REPLY] if settings.reply_format == "json" else [*keys, REPLY] if handler else keys
    return Order(model, flags, source, seed, handler and handler.absolute(), tuple(dict.fromkeys(keys)))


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
        own = HandlerFile(order.handler) if order.handler else None
        name, arguments = own.arguments(order.model, order.settings) if own else (order.model, order.settings)
        found = open_checkpoint(name, arguments)
        plan_for(found)  # a model that cannot fit is refused before its gigabytes are fetched or hashed
        stamps = model_stamps(found.download())
        # Opening finds the files, but reads some too. So it is done again once they are stamped.
        with _without_settings_warnings():
            checkpoint = open_checkpoint(name, arguments).download()

        def check_unchanged() -> None:
            if model_stamps(checkpoint) != stamps:
                raise BatchError(
                    f"The files of {order.model} changed while it was loading. Wait until they are saved and run the "
                    "same command, or give a copy of the checkpoint."
                )

        try:
            digest = model_digest(checkpoint)
            self._service = start(checkpoint)
        except Exception:
            check_unchanged()  # the true cause, if so
            raise
        try:
            check_unchanged()
            settings = settings_of(checkpoint, self._service.plan)
            if own:
                self._service = own.service(order.model, order.settings, lambda *_: self._service)
                settings["handler"] = own.digest
            self.maker = {"model": digest, "settings": settings}
        except BaseException:
            self.close()
            raise

    def answer(self, rows: Iterable[Row]) -> Generator[Answered, None, None]:
        return answer(self._service, rows, self._seed)

    def close(self) -> None:
        self._service.close()


@contextmanager
def _without_settings_warnings() -> Iterator[None]:
    """For a second opening, which would repeat those of the first."""
    logger = logging.getLogger(Settings.__module__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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
    with open_output(path, format_for(path, source, order.reply_keys), job) as output:
        done, tokens = output.tally.rows, 0
        with closing(where(order, done)) as runs:
            for maker, answered in runs:
                output.begin(maker)
                progress(output.tally)
                for row, reply in answered:
                    output.write(row, reply)
                    tokens += _generated_tokens(reply)
                    progress(output.tally)
        if output.tally.rows != source.count:
            raise BatchError(f"{path} has {output.tally.rows:,} rows, and the input has {source.count:,}.")
    return Summary(output.tally, done, tokens)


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


def model_digest(checkpoint: "Checkpoint") -> str:
    """By content: a model may move, and a trainer may save other weights of the same size in its place."""
    with ThreadPoolExecutor(8) as pool:
        digests = sorted(set(pool.map(_digest, _files(checkpoint))))
    facts = [digests, checkpoint.tokenizer.chat_template, sorted(checkpoint.eos_token_ids)]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def model_stamps(checkpoint: "Checkpoint") -> dict[Path, tuple[int, ...]]:
    """Equal at two moments only if no file of the digest was written, replaced or deleted between them."""
    stamps: dict[Path, tuple[int, ...]] = {}
    for file in _files(checkpoint):
        with suppress(FileNotFoundError):
            status = file.stat()
            stamps[file] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


def _files(checkpoint: "Checkpoint") -> set[Path]:
    parts = [checkpoint.weights, *([checkpoint.adapter.weights] if checkpoint.adapter else ())]
    files = {stored.file for weights in parts for stored in weights.stored.values()}
    base = {file.parent / "config.json" for file in files}
    return files | {file for file in (*base, *(checkpoint.folder / name for name in _DESCRIPTIONS)) if file.is_file()}


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
