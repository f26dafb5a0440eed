"""A batch job's rows, each with the reply that is expected of it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from handrail.core.classifier import Classifier
from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief, check_unicode
from handrail.data.rows import ColumnMapping, Row, find_key, folded
from handrail.data.source import Source
from handrail.evaluation.matching import cell_value, parse_structure
from handrail.evaluation.text import as_text, shorten
from handrail.protocols.handler import is_batch
from handrail.protocols.messages import parse_messages

_USUAL_COLUMNS = ("expected", "completion")
_ASSISTANT_ROLES = ("assistant", "gpt", "model", "bot")
_SHOWN_PROMPT = 2000  # characters

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Example:
    number: int
    prompt: str  # a shortened form, for the report
    expected: str | None
    fault: str | None = None
    is_last_turn: bool = False  # the expected reply is the last turn of the row's chat
    is_untyped: bool = False  # the expected object was made of CSV cells, which cannot tell 3 from "3"


def read_examples(source: Source, columns: Sequence[str], limit: int | None) -> list[Example]:
    """Read each row's expected reply from `columns`. Several columns are the fields of one JSON object.

    With none, the reply is in a column with one of the usual names, or else it is a chat's last turn.
    """
    if not source.count:
        raise BatchError(f"{source.path} has no rows.")
    columns = _expected_columns(source, columns)
    examples = [_example(row, columns, source.kind == "csv") for row in islice(source.rows_as_written(), limit)]
    faulty = [example for example in examples if example.fault]
    if len(faulty) == len(examples):
        listed = ", ".join(map(brief, source.own_names[:20]))
        fix = "" if columns else f" Give --expected COLUMN{listed and f', one of {listed}'}."
        raise BatchError(f"{source.path} has no row that can be scored. In the first, {faulty[0].fault}{fix}")
    if faulty:
        first = f"The first is row {faulty[0].number:,}: {faulty[0].fault}"
        logger.warning("%s: %d of the rows cannot be scored, and count as wrong. %s", source.path, len(faulty), first)
    if "tools" in source.own_names:
        logger.warning("%s: the column tools is data, and is not shown to the model.", source.path)
    return examples


def questions(source: Source, examples: list[Example], classifies: bool) -> Iterator[Row]:
    """Yield the rows to send to a model, each without the final assistant turn of its chat.

    A classifier may be judging that turn, so it keeps the turn unless that is the expected reply.
    """
    for example, row in zip(examples, source.rows(), strict=False):
        payload = row.payload if classifies and not example.is_last_turn else _split_answer(row.payload)[0]
        yield replace(row, payload=payload, fault=row.fault or example.fault)


def with_head_labels(examples: list[Example], classifier: Classifier) -> list[Example]:
    """Return the examples with each expected value respelt as the classifier's label names.

    Datasets often give a label's number. For a multi-label (sigmoid) head, the value becomes a sorted JSON list of
    names.
    """
    labels = classifier.labels
    if len(labels) == 1:
        raise BatchError("This model gives one score and no label, so it has no accuracy. Use `handrail batch`.")
    names = {f"{index}{end}": label for index, label in enumerate(labels) for end in ("", ".0")}
    names |= {label: label for label in labels}

    def named(text: str) -> str:
        if classifier.function_to_apply != "sigmoid":
            return names.get(text.strip(), text)
        parsed = parse_structure(text)
        values = parsed if isinstance(parsed, list) else [text.strip()]
        if isinstance(parsed, dict) and all(value in (0, 1) for value in parsed.values()):  # a column for each label
            values = [find_key(names, name) or name for name, value in parsed.items() if value]
        elif len(values) == len(labels) and all(value in (0, 1) for value in values):
            values = [label for label, value in zip(labels, values, strict=True) if value]
        return as_text(sorted({names.get(str(value), str(value)) for value in values}))

    return [each if each.expected is None else replace(each, expected=named(each.expected)) for each in examples]


def _expected_columns(source: Source, columns: Sequence[str]) -> list[str]:
    """Check the columns that were asked for, and return each once. An empty list stands for a chat's last turn."""
    mapping, names = source.mapping, dict.fromkeys(source.own_names)
    if not columns:
        return [name for name in _USUAL_COLUMNS if find_key(names, name)][:1]
    columns = list({find_key(names, column) or folded(column): column for column in columns}.values())
    in_prompt = {*map(folded, (*mapping.fields, *(mapping.names if mapping.template else ())))}
    for column in columns:
        is_missing = find_key(names, column) is None
        is_prompt = is_missing and folded(column) in map(folded, mapping.names)
        if is_prompt and len(columns) == 1:
            return []
        if is_prompt or folded(column) in in_prompt:
            raise BatchError(
                f"The column {brief(column)} is both expected and a part of the prompt. Leave it out of one of them."
            )
        if is_missing:
            raise BatchError(f"{source.path} {ColumnMapping(column).misfit(names)}")
    return columns


def _example(row: Row, columns: Sequence[str], is_csv: bool) -> Example:
    payload, turn = _split_answer(row.payload)
    images = "".join(f"[{each if isinstance(each, str) and len(each) < 200 else 'image'}] " for each in row.images)
    prompt = shorten(images + _shown(payload.get("messages") or payload.get("inputs") or ""), _SHOWN_PROMPT)
    try:
        if not row.fault and is_batch(payload.get("inputs")):
            raise InputError("inputs", "is a list of prompts. Give each its own row.")
        if len(columns) > 1:
            expected = _object_text(row.own, columns, is_csv)
        else:
            expected = _cell_text(row.own, columns[0], is_csv) if columns else _turn_text(turn, "messages")
        is_untyped = is_csv and len(columns) > 1
        return Example(row.number, prompt, check_unicode(expected), row.fault, not columns, is_untyped)
    except ValueError as error:
        fault = str(error) if isinstance(error, InputError) else f"the expected text {error}."
        return Example(row.number, prompt, None, row.fault or fault)


def _split_answer(payload: Json) -> tuple[Json, Json | None]:
    """Return the payload without its chat's final assistant turn, and that turn, or None if there is none."""
    key = "messages" if "messages" in payload else "inputs"
    chat = payload.get(key)
    if isinstance(chat, list) and len(chat) > 1 and _is_answer(chat[-1]):
        return payload | {key: chat[:-1]}, chat[-1]
    return payload, None


def _is_answer(turn: object) -> bool:
    return isinstance(turn, dict) and str(turn.get("role") or turn.get("from")).lower() in _ASSISTANT_ROLES


def _cell_text(own: Json, column: str, is_csv: bool) -> str:
    """Return the expected reply in a row's `column`, as text.

    Raise InputError if it is missing. A blank CSV cell counts as missing, because CSV cannot tell the two apart.
    """
    value = own.get(find_key(own, column) or column)
    if value is None or (is_csv and not value.strip()):
        raise InputError(column, "is missing or empty in this row. Give it the expected reply.")
    turns = parse_structure(value) if is_csv else value
    if isinstance(turns, list) and turns and _is_answer(turns[-1]):  # TRL's conversational completion
        return _turn_text(turns[-1], column)
    return as_text(value)


def _object_text(own: Json, columns: Sequence[str], is_csv: bool) -> str:
    """Return the JSON text of an object with a key for each of `columns`. An empty or missing cell becomes null."""
    cells = {column: own.get(find_key(own, column) or column) for column in columns}
    fields = {name: cell_value(cell or "") for name, cell in cells.items()} if is_csv else cells
    if all(value is None for value in fields.values()):
        raise InputError(", ".join(columns), "are all missing or empty in this row. Give it the expected reply.")
    return as_text(fields)


def _turn_text(turn: Json | None, field: str) -> str:
    if turn is None:
        raise InputError(field, "no chat ends with an assistant's turn, which would be the expected reply.")
    [message] = parse_messages([turn], field)
    if "tool_calls" in message:
        raise InputError(field, "ends with a call of a tool, and only text can be compared.")
    return message["content"]


def _shown(prompt: object) -> str:
    """Return the text that the report shows for a prompt. For a chat, that is its last turn."""
    match prompt:
        case [*_, {"content": content} | {"value": content}]:
            parts = content if isinstance(content, list) else [content]
            return " ".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in parts)
    return as_text(prompt)
