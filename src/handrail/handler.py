"""The door that Hugging Face Inference Endpoints, and plain Python, come in by."""

import logging
import os
import weakref
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

from handrail.core.errors import HandrailError, InputError, OutdatedError
from handrail.core.request import Request
from handrail.protocols.handler import HandlerRequest, inline_error
from handrail.server.hosts import extend_host, report_health

if TYPE_CHECKING:
    from handrail.service import Service

_NO_STREAM = (
    "is not available, as this handler returns whole replies. Remove it. To stream, set extend_host = true in "
    "handrail.toml, run `handrail serve`, or in Python call handler.stream(payload)."
)

logger = logging.getLogger(__name__)


class EndpointHandler:
    """Serves the model at `path`, a folder or a Hub id. Calls from many threads share batches.

    Bad input raises InputError, a ValueError. A model that cannot be served raises LoadError.
    """

    def __init__(self, path: str | os.PathLike[str] = "", **settings: Any) -> None:
        self._service = _load(os.fspath(path), settings)
        self._close = weakref.finalize(self, self._service.close)
        if self._service.settings.extend_host:
            extend_host(self, self._service, overridden=type(self).__call__ is not EndpointHandler.__call__)
        logger.info("Ready, on the runner %s.", self._service.engine.capabilities.name)

    def __call__(self, payload: Mapping[str, Any]) -> Any:
        """A list with one reply for each input, in order, unless the settings give it another shape."""
        service = self._service
        try:
            body = HandlerRequest.parse(payload, service.settings)
            if body.stream:  # a client that waits for events reads nothing from JSON, and says nothing of it
                raise InputError("stream", _NO_STREAM)
            return body.to_response(service.generate(body.to_requests(service.settings)), service)
        except HandrailError as error:
            if (reply := inline_error(error, payload, service.settings)) is None:
                raise
            return reply

    def stream(self, payload: Mapping[str, Any]) -> Generator[str, None, None]:
        """The `generated_text` of one input, as it is made. Closing or dropping the generator cancels the rest."""
        settings = self._service.settings
        body = HandlerRequest.parse(payload, settings).with_stream(True)
        [prepared] = self._service.prepare(body.to_requests(settings))
        return self._texts(prepared)

    def close(self) -> None:
        """Free the model and its threads. Calls in progress fail."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _texts(self, prepared: Request) -> Generator[str, None, None]:
        if prepared.echo:
            yield prepared.echo
        with closing(self._service.outputs([prepared])) as outputs:
            yield from (output.text for output in outputs if output.text)


def _load(path: str, settings: Mapping[str, Any]) -> "Service":
    """In this process or, in a bundle whose host's libraries prove too old, in a worker that has newer ones."""
    from handrail.assembly import load_service  # which `import handrail` should not wait for

    try:
        return load_service(path, settings)
    except OutdatedError as error:
        from handrail.worker import libraries
        from handrail.worker.remote import RemoteService

        if not libraries.can_upgrade():
            raise
        logger.warning("Starting a worker with transformers %s. Here: %s", libraries.TRANSFORMERS, error)
    service = RemoteService(path, settings, libraries.install())
    report_health(service)
    return service
