"""Writes the log line of each request, and formats all of a server's lines as text or as JSON."""

import functools
import json
import logging
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from handrail.core.sampling import SamplingParams
from handrail.protocols.base import RequestModel

_PLAIN = re.compile(r"[\w./:@*\[\]-]+", re.ASCII)
_STEP = re.compile(r"\[\d{1,6}\]|\.?\w+", re.ASCII)
_MAX_PATH = 80
_OTHERS = ("uvicorn", "asyncio", "py.warnings")  # the other loggers that write in a server's process

logger = logging.getLogger(__name__)


class LogFormatter(logging.Formatter):
    """A formatter that gives every line the time, the level and the model's name, as text or as JSON."""

    def __init__(self, log_format: str, model: str) -> None:
        super().__init__()
        self.model = model
        self._as_json = log_format == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        fields: Mapping[str, Any] = getattr(record, "request_fields", {})
        if not self._as_json:
            model = "" if fields else f"model={_quoted(self.model)} "
            return f"{time} {record.levelname} {model}{super().format(record)}"
        line = {"time": time, "level": record.levelname, "model": self.model}
        return json.dumps(line | {"message": "request" if fields else super().format(record), **fields})


def configure_logs(log_format: str, model: str) -> LogFormatter:
    """Send Handrail's log to standard error in the given format, and return the formatter."""
    handler, formatter = logging.StreamHandler(), LogFormatter(log_format, model)
    handler.setFormatter(formatter)
    ours = logging.getLogger("handrail")
    ours.setLevel(ours.level or logging.INFO)
    ours.handlers, ours.propagate = [handler], False
    return formatter


def include_libraries() -> None:
    """Send the logs of uvicorn and asyncio, and Python's warnings, through Handrail's log handler.

    Call this only in Handrail's own process. In a host's process, the host configures those logs.
    """
    logging.captureWarnings(True)
    for other in map(logging.getLogger, _OTHERS):
        other.handlers, other.propagate = list(logging.getLogger("handrail").handlers), False


def log_request(level: int, model: str, method: str, path: str, fields: Mapping[str, Any]) -> None:
    """Log one request. The message itself has all the fields, so that a host's own formatter loses none."""
    words = " ".join(f"{name}={_quoted(value)}" for name, value in fields.items())
    extra = {"request_fields": {"model": model, "method": method, "path": path, **fields}}
    logger.log(level, "model=%s %s %s %s", _quoted(model), method, path, words, extra=extra)


def safe_path(path: str) -> str:
    """Return the path of an unknown route for the log, or "*" if it looks like a caller's text and not like a path."""
    return path if len(path) <= _MAX_PATH and _PLAIN.fullmatch(path) else "*"


def safe_field(field: str) -> str:
    """Return a field's path for the log, with "*" from the first name that no protocol declares.

    Such a name, for example an unknown key, is the caller's own text, which must not be logged.
    """
    kept = ""
    while (step := _STEP.match(field, len(kept))) and (step[0][0] == "[" or step[0].lstrip(".") in _field_names()):
        kept += step[0]
    return kept if kept == field else f"{kept}.*".lstrip(".")


@functools.cache
def _field_names() -> frozenset[str]:
    """Return every field name that any protocol declares."""
    return frozenset({"body", "payload", *SamplingParams.model_fields, *_declared(RequestModel)})


def _declared(model: type[RequestModel]) -> Iterator[str]:
    for each in model.__subclasses__():
        yield from (*each.model_fields, *getattr(each, "unsupported", ()), *getattr(each, "sampling_names", ()))
        yield from _declared(each)


def _quoted(value: object) -> str:
    """Return a value unchanged if it is one plain word, and otherwise as JSON, so it cannot forge a field or line."""
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)
