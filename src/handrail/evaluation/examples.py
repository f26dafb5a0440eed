"""A batch job's rows, each with the reply that is expected of it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from handrail.core.classifier import Classifier
from handrail.core.errors import BatchError, InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief, check_unicode
from handrail.data.chats import answer_turns
from handrail.data.layouts import CAPTURES
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import Row, find_key, folded
from handrail.data.source import Source
from handrail.evaluation.matching import cell_value, parse_structure
from handrail.evaluation.text import as_text, calls_as_text
from handrail.protocols.handler import is_batch
from handrail.protocols.messages import parse_messages
from handrail.reports.section import shorten

_USUAL_COLUMNS = ("expected", "completion")
_SHOWN_PROMPT = 2000  # characters

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Example:
    number: int
    prompt: str  # a shortened form, for the report
    expected: str | None
    fault: str | None = None
    column: str | None = None  # the column in which the row's layout has the expected reply
    ends_the_prompt: bool = False  # the expected reply was cut off the row's chat or text
    is_call: bool = False  # `expected` is a JSON list of calls of tools
    is_untyped: bool = False  # the expected object was made of CSV cells, which cannot tell 3 from "3"
    answer_columns: Sequence[str] = ()  # the columns that hold the expected reply, which hooks must not see
    as_stored: str | None = None  # the expected reply with the data set's numbers, if `expected` has their names
    missing_label: str | None = None  # what the row lacks, if it has no expected reply and is excused for that

    @property
    def is_scored(self) -> bool:
        return self.missing_label is None


class _MissingLabelError(InputError):
    """A row has no expected reply, as opposed to one that cannot be read."""


def read_examples(source: Source, columns: Sequence[str], limit: int | None, compares: bool) -> list[Example]:
    """Read each row's expected reply from `columns`. Several columns are the fields of one JSON object.

    With none, the reply is in a column with one of the usual names, or else it is the answer in the row's layout.
    A row without one counts as wrong, except in captured traffic, and in a file with no labels at all on which the
    evaluation `compares` models. Such rows are not scored, and are left out if there is nothing to compare.
    """
    if source.mapping.is_openai_batch:
        raise BatchError(f"{source.data} is an OpenAI Batch file, which has no expected replies. Use `handrail batch`.")
    examples = list(map(_reader(source, columns), islice(_without_answers(source).rows_as_written(), limit)))
    columns = examples[0].answer_columns
    found = [find_key(dict.fromkeys(source.names), name) for name in columns] or [each.column for each in examples]
    logger.info("%s", source.describe(list(dict.fromkeys(filter(None, found)))))
    listed = ", ".join(map(brief, source.own_names[:20]))
    fix = "" if columns else f" Give --expected COLUMN{listed and f', one of {listed}'}"
    labelled = [each for each in examples if each.is_scored]
    if compares and not (labelled or columns):
        logger.warning("%s has no expected replies, so the models are compared and not scored.", source.data)
        return examples
    if not (labelled and is_traffic(source)):
        examples = list(map(_with_label_required, examples))
    elif not compares:
        logger.info("Only the rows with an expected reply are answered: %d of %d.", len(labelled), len(examples))
        examples = labelled
    faulty = [example for example in examples if example.fault and example.is_scored]
    if len(faulty) == len(examples):
        fix += fix and ("." if labelled else ", or --against OTHER to compare two models without labels.")
        raise BatchError(f"{source.data} has no row that can be scored. In the first, {faulty[0].fault}{fix}")
    if faulty:
        first = f"The first is row {faulty[0].number:,}: {faulty[0].fault}"
        logger.warning("%s: %d of the rows cannot be scored, and count as wrong. %s", source.data, len(faulty), first)
    return examples


def is_traffic(source: Source) -> bool:
    """Return whether the rows are captured requests, which have a label only where somebody corrected the reply."""
    return source.layout == CAPTURES.name


def example_reader(source: Source, columns: Sequence[str]) -> Callable[[Row], Example]:
    """Return a function that gives a row's example, which has a fault if it has no label."""
    read = _reader(source, columns)
    return lambda row: _with_label_required(read(row))


def _with_label_required(example: Example) -> Example:
    return replace(example, fault=example.fault or example.missing_label, missing_label=None)


def _reader(source: Source, columns: Sequence[str]) -> Callable[[Row], Example]:
    if not source.count:
        raise BatchError(f"{source.data} has no rows.")
    found = _expected_columns(source, columns)
    # A classifier's head has its own names for the numbers.
    labels = {} if source.mapping.classifies else source.data.label_names()
    return lambda row: replace(_named(row, found, source.is_untyped, labels), answer_columns=found)


def questions(source: Source, examples: list[Example]) -> Iterator[Row]:
    """Yield the rows to send to a model, each without the answer that it ends with.

    A classifier may be judging that answer, so it keeps the answer unless that is the expected reply.
    """
    if any(example.ends_the_prompt for example in examples):
        source = _without_answers(source)
    for example, row in with_rows(examples, source):
        row = source.images.attach(row) if source.images else row
        yield replace(row, fault=row.fault or example.fault, withheld=example.answer_columns)


def with_rows(examples: list[Example], source: Source) -> Iterator[tuple[Example, Row]]:
    """Yield each example with the row that it was read from, whose images are not read."""
    by_number = {example.number: example for example in examples}
    rows = islice(source.rows_as_written(), examples[-1].number)
    return ((by_number[row.number], row) for row in rows if row.number in by_number)


def _without_answers(source: Source) -> Source:
    return replace(source, mapping=replace(source.mapping, classifies=False))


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
    """Check the columns that were asked for, and return each once. An empty list stands for the row's own answer."""
    mapping, names = source.mapping, dict.fromkeys(source.own_names)
    if not columns:
        return [name for name in _USUAL_COLUMNS if find_key(names, name)][:1]
    columns = list({find_key(names, column) or folded(column): column for column in columns}.values())
    in_prompt = {*map(folded, (*mapping.fields, *(mapping.names if mapping.template else ())))}
    for column in columns:
        is_missing = find_key(names, column) is None
        is_prompt = is_missing and folded(column) in map(folded, (*mapping.names, *source.used_names))
        if is_prompt and len(columns) == 1:
            return []
        if is_prompt or folded(column) in in_prompt:
            raise BatchError(
                f"The column {brief(column)} is both expected and a part of the prompt. Leave it out of one of them."
            )
        if is_missing:
            raise BatchError(f"{source.data} {ColumnMapping(column).misfit(names)}")
    return columns


def _named(row: Row, columns: Sequence[str], is_csv: bool, labels: Mapping[str, Sequence[str]]) -> Example:
    """Return a row's example, with names in place of the numbers in the columns that `labels` describes."""
    stored = _example(row, columns, is_csv)
    if not labels:
        return stored
    own = {column: _label_name(cell, labels.get(column, ())) for column, cell in row.own.items()}
    named = _example(replace(row, own=own), columns, is_csv)
    return stored if named == stored else replace(named, as_stored=stored.expected)


def _label_name(cell: object, names: Sequence[str]) -> object:
    if isinstance(cell, list) and names:
        return [_label_name(each, names) for each in cell]
    return names[cell] if type(cell) is int and 0 <= cell < len(names) else cell


def _example(row: Row, columns: Sequence[str], is_csv: bool) -> Example:
    prompt, fault = shown_prompt(row), row.fault
    if not fault and is_batch(row.payload.get("inputs")):
        fault = "inputs: is a list of prompts. Give each its own row."
    try:
        if len(columns) > 1:
            expected = check_unicode(_object_text(row.own, columns, is_csv))
            return Example(row.number, prompt, expected, fault, is_untyped=is_csv)
        column = columns[0] if columns else row.answer_column
        value = row.own.get(find_key(row.own, column) or column) if column else row.answer
        expected, is_call = _expected_reply(value, column, row, is_csv)
        return Example(row.number, prompt, check_unicode(expected), fault, column, not column, is_call)
    except _MissingLabelError as error:
        return Example(row.number, prompt, None, fault, missing_label=str(error))
    except ValueError as error:
        problem = str(error) if isinstance(error, InputError) else f"the expected text {error}."
        return Example(row.number, prompt, None, fault or problem)


def _expected_reply(value: object, column: str | None, row: Row, is_csv: bool) -> tuple[str, bool]:
    """Return the reply that a cell or a chat's last turn holds, as text, and whether it is a list of calls.

    Raise InputError if it is missing. A blank CSV cell counts as missing, because CSV cannot tell the two apart.
    """
    if column and (value is None or (is_csv and not str(value).strip())):
        raise _MissingLabelError(column, "is missing or empty in this row. Give it the expected reply.")
    field = column or "messages"
    if value is None:
        raise _MissingLabelError(field, "no chat ends with an assistant's turn, which would be the expected reply.")
    turns = answer_turns(value, field) if column else [value] if isinstance(value, dict) else []
    if not turns:
        return as_text(value), False
    messages = parse_messages(turns, field)
    if "tool_calls" not in messages[0]:
        return messages[-1]["content"], False
    if not row.tool_options:
        raise InputError(field, "ends with a call of a tool, and the row offers none. Give it a column `tools`.")
    calls = [call["function"] for call in messages[0]["tool_calls"]]
    return calls_as_text((call["name"], call["arguments"]) for call in calls), True


def _object_text(own: Json, columns: Sequence[str], is_csv: bool) -> str:
    """Return the JSON text of an object with a key for each of `columns`. An empty or missing cell becomes null."""
    cells = {column: own.get(find_key(own, column) or column) for column in columns}
    fields = {name: cell_value(cell or "") for name, cell in cells.items()} if is_csv else cells
    if all(value is None for value in fields.values()):
        problem = "are all missing or empty in this row. Give it the expected reply."
        raise _MissingLabelError(", ".join(columns), problem)
    return as_text(fields)


def shown_prompt(row: Row) -> str:
    """Return a row's images and question, shortened for the report."""
    images = "".join(f"[{each if isinstance(each, str) and len(each) < 200 else 'image'}] " for each in row.images)
    return shorten(images + _shown(row.payload.get("messages") or row.payload.get("inputs") or ""), _SHOWN_PROMPT)


def _shown(prompt: object) -> str:
    """Return the text that the report shows for a prompt. For a chat, that is its last turn."""
    match prompt:
        case [*_, {"content": content} | {"value": content}]:
            parts = content if isinstance(content, list) else [content]
            return " ".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in parts)
    return as_text(prompt)
