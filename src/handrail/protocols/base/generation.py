"""The interface that a protocol implements so that the server can answer its requests."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from handrail.core.identity import Identity
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.protocols.base.encoding import StreamEncoder
from handrail.protocols.base.errors import ErrorFormat
from handrail.protocols.base.models import RequestModel


class PreparedPrompt(Protocol):
    """The part of a prepared request that a stream encoder may read before the first token."""

    @property
    def identity(self) -> Identity: ...

    @property
    def prompt_token_ids(self) -> tuple[int, ...]: ...

    @property
    def echo(self) -> str: ...


class GenerationRequest(RequestModel):
    """The request body of a route that generates text.

    To add a protocol, subclass this and add a line to the table in `server/routes.py`.
    """

    errors: ClassVar[ErrorFormat]
    response_model: ClassVar[Any] = None
    event_model: ClassVar[Any] = None
    reads_model: ClassVar[bool] = True  # whether `model` may name an adapter

    @classmethod
    def version_names(cls, payload: Mapping[str, Any]) -> tuple[str | None, str | None]:
        """Return the `adapter_id` and `model` of an unvalidated payload, which choose the settings that parse it."""
        places = (payload, payload.get("parameters"))
        names = (place.get("adapter_id") for place in places if isinstance(place, Mapping))
        model = payload.get("model") if cls.reads_model else None
        return next((name for name in names if name and isinstance(name, str)), None), str(model) if model else None

    @classmethod
    def own_keys(cls, payload: Mapping[str, Any], settings: Settings) -> dict[str, str]:
        """Return the top-level keys that mean nothing to this protocol, and that a hook may therefore read.

        Each has advice if it looks like a misspelt or misplaced parameter, and otherwise an empty string.
        """
        return {}

    @abstractmethod
    def to_requests(self, settings: Settings) -> list[Request]:
        """Return a request for each prompt. Their `stream` selects between `to_response` and `stream_encoder`."""

    @abstractmethod
    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Any: ...

    def to_mixed_response(self, outputs: Sequence[RequestOutput], settings: Sequence[Settings]) -> Any:
        """Return the response to outputs that may come from different versions. `settings` has those of each."""
        return self.to_response(outputs, settings[0])

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        """Return the encoder for this request's stream. If the encoder is an `ErrorFormat`, it formats later errors."""
        raise NotImplementedError
