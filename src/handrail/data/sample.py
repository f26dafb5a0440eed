"""Reads some rows of a training set as conversations, quickly and whatever its size."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Message
from handrail.core.validation import brief
from handrail.data.capture_rows import CAPTURED_REPLY
from handrail.data.chats import answer_turns, is_chat
from handrail.data.dataset import open_dataset
from handrail.data.file_layout import with_file_layout
from handrail.data.files.base import WantedColumns
from handrail.data.image_places import place_images
from handrail.data.images import IMAGE_COLUMNS
from handrail.data.layouts import CAPTURES, TEXT, Layout
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import Row, prompt_key
from handrail.data.spread import evenly, spread_records
from handrail.protocols.images import with_images
from handrail.protocols.messages import parse_messages

_TOKEN_IDS = "input_ids"
_SPARE_ROWS = 50  # drawn beyond the count, to stand in for bad rows


@dataclass(frozen=True, slots=True)
class SampleRow:
    number: int  # counted from 1 within its file; in large JSON Lines, blank lines count too
    fields: Json  # the row as it is in the file
    # The whole conversation, with its answer and without its images. None if the row is plain text or token ids.
    messages: tuple[Message, ...] | None = None
    tools: list[Json] | None = None
    template_arguments: Json = field(default_factory=dict)
    has_images: bool = False


@dataclass(frozen=True, slots=True)
class Sample:
    layout: str  # the commonest layout's name, for people
    rows: list[SampleRow]
    skipped: int  # the bad rows among those that were drawn


def read_sample(data: str, count: int, convert: Callable[[Json], Json] | None = None) -> Sample:
    """Return up to `count` rows from all over a data set, the same ones each time.

    A JSON list, a table of text or a gzip file can only be read from the top, so a large one is sampled near its start.
    Raise BatchError if the data set cannot be opened, or if none of the rows that were drawn is usable.
    """
    mapping = ColumnMapping(image_columns=IMAGE_COLUMNS)
    wanted: WantedColumns = _TrainingColumns(mapping, convert)
    if not (dataset := open_dataset(data, wanted, for_sample=True)).files:
        raise BatchError(f"{data} is a folder of images. Give the file of rows that the model was trained on.")
    # The records are drawn first, so that a table's header is refused in words about training data.
    records = list(spread_records(dataset, wanted, count + _SPARE_ROWS))
    mapping = with_file_layout(dataset, mapping, may_guess=True)
    rows, layouts, first_fault = [], Counter[str](), None
    for file, number, (fields, fault) in records:
        try:
            if fault:
                raise InputError("row", fault.removeprefix("row: "))
            saved_as, fields = mapping.layout_of(fields), convert(fields) if convert else fields
            if layout := mapping.layout_of(fields):
                rows.append(_sample_row(mapping.row(number, fields, file.is_table), fields, layout))
            elif isinstance(fields.get(_TOKEN_IDS), list):
                rows.append(SampleRow(number, fields))
            else:
                raise InputError("row", wanted.misfit(fields))
            layouts[saved_as.name if saved_as else "the trainer's own layout" if layout else "token ids"] += 1
        except InputError as error:
            first_fault = first_fault or f"Row {number:,} {str(error).removeprefix('row: ')}"
    if not rows:
        raise BatchError(f"{data} has no usable row. {first_fault or 'It is empty. Give the training data.'}")
    return Sample(layouts.most_common(1)[0][0], evenly(rows, count), len(records) - len(rows))


@dataclass(frozen=True, slots=True)
class _TrainingColumns:
    mapping: ColumnMapping
    convert: Callable[[Json], Json] | None

    def fits(self, names: Iterable[str]) -> bool:
        return self.mapping.fits(self._converted(names))

    def fits_layout(self, names: Iterable[str]) -> bool:
        return self.mapping.fits_layout(self._converted(names))

    def _converted(self, names: Iterable[str]) -> Iterable[str]:
        try:
            return self.convert({name: name for name in names}) if self.convert else names
        except InputError:
            return ()

    def misfit(self, names: Iterable[str]) -> str:
        listed = ", ".join(map(brief, list(names)[:20])) or "none"
        known = "messages, prompt and completion, instruction and output, conversations, or text"
        return f"has the columns {listed}. Give the rows as the trainer got them, with the columns {known}."


def _as_exchange(row: Row) -> Row:
    """Return a captured request as text with some reply, from which its length can be told. It is no label."""
    if isinstance(fields := row.payload.get("inputs"), dict):
        row = replace(row, payload=row.payload | {"inputs": "\n".join(map(str, fields.values()))})
    return replace(row, answer=row.own.get(CAPTURED_REPLY)) if row.answer is None else row


def _sample_row(row: Row, fields: Json, layout: Layout) -> SampleRow:
    """Return a row as a conversation. Raise InputError if it is malformed."""
    if row.fault:
        if layout is TEXT and isinstance(fields.get(_TOKEN_IDS), list):
            return SampleRow(row.number, fields)
        if layout is TEXT and row.used:  # its markup is not that of the other rows, which is for the caller to judge
            if isinstance(fields[row.used[-1]], str) and fields[row.used[-1]]:
                return SampleRow(row.number, fields)
        elif layout is TEXT and len(fields) > 1:
            problem = "has a column text without markup, beside other columns."
            raise InputError("row", f"{problem} Give the rows as the trainer got them, each with its prompt and reply.")
        raise InputError("row", f"cannot be read: {row.fault}")
    if layout is CAPTURES:
        row = _as_exchange(row)
    prompt, parameters = row.payload.get(prompt_key(row.payload)), row.payload.get("parameters")
    parameters = row.payload | (parameters if isinstance(parameters, dict) else {})
    arguments = parameters.get("chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise InputError("row", f"has chat_template_kwargs that are no object; got {brief(arguments)}.")
    tools = (row.tool_options or row.payload).get("tools") or None
    answer, system = answer_turns(row.answer, row.answer_column or "messages"), parameters.get("system_prompt")
    if not (isinstance(prompt, str) or is_chat(prompt)):
        raise InputError("row", f"should have a string or a chat as its prompt; got {brief(prompt)}.")
    if isinstance(prompt, str) and layout.is_plain_text and not (answer or system):
        return SampleRow(row.number, fields, None, tools, arguments, bool(row.images))
    chat: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt or ())
    if system and not (is_chat(chat) and chat[0].get("role") == "system"):
        chat.insert(0, {"role": "system", "content": system})
    if not answer and row.answer not in (None, ""):
        text = row.answer if isinstance(row.answer, str) else json.dumps(row.answer, ensure_ascii=False)
        answer = [{"role": "assistant", "content": text}]
    try:
        parsed = parse_messages(place_images([*chat, *answer], (), "")[0], "messages")
    except InputError as error:
        raise InputError("row", f"cannot be read: {error}") from None
    has_images = bool(row.images) or any("images" in message for message in parsed)
    messages = tuple(with_images(message, ()) for message in parsed)
    return SampleRow(row.number, fields, messages, tools, arguments, has_images)
