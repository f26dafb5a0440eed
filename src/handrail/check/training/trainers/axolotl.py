"""axolotl, which quotes its YAML file in the model's README.md and saves the chat template that the file chooses."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from string import Formatter

from pydantic import BaseModel

from handrail.check.training.trainers.base import Trainer
from handrail.check.training.trainers.markups import named_template
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief

NAME = "axolotl"
_TEXTS = Trainer(NAME, appends_eos=True, doubles_bos=True)


class _Format(BaseModel):
    """A prompt format that is written out as a data set's `type`."""

    system_prompt: str | None = None
    system_format: str = "{system}"
    format: str = "{instruction} {input} "
    no_input_format: str = "{instruction} "
    field_system: str = "system"
    field_instruction: str = "instruction"
    field_input: str = "input"
    field_output: str = "output"


class _Dataset(BaseModel):
    path: str | None = None
    data_files: str | list[str] | None = None
    type: _Format | str | None = None
    chat_template: str | None = None
    chat_template_jinja: str | None = None
    field_messages: str | None = None
    field: str | None = None
    drop_system_message: bool | None = None


class _Config(BaseModel):
    datasets: list[_Dataset] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, bool | int | float | str | None] | None = None


_TASK, _ORDER = (
    "Below is an instruction that describes a task",
    "Write a response that appropriately completes the request.",
)
_ALPACA = _Format(
    system_format="",
    format=f"{_TASK}, paired with an input that provides further context. {_ORDER}\n\n"
    "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
    no_input_format=f"{_TASK}. {_ORDER}\n\n### Instruction:\n{{instruction}}\n\n### Response:\n",
)


def read(values: Json, data: str) -> Trainer:
    config = _Config.model_validate(values)
    datasets = config.datasets or [_Dataset()]
    dataset = next((each for each in datasets if _is_at(each, data)), datasets[0])
    kind = _ALPACA if dataset.type == "alpaca" else dataset.type
    if isinstance(kind, _Format):
        return replace(_TEXTS, convert=partial(_formatted, kind), splits_reply=True)
    if kind == "input_output":
        return replace(_TEXTS, convert=_joined, appends_eos=False, adds_bos=False, splits_reply=True)
    if kind == "completion":
        return replace(_TEXTS, convert=lambda row: {"text": row.get(dataset.field or "text")})
    # The saved tokenizer has the template that the whole file chooses, and not one that a data set chooses for itself.
    own = dataset.chat_template if dataset.chat_template != config.chat_template else None
    named = named_template(NAME, None if (own or "jinja").startswith(("tokenizer_default", "jinja")) else own)
    unknown = (
        f"Handrail does not know axolotl's type {brief(kind)}, and takes the rows to be chats or texts as they are."
    )
    return Trainer(
        NAME,
        partial(_chat, dataset),
        formats_columns=True,
        template=dataset.chat_template_jinja if dataset.chat_template == "jinja" else named.markup,
        template_arguments=config.chat_template_kwargs or {},
        appends_eos=True,
        warnings=(*named.warnings, *([] if (kind or "chat_template").startswith("chat_template") else [unknown])),
    )


def _is_at(dataset: _Dataset, data: str) -> bool:
    files = [dataset.data_files] if isinstance(dataset.data_files, str) else dataset.data_files or []
    return any(Path(name).name == Path(data).name for name in (dataset.path, *files) if name)


def _chat(dataset: _Dataset, row: Json) -> Json:
    if not isinstance(turns := row.get(column := dataset.field_messages or "messages"), list):
        return row
    if dataset.drop_system_message and turns and isinstance(turns[0], dict) and "system" in turns[0].values():
        turns = turns[1:]
    return {"messages": turns} | {name: value for name, value in row.items() if name not in (column, "messages")}


def _formatted(format: _Format, row: Json) -> Json:
    if (instruction := row.get(format.field_instruction)) is None:
        raise InputError("row", f"has no column {brief(format.field_instruction)}, which axolotl's config names.")
    system, extra = row.get(format.field_system, format.system_prompt), row.get(format.field_input)
    head = _filled(format.system_format, system=system) if system else ""
    turn = _filled(format.format if extra else format.no_input_format, instruction=instruction, input=extra)
    return {"prompt": head + turn, "completion": row.get(format.field_output)}


def _filled(template: str, **values: object) -> str:
    """Do what `str.format` does with plain fields. That method would also let the file read the values' attributes."""
    try:
        return "".join(text + (str(values[name]) if name else "") for text, name, _, _ in Formatter().parse(template))
    except (KeyError, ValueError):
        raise InputError("row", f"does not fit the format {brief(template)} in axolotl's config.") from None


def _joined(row: Json) -> Json:
    """Join a row's segments. The reply starts at the first one that is learnt."""
    try:
        texts, labels = zip(*((str(each["text"]), bool(each["label"])) for each in row["segments"]), strict=True)
    except (KeyError, TypeError, ValueError):
        raise InputError("row", "should have segments, each with a text and a label.") from None
    start = labels.index(True) if True in labels else 0
    return (
        {"prompt": "".join(texts[:start]), "completion": "".join(texts[start:])} if start else {"text": "".join(texts)}
    )
