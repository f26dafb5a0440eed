"""Joins the replies in capture files with their feedback, into one file of rows that reads like any other.

That file is a private, temporary copy, so a running server may go on writing and deleting captures during a job.
"""

import json
import logging
import sqlite3
import tempfile
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path

from handrail.capture.records import FEEDBACK, FORMAT_KEY, FORMAT_VERSION, REPLY, json_line, reply_turn
from handrail.core.errors import BatchError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.capture_rows import CAPTURED_REPLY, CORRECTION, ENDING, RATING, REQUEST
from handrail.data.files.base import DataFile, Records
from handrail.data.files.json_files import read_json, read_json_lines
from handrail.data.files.kinds import kind_by_name, open_file
from handrail.data.files.text import MAX_ROW, read_lines
from handrail.data.rows import plain
from handrail.data.splits import choose_split

ALL_MODELS = "all"
_FIRST_RECORDS = 3  # a file is one of captures if one of these is a capture's record
_CLOCK_SKEW = 60  # seconds by which feedback may seem to precede its reply, if another server took it

_TABLES = """
CREATE TABLE replies (id, number, time, model, row, UNIQUE (id, number, time) ON CONFLICT IGNORE);
CREATE TABLE feedback (id, number, time, rating, correction, reply);
"""
# Callers may choose their ids, and use one again. Feedback is about the last reply before it that had its id.
_MATCH = f"""
UPDATE feedback SET reply = coalesce(
    (SELECT rowid FROM replies r WHERE (r.id, r.number) = (feedback.id, feedback.number) AND r.time <= feedback.time
     ORDER BY r.time DESC),
    (SELECT rowid FROM replies r WHERE (r.id, r.number) = (feedback.id, feedback.number)
     AND r.time <= feedback.time + {_CLOCK_SKEW} ORDER BY r.time));
CREATE INDEX by_reply ON feedback (reply, time);
CREATE INDEX in_order ON replies (time, id, number);
"""
_LATEST = "(SELECT {0} FROM feedback WHERE reply = r.rowid AND {0} NOT NULL ORDER BY time DESC, rowid DESC)".format
_ROWS = f"SELECT model, row, {_LATEST('rating')}, {_LATEST('correction')} FROM replies r ORDER BY time, id, number"

# What reading a record may raise, as a redacting hook or an editor may have left anything in it.
_MALFORMED = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
    sqlite3.ProgrammingError,
)
_LEFT_OUT = {
    "damaged": "%s: records left out as they are damaged: %d.",
    "no text": "%s: requests left out as they are token ids, or ask for no reply: %d.",
    "unmatched": "%s: feedback left out as its request is not among these captures: %d.",
}

logger = logging.getLogger(__name__)


class _TemporaryPath:
    """Names a new private file, which is deleted with this object."""

    def __init__(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="handrail-captures-", suffix=".jsonl", delete=False) as file:
            self.path = Path(file.name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)


def is_capture(file: DataFile) -> bool:
    """Return whether a file holds captures, whatever its name is."""
    first = islice(_records(file), _FIRST_RECORDS) if file.kind in ("jsonl", "json") else ()
    return any(FORMAT_KEY in fields for fields, _ in first)


def find_captures(folder: Path) -> list[DataFile]:
    """Return the capture files in a folder, with any that a server has only just begun."""
    files = []
    for path in sorted(path for path in folder.iterdir() if kind_by_name(path.name) == "jsonl"):
        is_named_so = path.name.startswith("capture-")
        try:
            file = open_file(str(path), path)
            if is_capture(file) or (is_named_so and not any(fields for fields, _ in _records(file))):
                files.append(file)
        except BatchError:
            if is_named_so and path.exists():
                raise
    return files


def join_captures(name: str, files: Sequence[DataFile], model: str | None) -> DataFile:
    """Return a file with a row for each reply that a caller got from `model`, oldest first, with its latest feedback.

    `model` may be None if only one has answered. Raise BatchError if it is unclear, or if there is no reply.
    """
    left_out, rows = Counter[str](), _TemporaryPath()
    try:
        # A database without a name is SQLite's own temporary file, so memory does not grow with the captures.
        with closing(sqlite3.connect("")) as db, rows.path.open("wb") as stream:
            db.executescript(_TABLES)
            for file in files:
                _load(db, file, left_out)
            db.executescript(_MATCH)
            [left_out["unmatched"]] = db.execute("SELECT count(*) FROM feedback WHERE reply IS NULL").fetchone()
            stream.writelines(_lines(db, _choose_model(db, name, model), left_out))
    except (OSError, sqlite3.Error) as error:
        fix = "Free some room there, or name another folder in TMPDIR."
        raise BatchError(f"{name} cannot be copied to {rows.path.parent} for reading: {error}. {fix}") from None
    finally:
        for reason, count in (+left_out).items():
            logger.warning(_LEFT_OUT[reason], name, count)
    return DataFile(name, rows.path, "jsonl", owner=rows)


def _records(file: DataFile) -> Records:
    return read_json(file) if file.kind == "json" else read_json_lines(file)


def _load(db: sqlite3.Connection, file: DataFile, left_out: Counter[str]) -> None:
    is_cut = False  # a crash, or a write that is under way, may leave part of a line at the end of a file
    try:
        for record, fault in _records(file):
            left_out["damaged"] += is_cut
            if not (is_cut := bool(fault)) and (reason := _insert(db, file, record)):
                left_out[reason] += 1
        left_out["damaged"] += is_cut and _ends_a_line(file)
    except BatchError:
        if file.path.exists():  # otherwise the server has deleted it since it was listed
            raise


def _ends_a_line(file: DataFile) -> bool:
    return "".join(deque(read_lines(file), maxlen=1)).endswith("\n")


def _insert(db: sqlite3.Connection, file: DataFile, record: Json) -> str | None:
    """Store a record unless it is of a shadow reply. Return why it is of no use, if it is not."""
    if isinstance(version := record.get(FORMAT_KEY), int) and version > FORMAT_VERSION:
        reads = f"and this Handrail reads {FORMAT_VERSION}"
        raise BatchError(f"{file} has captures of format {brief(version)}, {reads}. Upgrade Handrail.")
    with suppress(*_MALFORMED):
        key = record["id"], record["index"], datetime.fromisoformat(record["time"]).timestamp()
        if record["type"] == FEEDBACK:
            correction = None if (value := record.get("correction")) is None else _stored(value)
            db.execute("INSERT INTO feedback VALUES (?, ?, ?, ?, ?, NULL)", (*key, record.get("rating"), correction))
            return None
        if record["type"] == REPLY and record.get("shadow"):
            return None
        request = record["request"]
        if "token_ids" in request or request.get("parameters", {}).get("max_new_tokens") == 0:
            return "no text"
        db.execute("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", (*key, str(record["model"]), _stored(_row(record))))
        return None
    return "damaged"


def _stored(value: object) -> str:
    return json.dumps(plain(value, finite=True))


def _row(record: Json) -> Json:
    reply = record["reply"]
    if "value" in reply:
        shown = reply["value"]
    elif (turn := reply_turn(reply)).keys() == {"role", "content"}:
        shown = reply["text"] or next((each["label"] for each in reply.get("labels", ())), "")
    else:
        shown = turn
    source = {key: record[key] for key in ("index", "time", "route", "model", "fingerprint")}
    ending = "rewritten" if reply.get("rewritten") else reply.get("finish_reason")
    said = {REQUEST: record["request"], CAPTURED_REPLY: shown, ENDING: ending}
    return {"request_id": record["id"], **source, **said}


def _choose_model(db: sqlite3.Connection, name: str, given: str | None) -> str | None:
    """Return the name of the model whose replies are wanted, or None for all."""
    if not (models := [model for (model,) in db.execute("SELECT DISTINCT model FROM replies ORDER BY model")]):
        raise BatchError(f"{name} has no captured request. Send the server some, and give the whole folder.")
    if given == ALL_MODELS and given not in models:
        return None
    try:
        return choose_split(name, models, given, None, "model")
    except BatchError as error:
        raise BatchError(f"{error} For all of them, write :{ALL_MODELS}.") from None


def _lines(db: sqlite3.Connection, wanted: str | None, left_out: Counter[str]) -> Iterator[bytes]:
    for model, row, rating, correction in db.execute(_ROWS):
        if wanted in (None, model):
            fields = json.loads(row) | {RATING: rating, CORRECTION: correction and json.loads(correction)}
            if len(line := json_line(fields)) <= MAX_ROW:
                yield line
            else:
                left_out["damaged"] += 1
