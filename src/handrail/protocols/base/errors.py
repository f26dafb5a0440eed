"""The description of a failure, and the interface by which each protocol formats it for its clients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from handrail.protocols.base.encoding import encode_event


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """A description of a failure, before a protocol has formatted it."""

    status: int
    error_type: str  # TGI's name for the kind of error, by which its clients pick an exception
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    message: str = ""
    param: str | None = None


class ErrorFormat(ABC):
    """The way in which one protocol reports a failure to its clients."""

    response_model: ClassVar[Any]
    statuses: ClassVar[Mapping[int, int]] = {}  # maps a status of the server's to the protocol's, if they differ
    id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)  # the headers in which clients look for the request's id

    @abstractmethod
    def to_response(self, error: ErrorInfo) -> Any: ...

    def to_event(self, error: ErrorInfo) -> bytes:
        """Return the events that end a stream with this error."""
        return encode_event(self.to_response(error))
