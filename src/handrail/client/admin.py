"""Sends one request to a server's admin routes."""

import json
import time
from contextlib import suppress

from handrail.client.address import Address
from handrail.client.connection import BAD_RESPONSE, NO_CONNECTION, TIMEOUT, Connections, RequestError
from handrail.core.errors import HandrailError, InputError
from handrail.core.json_values import Json
from handrail.core.settings import ENV_PREFIX
from handrail.core.terminal import printable

_REPLY_SECONDS = 900  # a load may download an adapter, which the server gives up on at its `request_timeout`
_SHOWN_ERROR = 2000  # characters


def call_admin(url: str, key: str, route: str, body: Json | None = None) -> Json:
    """Post `body` to a route under /v1, or get the route if there is no body. Return the reply, or raise."""
    if not (key := key.strip()):
        raise InputError("--admin-key", f"is missing. Set {ENV_PREFIX}ADMIN_KEY to the key that the server has.")
    address = Address.parse(url)
    if address.model:  # as `bench` and `eval` read it
        if not body or (body.get("name") or body.get("lora_name")) not in (None, address.model):
            raise InputError("URL", "ends in a #NAME that this command cannot use. Remove that part.")
        body = body | {"name": address.model} if "name" in body else body
    connections, data = Connections(address, key, _SHOWN_ERROR), json.dumps(body).encode() if body else None
    try:
        with connections.request(route, data, time.perf_counter() + _REPLY_SECONDS) as pieces:
            answer = b"".join(pieces)
    except RequestError as error:
        problem = error.message
        if error.kind in (NO_CONNECTION, TIMEOUT, BAD_RESPONSE):
            problem = f"{address.name} gave no reply: {problem} If it is running, `handrail versions` shows its state."
        raise HandrailError(printable(problem or f"{address.name} answered with {error.kind}.")) from None
    with suppress(ValueError, LookupError, TypeError):
        reply: Json = json.loads(answer)
        if reply["object"] in ("list", "model"):
            return reply
    raise HandrailError(f"{address.name} answered, but not as Handrail does. Check the address.")
