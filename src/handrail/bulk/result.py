"""`Result`, which is what Python code gets for each of its rows."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from handrail.core.output import FinishReason

Parsed = TypeVar("Parsed", default=Any)


@dataclass(frozen=True, kw_only=True)
class Result(Generic[Parsed]):
    """The outcome of one row. If the row failed, `error` says why."""

    text: str | None = None  # the model's reply, which is kept even if it does not fit the schema
    parsed: Parsed | None = None  # an instance of the schema's class, or else the reply's JSON if that was asked for
    error: str | None = None
    finish_reason: FinishReason | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reply: dict[str, Any] = field(default_factory=dict, repr=False)  # what `handrail batch` writes of the reply
    columns: dict[str, Any] = field(default_factory=dict, repr=False)  # the columns that it copies from the row
