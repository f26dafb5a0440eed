"""What a batch job is to do, worked out and checked before its model loads."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from handrail.batch.resume import read_job
from handrail.core.errors import BatchError, LoadError, suggest
from handrail.core.json_values import Json
from handrail.core.settings import Settings
from handrail.core.settings_sources import SettingsSources
from handrail.core.validation import brief
from handrail.data.dataset import DataSet, open_dataset
from handrail.data.file_layout import FIRST_ROWS
from handrail.data.images import IMAGE_COLUMNS, ImageFiles
from handrail.data.layouts import TEXT
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import ADAPTER, REPLY, REPLY_KEYS, find_key, folded
from handrail.data.source import Source
from handrail.handler.file import warn_if_unused
from handrail.handler.opening import ModelWithHandler
from handrail.protocols.grammars import default_grammar

# If a JSON Schema has one of these keywords, a reply may have keys that its `properties` lack.
_OPEN_SCHEMA_KEYWORDS = frozenset({"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"})

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class JobSpec:
    """What a batch job is to do: which model answers which rows, and with which settings."""

    model: str
    settings: Mapping[str, Any]
    source: Source
    seed: int = 0
    handler: Path | None = None
    reply_keys: tuple[str, ...] = REPLY_KEYS  # the reply's keys, each of which gets a column in CSV output


def make_job_spec(
    model: str,
    flags: Mapping[str, Any],
    data: str | Path | DataSet,
    mapping: ColumnMapping,
    seed: int = 0,
    handler: Path | None = None,
    *,
    image_column: str | None = None,
    image_root: Path | None = None,
    schema: Json | None = None,
    output: Path | None = None,
    adapter_id: str | None = None,
) -> JobSpec:
    """Read the model's settings and check the whole input against them, without loading the model.

    An empty `image_column` says that no column holds images. A `schema` makes each reply JSON that follows it. If
    `output` already has rows, the input's columns are read as they were when that job began. `adapter_id` names
    the adapter that will answer every row, if there is one.
    """
    from handrail.checkpoint.classifier import claims_head
    from handrail.checkpoint.find import find_files
    from handrail.checkpoint.named_adapter import declared_settings
    from handrail.checkpoint.run_settings import settings_file_of
    from handrail.repo.locate import find_repo

    if schema is not None:
        if "grammar" in flags:
            raise BatchError("--schema and --grammar both say what a reply must match. Give one of them.")
        flags = {**flags, "grammar": {"type": "json_schema", "value": schema}, "reply_format": "json"}
    name, arguments = ModelWithHandler(model, flags, handler).arguments
    sources = SettingsSources(arguments, warn=False)
    classifies, has_tower, adapters = False, True, {}
    with suppress(LoadError):  # the load will report the error
        root = find_repo(name)
        sources = sources.with_file(settings_file_of(root, []))
        files = find_files(root, sources.resolve(), [])
        classifies, has_tower = claims_head(files), bool(files.base.json("config.json").get("vision_config"))
        adapters = declared_settings(root, files, sources)
    settings = sources.resolve()
    default_grammar(settings)
    mapping = mapping.for_model(adapters.get(adapter_id or "", settings), adapters, classifies)
    if isinstance(data, DataSet):
        dataset = data
    elif output and (begun := read_job(output)):
        reading = begun["reading"]
        if settings.adapters:  # `adapter_id` is only ever data in a job that has no adapters
            reading = replace(reading, data_columns=reading.data_columns - {ADAPTER})
        mapping = reading.applied_to_mapping(mapping)
        dataset = reading.applied_to_data(open_dataset(data, _with_image_column(mapping, image_column)))
    else:
        dataset = open_dataset(data, _with_image_column(mapping, image_column))
    sees = has_tower and settings.images
    wanted = bool(image_column or image_root or mapping.prompt is not None or dataset.images)
    if wanted and not (sees or handler):
        why = "the setting images is false" if has_tower else f"{model} has no vision tower"
        what = "A folder of images, --prompt, --image-column and --image-root are for images"
        raise BatchError(f"{what}, and {why}. Give a file of prompts, or a model that takes images.")
    if wanted or (sees and image_column is None and mapping.data_columns.isdisjoint(IMAGE_COLUMNS)):
        if sees and _has_only_images(dataset, mapping, image_column) and _writes_own_prompt(model, flags, handler):
            mapping = replace(mapping, prompt="")
        source = _survey_with_images(dataset, mapping, image_column, image_root, settings.max_image_bytes)
    else:
        source = Source.survey(dataset, mapping)
    unknown = sorted(source.adapter_ids - settings.adapters.keys())
    if unknown and not settings.adapters and ADAPTER in {*map(folded, source.own_names)} - mapping.data_columns:
        raise BatchError(
            f"{data} has rows whose {ADAPTER} is {brief(unknown[0])}, and the setting `adapters` names none. "
            "Give --adapters NAME=PATH, or rename the column if it is only data."
        )
    if unknown and settings.adapters:
        hint = suggest(unknown[0], settings.adapters)
        logger.warning(
            "Rows that name the adapter %s will fail: the setting `adapters` lacks it.%s", brief(unknown[0]), hint
        )
    if not handler:
        warn_if_unused(model)
    in_use = {name: own for name, own in adapters.items() if handler or name in source.adapter_ids}
    if schema is not None:
        _check_schema_applies(settings, in_use)
    has_labels = classifies or "labels" in source.optional_keys
    keys = [key for own in (settings, *in_use.values()) for key in _reply_keys(own, has_labels, bool(handler))]
    if schema and isinstance(properties := schema.get("properties"), dict):
        closed = not handler and not schema.keys() & _OPEN_SCHEMA_KEYWORDS and not schema.get("additionalProperties")
        keys = [*(name for name in properties if name != "error"), *(() if closed else keys)]
    return JobSpec(model, flags, source, seed, handler and handler.absolute(), tuple(dict.fromkeys(keys)))


def _reply_keys(settings: Settings, has_labels: bool, has_handler: bool) -> list[str]:
    """Return the keys that the reply of a version with these settings may have."""
    if settings.reply_format == "json":
        return [REPLY]
    keys = [*REPLY_KEYS, *(["labels"] if has_labels or settings.candidate_labels else ())]
    return [*(settings.reply_names.get(key, key) for key in keys), *([REPLY] if has_handler else ())]


def _check_schema_applies(settings: Settings, adapters: Mapping[str, Settings]) -> None:
    for name, own in adapters.items():
        if (own.grammar, own.reply_format) != (settings.grammar, settings.reply_format):
            raise BatchError(
                f"--schema would not apply to the adapter {name}, whose handrail.toml sets its own grammar, "
                "candidate_labels or reply_format. Drop --schema, or remove that setting."
            )


def _with_image_column(mapping: ColumnMapping, column: str | None) -> ColumnMapping:
    return replace(mapping, image_columns=(column,) if column else IMAGE_COLUMNS)


def _has_only_images(data: DataSet, mapping: ColumnMapping, column: str | None) -> bool:
    """Return whether the first rows have images, and neither their other columns nor a flag gives a prompt."""
    if not mapping.by_usual_names:
        return False
    mapping = _with_image_column(mapping, column)
    names = {name: None for _, (fields, _) in islice(data.records(mapping), FIRST_ROWS) for name in fields}
    has_prompt = mapping.fits(names) or mapping.layout_of(names) not in (None, TEXT)
    return not has_prompt and any(find_key(names, name) for name in mapping.image_columns)


def _writes_own_prompt(model: str, flags: Mapping[str, Any], handler: Path | None) -> bool:
    """Return whether the model takes an image without text, because its processor writes the prompt."""
    from handrail.service.assembly import processor_prompt

    try:
        return bool(processor_prompt(ModelWithHandler(model, flags, handler).open_checkpoint()))
    except LoadError:  # the load will report the error
        return False


def _survey_with_images(
    data: DataSet, mapping: ColumnMapping, column: str | None, root: Path | None, max_bytes: int
) -> Source:
    if root and not root.is_dir():
        raise BatchError(f"--image-root {root} is not a folder.")
    mapping = _with_image_column(mapping, column)
    if data.images and not mapping.fits([IMAGE_COLUMNS[0], "folder"]):
        raise BatchError(f"The input {data} is a folder. Say what to ask about each image in it with --prompt TEXT.")
    roots = (data.folder, *([root] if root else ()))
    source = Source.survey(data, mapping, ImageFiles(tuple(each.resolve() for each in roots), max_bytes))
    if source.count and column and folded(column) not in map(folded, source.own_names):
        raise BatchError(f"{data} {ColumnMapping(column).misfit(source.own_names)}")
    return source
