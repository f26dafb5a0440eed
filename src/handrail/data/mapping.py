"""`ColumnMapping`, which makes a record's columns into a handler's payload, by the user's flags or by its layout."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, NamedTuple

from handrail.core.errors import BatchError, InputError, suggest
from handrail.core.json_values import Json
from handrail.core.prompt_template import INPUT, field_names
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.data.capture_rows import capture_row
from handrail.data.chats import chat_in_cell, is_chat
from handrail.data.draft import Draft
from handrail.data.layouts import CAPTURES, OPENAI_BATCH, TEXT, Cells, Layout, Question, find_layout
from handrail.data.markup import Markup
from handrail.data.rows import ADAPTER, MODEL, Row, find_key, folded, parse_value
from handrail.protocols.handler import PARAMETER_NAMES

# The keys of a JSON row that are read as parameters. `system_prompt` is not one, because it is as often just a
# dataset's column.
BESIDE_PROMPT = (PARAMETER_NAMES - {"system_prompt", "system", ADAPTER}) | {"function_to_apply"}
_PROMPT_NAMES = ("messages", "inputs", "prompt")
# Matches {name} in --template. Any other brace is text, so that a template can show JSON. {{name}} gives the text
# {name}.
_PLACE = re.compile(r"\{(\{\w[\w .-]*\})\}|\{ ?(\w[\w .-]*?) ?\}")


class _Columns(NamedTuple):
    keys: Mapping[str, str]  # each column's own name, by its folded name
    layout: Layout | None


@lru_cache(maxsize=32)
def _columns(names: tuple[str, ...]) -> _Columns:
    """Return what follows from the names of a row's columns alone, which most rows share."""
    keys = {folded(name): name for name in reversed(names)} | {name: name for name in names if name == folded(name)}
    return _Columns(keys, find_layout(keys))


@dataclass(frozen=True, slots=True)
class ColumnMapping:
    """Says which columns make a row's prompt. Without a column, a template or a fixed prompt, its layout does."""

    column: str | None = None
    template: str | None = None
    fields: tuple[str, ...] = ()  # the fields of `prompt_template`, each filled from the column of that name
    adapter_fields: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each adapter that has other fields, with those
    adapter_names: frozenset[str] = frozenset()  # a row whose column `model` holds one of these gets that adapter

    prompt: str | None = None  # the question that is asked about every row's images
    image_columns: tuple[str, ...] = ()  # a row's images are in the first of these columns that it fills
    # Folded names of columns that are only copied, even if the name is special.
    data_columns: frozenset[str] = frozenset()

    # If false, a prompt's column is sent as it is, and no column or turn has the meaning that trainers give it.
    # `model` and `user` are then only data, and hooks get none of a row's own columns.
    uses_layouts: bool = True
    continue_final_message: bool = False  # a chat's final assistant turn is continued, and not cut off as its answer
    classifies: bool = False  # the model judges a whole chat or text, so no answer is cut off
    # What `with_file_layout` has learnt from the file's rows.
    is_openai_batch: bool = False
    markups: tuple[Markup, ...] = ()  # those of the column `text`
    names_models: bool = False  # the column `model` names adapters, so an unknown name in it is refused

    def __post_init__(self) -> None:
        if not isinstance(self.column, str | None):
            fix = "Put a number in quotes. For several columns, give template."
            raise InputError("column", f"should be one column's name, as a string; got {brief(self.column)}. {fix}")
        if not isinstance(self.template, str | None):
            raise InputError("template", f"should be a string; got {brief(self.template)}.")
        if self.prompt is not None and (self.column is not None or self.template is not None):
            raise BatchError("--prompt is the same for every row, so it cannot go with --column or --template.")
        if self.column is not None and self.template is not None:
            raise BatchError("--column and --template both say where the prompt is. Give one of them.")
        if self.template is not None and not self.names:
            raise BatchError(
                "--template names no column. Put a column's name in single braces: 'Summarise: {text}'. "
                "To ask the same about every image, give --prompt."
            )

    def for_model(self, settings: Settings, adapters: Mapping[str, Settings], classifies: bool) -> "ColumnMapping":
        """Return the mapping for a model with these settings and named adapters, whose templates may have fields."""
        fields = field_names(settings.prompt_template)
        others = [(name, its) for name, own in adapters.items() if (its := field_names(own.prompt_template)) != fields]
        names = frozenset(adapters)
        return replace(self, fields=fields, adapter_fields=tuple(others), adapter_names=names, classifies=classifies)

    def with_model_column(self, records: Iterable[Json]) -> "ColumnMapping":
        """Return the mapping with whether these first records use their column `model` to name adapters."""
        if not self.adapter_names:
            return self
        cells = (self._model_cell(fields, _columns(tuple(fields)).keys) for fields in records)
        return replace(self, names_models=any(cell in self.adapter_names for cell in cells))

    @property
    def names(self) -> tuple[str, ...]:
        if self.prompt is not None:
            return self.image_columns
        if self.template is not None:
            return tuple(place[2] for place in _PLACE.finditer(self.template) if place[2])
        return _PROMPT_NAMES if self.column is None else (self.column,)

    @property
    def by_usual_names(self) -> bool:
        return self.column is None and self.template is None and self.prompt is None

    @property
    def _takes_fields(self) -> bool:
        return bool(self.fields) and self.by_usual_names

    def fits(self, names: Iterable[str]) -> bool:
        """Return whether a row with these column names has the columns that a prompt needs."""
        present = set(map(folded, names))
        if self._takes_fields and all(folded(name) in present for name in self.fields):
            return True
        if any(self._for_adapter(name).fits(present) for name, _ in self.adapter_fields):
            return True
        return (any if self.template is None else all)(folded(name) in present for name in self.names)

    def fits_layout(self, names: Iterable[str]) -> bool:
        return self.by_usual_names and self.layout_of(names) is not None

    def layout_of(self, names: Iterable[str]) -> Layout | None:
        """Return the layout of a row with these columns, whether or not a flag says where its prompt is."""
        return _columns(tuple(names)).layout if self.uses_layouts else None

    def misfit(self, names: Iterable[str]) -> str:
        """Return why a file with these columns has no prompts, worded to follow the file's name."""
        names = list(names)
        listed = f"It has {', '.join(map(brief, names[:20])) or 'none'}{' and more' if len(names) > 20 else ''}."
        if self._takes_fields and len(self.fields) > 1:
            return f"lacks some of the columns that prompt_template names ({', '.join(self.fields)}). {listed}"
        if self.by_usual_names:
            images = any(folded(name) in map(folded, self.image_columns) for name in names)
            flags = ("--prompt TEXT, " if images else "") + "--column NAME or --template TEXT"
            lacks = "no column named inputs, messages or prompt, and no other layout that Handrail knows"
            return f"has {lacks}. {listed} Give {flags}."
        if self.prompt is not None:
            return f"has no column {brief(self.names[0])} of images, for --prompt. {listed} Give --image-column NAME."
        missing = next((name for name in self.names if folded(name) not in map(folded, names)), None)
        if missing is None:
            return "has no row with all of the columns that --template names."
        return f"has no column {brief(missing)}. {listed}{suggest(missing, names)}"

    def row(self, number: int, fields: Json, tabular: bool, fault: str | None = None) -> Row:
        """Return the Row for one record's fields.

        A record that makes no valid payload gets a `fault`. In a table (`tabular`), a column such as `temperature` is
        only data. In JSON it is a parameter, as for the handler, unless a flag says where the prompt is.
        """
        keys, layout = _columns(tuple(fields))
        if self.is_openai_batch:
            return _openai_batch_row(number, fields, keys, fault)
        if layout is CAPTURES and self.by_usual_names and not tabular:
            return capture_row(number, fields, self.adapter_names, fault)
        if self.adapter_fields:
            adapter = _named_adapter(fields, keys) or self._model_cell(fields, keys)
            if not (adapter or layout):
                adapter = self._adapter_with_fields(keys)
            return self._for_adapter(adapter).row(number, fields, tabular, fault)
        draft = Draft(dict(fields), keys, tabular)
        if not tabular and self.by_usual_names and not BESIDE_PROMPT.isdisjoint(fields):
            names = BESIDE_PROMPT.intersection(fields).difference(self.fields, self.data_columns)
            draft.payload |= {name: draft.take(name) for name in fields if name in names}
        if ADAPTER in keys and ADAPTER not in self.data_columns and (adapter := _adapter(draft.use(ADAPTER))):
            draft.payload[ADAPTER] = adapter
        if "user" in fields and not tabular:
            self._take_user(draft)
        try:
            if self.adapter_names and MODEL in keys:
                self._take_model(draft, fields)
            self._take_images(draft)
            _take_parameters(draft)
            if self.uses_layouts:
                self._read_by_layout(draft, layout)
            else:
                draft.payload |= self._take_prompt(draft)
            if self.prompt is not None and not draft.images:
                raise InputError(self.image_columns[0], "is missing or empty in this row. Give it an image.")
            row = draft.to_row(number, fault)
            return row if self.uses_layouts else replace(row, withheld=tuple(row.own), may_drop_details=True)
        except InputError as error:
            return Row(number, draft.own, {}, fault or str(error), used=tuple(draft.used))

    def _for_adapter(self, name: object) -> "ColumnMapping":
        """Return the mapping for the rows that name this adapter, whose `prompt_template` may have its own fields."""
        fields = next((own for adapter, own in self.adapter_fields if adapter == name), self.fields)
        return replace(self, fields=fields, adapter_fields=())

    def _adapter_with_fields(self, keys: Mapping[str, str]) -> str | None:
        """Return an adapter whose template these columns fill, if they do not fill the served model's.

        A row that has no other prompt is sent as those fields, so that `preprocess` can choose the adapter.
        """
        is_filled = self.fields and all(folded(name) in keys for name in self.fields)
        if is_filled or not (self.uses_layouts and self.by_usual_names):
            return None
        fitting = (name for name, own in self.adapter_fields if own and all(folded(each) in keys for each in own))
        return next(fitting, None)

    def _model_cell(self, fields: Json, keys: Mapping[str, str]) -> str:
        """Return the text in a record's column `model`, or "" if it has none or that column is part of its prompt."""
        if MODEL not in keys or not self.uses_layouts or MODEL in map(folded, (*self.names, *self.fields)):
            return ""
        return cell if isinstance(cell := _adapter(fields[keys[MODEL]]), str) else ""

    def _take_model(self, draft: Draft, fields: Json) -> None:
        """Let the column `model` choose the row's adapter. If it names none here or in the first rows, it is data."""
        name = self._model_cell(fields, draft.keys)
        if name in self.adapter_names:
            draft.use(MODEL)
            if _named_adapter(fields, draft.keys) not in (None, "", name):
                fix = "Give one of them, or rename the column model if it is only data."
                raise InputError(ADAPTER, f"names one adapter, and model another. {fix}")
            draft.payload[ADAPTER] = name
        elif name and self.names_models:
            draft.payload[MODEL] = name

    def _take_user(self, draft: Draft) -> None:
        """Pass on the end user that a JSON row names, as a request would."""
        is_request = self.uses_layouts and self.by_usual_names and "user" not in self.fields
        if is_request and type(draft.own["user"]) in (str, int):
            draft.payload["user"] = draft.use("user")

    def _read_by_layout(self, draft: Draft, layout: Layout | None) -> None:
        """Put the row's question into the payload, with all that goes with it, and set its answer aside."""
        question = self._question(draft, layout) if layout and layout.read and self.by_usual_names else None
        if question:
            draft.put_question(question)
            draft.payload |= self._fields_beside_prompt(draft)
        else:
            draft.payload |= self._take_prompt(draft)
        if (self.by_usual_names or self.column) and isinstance(draft.prompt, str):
            if "messages" in draft.payload:
                draft.prompt = _decoded(draft.prompt, "messages")
            elif draft.tabular:
                draft.prompt = chat_in_cell(draft.prompt, self.column or "prompt")
        if is_chat(draft.prompt) or "messages" in draft.payload:
            draft.read_chat(keeps_answer=self.continue_final_message or self.classifies)
        if self.by_usual_names or is_chat(draft.prompt):  # otherwise `system` may well be a column of plain data
            draft.add_context(question, self.fields)
        if self.image_columns:
            draft.place_images(in_string=question is not None)
        if layout:
            draft.find_answer(layout.answers)

    def _question(self, draft: Draft, layout: Layout) -> Question | None:
        """Return what the layout reads from the row, or None if the row's prompt is to be found by its name."""
        assert layout.read
        column = next(name for name in layout.prompts if name in draft.keys)
        # A template's lone {input} stands for the whole question, and not for Alpaca's column of that name.
        is_whole = column == "instruction" and self.fields == (INPUT,)
        if not (is_whole or column in _PROMPT_NAMES or is_chat(draft.get(column))) and self._fields(draft):
            return None  # the columns are the fields of `prompt_template`
        if layout is TEXT and not self.markups and len(draft.own) > 1:
            return None
        cells = Cells({name: cell for name in draft.keys if (cell := draft.get(name)) not in (None, "")})
        return layout.read(column, cells, () if self.classifies else self.markups)

    def _take_images(self, draft: Draft) -> None:
        """Find the row's images. Where a dataset stores an image's bytes, only its path stays for the output."""
        own = draft.own
        for name in self.image_columns:
            if (key := find_key(own, name)) is None or not (cell := own[key]) or not str(cell).strip():
                continue
            listed = parse_value(cell, key) if isinstance(cell, str) and cell.lstrip().startswith('["') else cell
            images = tuple(listed) if isinstance(listed, list) else (listed,)
            if any(isinstance(each, dict) for each in images):
                names = [each.get("path") if isinstance(each, dict) else each for each in images]
                own[key] = names if isinstance(listed, list) else names[0]
            draft.used.append(key)
            draft.images = images
            draft.image_column = next((field for field in self.fields if folded(field) == folded(key)), key)
            return

    def _take_prompt(self, draft: Draft) -> Json:
        """Return the part of the payload that holds the prompt, and leave the prompt's column out of the output."""
        if self.prompt is not None:
            return self._fields(draft) | {"inputs": self.prompt}
        if self.template is not None:
            return {"inputs": _PLACE.sub(lambda place: place[1] or _as_text(draft, place[2]), self.template)}
        payload: Json = {}
        field = self.column or "inputs"
        for name in self.names:
            # If the row also has `messages` or `inputs`, its `prompt` column is only data.
            if (key := draft.key(name) if self.column else draft.keys.get(name)) is None:
                continue
            if name == "prompt" and payload:
                continue
            if (value := draft.take(key)) in (None, ""):
                field = key
            elif folded(name) == "messages":
                payload["messages"] = _decoded(value, "messages") if draft.tabular else value
            else:
                payload["inputs"] = value
        if payload:
            return self._fields_beside_prompt(draft) | payload
        if self._takes_fields and (fields := self._fields(draft)):
            return {"inputs": fields}
        raise InputError(field, "is missing or empty in this row. Give it a prompt.")

    def _fields(self, draft: Draft, names: Iterable[str] | None = None) -> Json:
        """Return the row's values for the fields of `prompt_template`, or for those of them in `names`."""
        return {name: draft.use(name) for name in (self.fields if names is None else names) if draft.key(name)}

    def _fields_beside_prompt(self, draft: Draft) -> Json:
        """Return the fields that the prompt itself does not fill. It fills {input}, or else a template's only field."""
        return self._fields(draft, [name for name in self.fields if name != INPUT]) if len(self.fields) > 1 else {}


def _openai_batch_row(number: int, fields: Json, keys: Mapping[str, str], fault: str | None) -> Row:
    draft = Draft(dict(fields), keys, tabular=False)
    names = (*OPENAI_BATCH.prompts, "url", "method")
    body, url, method = (draft.take(key) if (key := draft.key(name)) else None for name in names)
    draft.use("custom_id")
    try:
        if not isinstance(body := _decoded(body, "body"), dict):
            raise InputError("body", f"should be a request, as in the file's other rows; got {brief(body)}.")
        if method not in (None, "POST"):
            raise InputError("method", f"should be POST; got {brief(method)}.")
    except InputError as error:
        body, fault = {}, fault or str(error)
    return Row(number, draft.own, body, fault, used=tuple(draft.used), url=str(url))


def _adapter(cell: object) -> object:
    """Return the adapter that a cell names. An integer becomes text, as a table may hold 7 for "7"."""
    return str(cell).strip() if type(cell) in (str, int) else cell


def _named_adapter(fields: Json, keys: Mapping[str, str]) -> object:
    """Return the adapter that a record names in its own column or among its parameters, if it names one."""
    name = fields[keys[ADAPTER]] if ADAPTER in keys else None
    if name in (None, "") and "parameters" in keys:
        with suppress(InputError):  # the row is refused for that later
            parameters = _decoded(fields[keys["parameters"]], "parameters")
            return parameters.get(ADAPTER) if isinstance(parameters, Mapping) else None
    return _adapter(name)


def _take_parameters(draft: Draft) -> None:
    if key := draft.keys.get("parameters"):
        draft.payload["parameters"] = _decoded(draft.take(key), "parameters")
        return
    for name, value in draft.own.items():
        if isinstance(value, dict) and _resembles_parameters(name[:60]):
            raise InputError(name[:60], "is not a part of the payload. Did you mean parameters?")


@lru_cache(maxsize=256)
def _resembles_parameters(name: str) -> bool:
    return SequenceMatcher(None, folded(name), "parameters").ratio() > 0.74


def _as_text(draft: Draft, name: str) -> str:
    if (value := draft.use(name)) is None:
        raise InputError(name, "is missing in this row, and --template needs it.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _decoded(value: object, field: str) -> Any:
    """Parse a cell that holds JSON text. A blank cell gives None, and any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    return parse_value(value, field) if value.strip() else None
