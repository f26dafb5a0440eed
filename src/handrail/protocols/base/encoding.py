"""Encodes responses as JSON, and streams as server-sent events."""

import json
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from handrail.core.output import RequestOutput

# A function that returns the server-sent events for one token's output. Its second argument is the request's whole
# output if that token is the last, and otherwise None.
StreamEncoder = Callable[[RequestOutput, RequestOutput | None], bytes]
_JSON_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def encode_json(value: Any) -> bytes:
    """Encode a value as compact JSON, with null for a number that is not finite.

    The result is ASCII, because huggingface_hub would split a stream at the characters U+2028 and U+0085.
    """
    try:
        return _JSON_ENCODER.encode(value).encode()
    except ValueError:  # a logprob of minus infinity, which JSON cannot hold
        return _JSON_ENCODER.encode(json.loads(json.dumps(value), parse_constant=lambda _: None)).encode()


def encode_event(value: Any) -> bytes:
    return b"data: %s\n\n" % encode_json(value)


@runtime_checkable
class KeepsAlive(Protocol):
    """A stream encoder with its own keep-alive events, for clients that ignore comments and would time out."""

    def keep_alive(self) -> bytes:
        """Return the events to send while the model is silent."""
