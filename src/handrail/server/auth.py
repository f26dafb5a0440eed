"""Checks a request's API key, and identifies the caller by a digest of that key."""

import hashlib
import hmac
from collections.abc import Sequence

from pydantic import SecretStr
from starlette.datastructures import Headers


def credential(headers: Headers, keys: Sequence[SecretStr] | None) -> str | None:
    """Return a digest of the caller's key, or None if the key is not one of `keys`.

    If `keys` is None, no key is needed, and the digest is of whatever the caller sent. A gateway in front of the server
    may still give each caller its own key, which then tells the callers apart.
    """
    authorization, api_key = headers.get("authorization", ""), headers.get("x-api-key", "")
    scheme, _, token = authorization.partition(" ")
    offered = [text.strip().encode("latin-1") for text in (token if scheme.lower() == "bearer" else "", api_key)]
    if keys is None:
        sent = [*filter(None, offered)] or [authorization.encode("latin-1")]
        return _digest(b"\n".join(dict.fromkeys(sent)))
    known = filter(None, (key.get_secret_value().strip().encode() for key in keys))
    return next((_digest(key) for key in known for given in offered if hmac.compare_digest(given, key)), None)


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
