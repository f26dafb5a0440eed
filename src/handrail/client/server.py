"""A running server with OpenAI's protocol, and the model on it that answers."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass

from handrail.client.address import Address
from handrail.client.connection import Connections, RequestError
from handrail.client.stream import Reply, read_stream
from handrail.core.errors import BatchError, suggest
from handrail.core.json_values import Json
from handrail.core.terminal import printable
from handrail.core.validation import brief
from handrail.repo.folder import some

_LISTING_SECONDS = 10
_NO_LISTING = ("HTTP 404", "HTTP 405")


@dataclass(frozen=True, slots=True)
class Post:
    """A request that is ready to send."""

    route: str
    body: bytes


class Server:
    """Asks the server for its models as it is made, and raises BatchError if it cannot be used."""

    def __init__(self, address: Address, key: str | None = None) -> None:
        self.address, self._connections = address, Connections(address, key)
        cards = self._list_models(bool(key))
        names = [str(card.get("id")) for card in cards]
        self.is_handrail = any(card.get("owned_by") == "handrail" for card in cards)
        # Handrail and llama-server may answer to any name, so a misspelt one would measure another model.
        if address.model and names and address.model not in names:
            known = suggest(address.model, names) or f" It has {some(names)}."
            raise BatchError(printable(f"{address.name}: the server has no model {brief(address.model)}.{known}"))
        if len(names) > 1 and not (address.model or self.is_handrail):
            raise BatchError(printable(f"{address.name} serves {some(names)}. Name one, as in {address.name}#NAME."))
        self._default_model = names[0] if names and not self.is_handrail else None

    def prepare(self, body: Json) -> Post:
        """Return the request that streams the reply to a body with `messages` or a `prompt`."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        if model := self.address.model or body.get("model") or self._default_model:
            body["model"] = model
        if self.is_handrail:  # which keeps a test out of the captured traffic; other servers may refuse the field
            body["store"] = False
        return Post("/chat/completions" if "messages" in body else "/completions", json.dumps(body).encode())

    def send(self, post: Post, deadline: float) -> Reply:
        """Return as much of the reply as comes by `deadline`, which is a time of `perf_counter`."""
        reply = Reply()
        try:
            with self._connections.request(post.route, post.body, deadline) as pieces:
                read_stream(pieces, reply, self._connections.error_message)
                reply.ended = time.perf_counter()
                with suppress(OSError, RequestError):  # a server takes a close before its last byte for a lost caller
                    next(pieces, None)
        except RequestError as error:
            if not reply.ended:
                reply.error, reply.ended = error.with_traceback(None), time.perf_counter()
        return reply

    def close(self) -> None:
        self._connections.close()

    def _list_models(self, has_key: bool) -> list[Json]:
        """Return the cards of the server's models, or an empty list if it has no such route."""
        try:
            with self._connections.request("/models", None, time.perf_counter() + _LISTING_SECONDS) as pieces:
                listing = b"".join(pieces)
        except RequestError as error:
            if error.kind in _NO_LISTING:
                return []
            fix = " Give its key with --api-key." if error.kind in ("HTTP 401", "HTTP 403") and not has_key else ""
            raise BatchError(printable(f"{self.address.name} cannot be used. {error}{fix}")) from None
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            return [card for card in json.loads(listing)["data"] if isinstance(card, dict)]
        return []
