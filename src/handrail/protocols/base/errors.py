"""The description of a failure, and the interface by which each protocol formats it for its clients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from handrail.protocols.base.encoding import encode_event


@dataclass(frozen=True, slots=True)
class ErrorInfo:
    """A failure in no protocol's shape."""

    status: int
    error_type: str  # TGI's, by which its clients pick an exception
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    message: str = ""
    param: str | None = None


class ErrorFormat(ABC):
    """How a protocol words a failure."""

    response_model: ClassVar[Any]
    statuses: ClassVar[Mapping[int, int]] = {}  # those that differ from the server's own
    id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)  # where its clients look for the request's id

    @abstractmethod
    def to_response(self, error: ErrorInfo) -> Any: ...

    def to_event(self, error: ErrorInfo) -> bytes:
        """The end of a stream that has begun."""
        return encode_event(self.to_response(error))
