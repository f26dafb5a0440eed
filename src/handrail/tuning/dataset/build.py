"""The steps of `handrail dataset`. The model's weights are loaded only if a handler's hooks must run."""

import json
import logging
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from handrail.checkpoint.checkpoint import Checkpoint, NamedAdapter
from handrail.core.errors import BatchError, InputError
from handrail.core.prompt import Chat, Message, Prompt, Text
from handrail.data.capture_rows import CAPTURED_REPLY, ENDING, RATING, REQUEST, is_whole_reply
from handrail.data.chats import answer_turns
from handrail.data.dataset import open_dataset
from handrail.data.layouts import CAPTURES
from handrail.data.mapping import ColumnMapping
from handrail.data.rows import Row
from handrail.data.source import Source
from handrail.evaluation.own_prompts import find_own_prompts
from handrail.handler.file import warn_if_unused
from handrail.handler.opening import ModelWithHandler
from handrail.prompts.turns import as_chat
from handrail.protocols.messages import parse_messages
from handrail.service.assembly import start
from handrail.tuning.dataset.questions import Question, QuestionReader
from handrail.tuning.dataset.store import RowStore, Trust
from handrail.tuning.dataset.trl_rows import TrlRows, UnfitError
from handrail.tuning.progress import Progress

_FIRST_ROWS = 500
_REFUSED = "unreadable, or refused by this model"
_BAD = "rated bad, with no correction"

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class DatasetOptions:
    model: str
    captures: str
    out: Path
    flags: Mapping[str, Any] = field(default_factory=dict)
    exclude: Sequence[str] = ()  # data sets whose questions are left out
    exclude_mapping: ColumnMapping = field(default_factory=ColumnMapping)
    add: Sequence[str] = ()  # earlier training rows
    keeps_unrated: bool = False
    handler: Path | None = None


@dataclass(frozen=True, slots=True)
class DatasetResult:
    written: Counter[Trust]
    left_out: list[str]  # a sentence for each reason, with its count
    are_chats: bool


def build_dataset(options: DatasetOptions, progress: Progress) -> DatasetResult:
    """Write the training rows, or raise BatchError and write nothing."""
    _check_out(options.out)
    opening = ModelWithHandler(options.model, options.flags, options.handler)
    checkpoint = opening.open_checkpoint()
    if checkpoint.classifier:
        raise BatchError(f"{checkpoint.name} is a classifier. `handrail batch` lists captures with their corrections.")
    adapters = {name: each.settings for name, each in checkpoint.adapters.items()}
    captures = _survey(options.captures, ColumnMapping().for_model(checkpoint.settings, adapters, False))
    if captures.layout != CAPTURES.name:
        raise BatchError(f"{options.captures} holds no captures. Give the folder that the server wrote them to.")
    adapter_id, version = _version(checkpoint, captures)
    tests = [_survey(name, options.exclude_mapping.for_model(version.settings, {}, False)) for name in options.exclude]
    added = [_survey(name, ColumnMapping().for_model(version.settings, {}, False)) for name in options.add]
    with ExitStack() as stack:
        hooked = None
        if options.handler:
            hooked = stack.enter_context(closing(opening.with_hooks(start(checkpoint.download()))))
            if hooked.custom:
                raise BatchError(f"{options.handler} makes its prompts in its own __call__. Move that to preprocess.")
        else:
            warn_if_unused(options.model)
        rows = TrlRows(version.tokenizer, version.settings, version.eos_token_ids)
        try:
            store = stack.enter_context(closing(RowStore()))
            builder = _Builder(QuestionReader(version.settings, rows, hooked), store, adapter_id, progress)
            for source in tests:
                builder.exclude(source)
            for source in added:
                builder.add_training_rows(source)
            builder.add_captures(captures, options.keeps_unrated)
            return builder.write(options.out)
        except (OSError, sqlite3.Error) as error:
            raise BatchError(f"{options.out} cannot be written: {error}. It also needs room in TMPDIR.") from None


def _check_out(out: Path) -> None:
    if out.suffix.lower() != ".jsonl":
        raise BatchError(f"{out} will be JSON Lines. End its name in .jsonl.")
    if out.exists():
        raise BatchError(f"{out} exists already. Give a new name, or move it away.")
    if not out.parent.is_dir():
        raise BatchError(f"{out.parent} is not a folder. Make it first.")


def _survey(name: str, mapping: ColumnMapping) -> Source:
    if not (data := open_dataset(name, mapping)).files:
        raise BatchError(f"{name} is a folder of images. Give captures, or a file of rows.")
    return Source.survey(data, mapping)


def _version(checkpoint: Checkpoint, captures: Source) -> tuple[str | None, Checkpoint | NamedAdapter]:
    """Return the named adapter that answered the captures, with its name, or else the model itself."""
    if not captures.adapter_ids:
        return None, checkpoint
    name, *others = {row.adapter_id for row in captures.rows_as_written()}
    if others or name is None:
        raise BatchError(f"{captures.data} has the replies of several adapters. Name one after a colon.")
    return name, checkpoint.adapters[name]


class _Builder:
    """Passes rows to the store, and counts those that it leaves out. Call `exclude` before anything is added."""

    def __init__(self, reader: QuestionReader, store: RowStore, adapter_id: str | None, progress: Progress) -> None:
        self._reader, self._store, self._adapter_id, self._progress = reader, store, adapter_id, progress
        self._excluded: set[bytes] = set()
        self._left_out = Counter[str]()
        self._first_refusal = ""

    def exclude(self, source: Source) -> None:
        """Note each question of a test file, both as it is written and as a caller would send it."""
        own, unread, first = find_own_prompts(source, False, _FIRST_ROWS), 0, ""
        for row in self._rows(source):
            try:
                for form in (own.as_caller(row, source.mapping.fields), row) if own else (row,):
                    self._excluded.update(*map(self._reader.keys, self._reader.read(form)))
            except InputError as error:
                unread, first = unread + 1, first or f"The first is row {row.number:,}: {_cause(error)}"
        if unread == source.count:
            raise BatchError(f"{source.data} has no row that can be read, so nothing would be left out. {first}")
        if unread:
            logger.warning("%s: %d of the rows cannot be read, and leave nothing out. %s", source.data, unread, first)

    def add_training_rows(self, source: Source) -> None:
        """Add a row for each reply that training learnt. Any markup makes way for that of the model's settings."""
        if source.layout == CAPTURES.name:
            raise BatchError(f"--add is for training rows, and {source.data} holds captures. Put all in one folder.")
        found = find_own_prompts(source, self._reader.settings.prompt_format == "raw", _FIRST_ROWS)
        own = replace(found, system_prompts=())
        for row in self._rows(source):
            with self._counting(source, row):
                if row.answer is None and not row.fault:
                    raise UnfitError("added without a reply")
                question = self._question(own.as_caller(row, source.mapping.fields))
                for prompt, reply in _exchanges(question.prompt, _turns(row.answer), row.answer_column is None):
                    if prompt != question.prompt:
                        self._check_not_excluded(Question(prompt, prompt))
                    self._add(prompt, reply, Trust.ADDED)

    def add_captures(self, source: Source, keeps_unrated: bool) -> None:
        for row in self._rows(source):
            with self._counting(source, row):
                rating, is_corrected = row.own.get(RATING), row.answer is not None
                if not (is_corrected or rating or keeps_unrated):
                    raise UnfitError("without a rating or a correction, which --unrated would keep")
                if not row.fault and "payload" in row.own[REQUEST]:
                    raise UnfitError("answered by a handler's own __call__, whose prompts are not known")
                prompt = self._question(row).prompt
                if is_corrected:
                    self._add(prompt, _turns(row.answer)[0], Trust.CORRECTED)
                    continue
                reply = _turns(row.own[CAPTURED_REPLY], is_literal=True)[0]
                if rating not in (None, "good"):
                    self._store.add_wrong(self._reader.rows.row(prompt, reply)[1], reply)
                    raise UnfitError(_BAD)
                if not is_whole_reply(row.own[ENDING]):
                    raise UnfitError("with a reply that was cut off, or that postprocess rewrote")
                self._add(prompt, reply, Trust.GOOD if rating else Trust.UNRATED)

    def write(self, out: Path) -> DatasetResult:
        self._left_out[_BAD] += self._store.delete_wrong()
        if not self._store.count:
            raise BatchError(f"No row is left to train on. Left out: {' '.join(self._sentences())}")
        written = self._store.write(out)
        self._left_out["with the same prompt as a row that was kept"] = self._store.count - written.total()
        return DatasetResult(written, self._sentences(), self._reader.rows.are_chats)

    def _rows(self, source: Source) -> Iterator[Row]:
        named = {"adapter_id": self._adapter_id} if self._adapter_id else {}
        for row in source.rows_as_written():
            yield replace(row, payload=row.payload | named)
            self._progress(f"Reading {source.data}", row.number, source.count)

    def _question(self, row: Row) -> Question:
        question, *others = self._reader.read(row)
        if others:
            raise InputError("inputs", "is a list of prompts. Give each its own row.")
        self._check_not_excluded(question)
        return question

    def _check_not_excluded(self, question: Question) -> None:
        if self._excluded and not self._excluded.isdisjoint(self._reader.keys(question)):
            raise UnfitError("in --exclude")

    def _add(self, prompt: Prompt, reply: Message, trust: Trust) -> None:
        row, served = self._reader.rows.row(prompt, reply)
        self._store.add(served, reply, trust, row)

    @contextmanager
    def _counting(self, source: Source, row: Row) -> Iterator[None]:
        try:
            yield
        except UnfitError as error:
            self._left_out[str(error)] += 1
        except InputError as error:
            self._left_out[_REFUSED] += 1
            place = f"row {row.number:,} of {source.data}"
            self._first_refusal = self._first_refusal or f" The first is {place}: {_cause(error)}"

    def _sentences(self) -> list[str]:
        counted = (+self._left_out).most_common()
        return [f"{count:,} {why}.{self._first_refusal if why == _REFUSED else ''}" for why, count in counted]


def _cause(error: InputError) -> str:
    return str(error).removeprefix("row: ")


def _turns(answer: object, is_literal: bool = False) -> tuple[Message, ...]:
    """Return the turns of an answer, which may be text, JSON, a turn or a chat. Text that `is_literal` stays text."""
    turns = [] if is_literal and isinstance(answer, str) else answer_turns(answer, "reply")
    text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    return parse_messages(turns or [{"role": "assistant", "content": text}], "reply")


def _exchanges(prompt: Prompt, answer: Sequence[Message], learns_all: bool) -> Iterator[tuple[Prompt, Message]]:
    """Yield each assistant's turn of the answer with all that precedes it. With `learns_all`, so for the prompt's."""
    if not isinstance(prompt, Chat) and not (isinstance(prompt, Text) and len(answer) > 1):
        yield prompt, answer[0]
        return
    chat = prompt if isinstance(prompt, Chat) else as_chat(prompt)
    turns = (*chat.messages, *answer)
    for at in range(1 if learns_all else len(chat.messages), len(turns)):
        if turns[at]["role"] == "assistant" and turns[at - 1]["role"] not in ("assistant", "system"):
            yield replace(chat, messages=turns[:at]), turns[at]
