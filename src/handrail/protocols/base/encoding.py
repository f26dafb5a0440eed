"""Encodes responses as JSON, and streams as server-sent events."""

import json
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from handrail.core.output import RequestOutput

# Gives the server-sent events for what one token adds. With a request's last token comes its whole output.
StreamEncoder = Callable[[RequestOutput, RequestOutput | None], bytes]
_JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encode_json(value: Any) -> bytes:
    """ASCII only: huggingface_hub splits a stream at U+2028 and U+0085."""
    try:
        return _JSON_ENCODER.encode(value).encode()
    except ValueError:  # a logprob of minus infinity, which JSON cannot hold
        return _JSON_ENCODER.encode(json.loads(json.dumps(value), parse_constant=lambda _: None)).encode()


def encode_event(value: Any) -> bytes:
    return b"data: %s\n\n" % encode_json(value)


@runtime_checkable
class KeepsAlive(Protocol):
    """A stream encoder whose clients time events and ignore comments."""

    def keep_alive(self) -> bytes:
        """Return the events to send while the model is silent."""
