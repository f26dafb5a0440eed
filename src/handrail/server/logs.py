"""The line that each request leaves in the log, and how a server's lines are written: as text, or as JSON."""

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
    """Every line has the time, the level and the model."""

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
    """Write Handrail's lines to standard error."""
    handler, formatter = logging.StreamHandler(), LogFormatter(log_format, model)
    handler.setFormatter(formatter)
    ours = logging.getLogger("handrail")
    ours.setLevel(ours.level or logging.INFO)
    ours.handlers, ours.propagate = [handler], False
    return formatter


def include_libraries() -> None:
    """Write the web server's lines, and warnings, as ours. For a process of our own, where no host has a say."""
    logging.captureWarnings(True)
    for other in map(logging.getLogger, _OTHERS):
        other.handlers, other.propagate = list(logging.getLogger("handrail").handlers), False


def log_request(level: int, model: str, method: str, path: str, fields: Mapping[str, Any]) -> None:
    """The message is whole by itself, for a host that formats the log in its own way."""
    words = " ".join(f"{name}={_quoted(value)}" for name, value in fields.items())
    extra = {"request_fields": {"model": model, "method": method, "path": path, **fields}}
    logger.log(level, "model=%s %s %s %s", _quoted(model), method, path, words, extra=extra)


def safe_path(path: str) -> str:
    """Of a route that does not exist. One that looks like no route may be somebody's text."""
    return path if len(path) <= _MAX_PATH and _PLAIN.fullmatch(path) else "*"


def safe_field(field: str) -> str:
    """As far as its names are the protocols' own. The rest, such as an unknown key, is the caller's text."""
    kept = ""
    while (step := _STEP.match(field, len(kept))) and (step[0][0] == "[" or step[0].lstrip(".") in _field_names()):
        kept += step[0]
    return kept if kept == field else f"{kept}.*".lstrip(".")


@functools.cache
def _field_names() -> frozenset[str]:
    return frozenset({"body", "payload", *SamplingParams.model_fields, *_declared(RequestModel)})


def _declared(model: type[RequestModel]) -> Iterator[str]:
    for each in model.__subclasses__():
        yield from (*each.model_fields, *getattr(each, "unsupported", ()), *getattr(each, "sampling_names", ()))
        yield from _declared(each)


def _quoted(value: object) -> str:
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(value)
