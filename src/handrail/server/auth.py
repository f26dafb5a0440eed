"""API keys: whether a request carries one of ours, and a name for the key that it does carry."""

import hashlib
import hmac
from collections.abc import Sequence

from pydantic import SecretStr
from starlette.datastructures import Headers


def credential(headers: Headers, keys: Sequence[SecretStr] | None) -> str | None:
    """Return a digest of the caller's key, or None if that is none of `keys`.

    Where no key is needed, a gateway in front may still give each caller one. So whatever was sent counts.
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
