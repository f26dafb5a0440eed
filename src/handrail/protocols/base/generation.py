"""The interface that a protocol implements so that the server can answer its requests."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from handrail.core.identity import Identity
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.protocols.base.encoding import StreamEncoder
from handrail.protocols.base.errors import ErrorFormat
from handrail.protocols.base.models import RequestModel


class PreparedPrompt(Protocol):
    """What a stream may know of a prepared request before its first token."""

    @property
    def identity(self) -> Identity: ...

    @property
    def prompt_token_ids(self) -> tuple[int, ...]: ...

    @property
    def echo(self) -> str: ...


class GenerationRequest(RequestModel):
    """The body of a route that generates. A subclass and a line in the table of routes make a new protocol."""

    errors: ClassVar[ErrorFormat]
    response_model: ClassVar[Any] = None
    event_model: ClassVar[Any] = None

    @abstractmethod
    def to_requests(self, settings: Settings) -> list[Request]:
        """Their `stream` decides which of the next two is used."""

    @abstractmethod
    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any: ...

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        """If it is also an `ErrorFormat`, it words what fails from then on."""
        raise NotImplementedError
