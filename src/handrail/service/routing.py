"""Places each call in the traffic, which decides whether a name's candidate or its live version answers it."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from copy import copy
from functools import cache
from typing import Any, Self

from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.rollout import Routing

Find = Callable[[str | None, str | None, Routing], ModelVersion]

# The fractions of this number's multiples spread evenly, so a share holds over dozens of calls. Chance needs thousands.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_calls = itertools.count()


class VersionChoice:
    """The versions that one call has been given. A name stands for one version throughout, whatever is promoted.

    A call whose payload names several users, as Vertex AI's instances can, has a version of the name for each.
    """

    def __init__(self, shadow: bool = False) -> None:
        self._user: str | None = None  # stands in wherever a payload of this call names no user
        self.is_shadow = shadow
        self._position = cache(lambda: next(_calls) * _GOLDEN_RATIO % 1)  # taken only by a call that needs one
        self._found: dict[tuple[str | None, str | None, str | None], ModelVersion] = {}
        self._by_name: dict[tuple[str, str | None], ModelVersion] = {}
        self._latest: Identity | None = None
        self._answering: dict[Identity, None] = {}

    @property
    def identities(self) -> list[Identity]:
        """Return the versions that were asked for replies. Before any was, return the one that read the payload."""
        return list(self._answering) or ([self._latest] if self._latest else [])

    def find(self, find: Find, user: str | None, adapter_id: str | None, model: str | None) -> ModelVersion:
        """Return this call's version for these names. `find` is `Service.find_version`."""
        user = user or self._user
        if (key := (adapter_id, model or None, user)) not in self._found:
            found = find(adapter_id, model or None, self._routing_of(user))
            self._found[key] = self._by_name.setdefault((found.identity.name, user), found)
        self._latest = self._found[key].identity
        return self._found[key]

    def for_user(self, user: str | None) -> Self:
        """Return a view of this choice in which a payload that names no user counts as one of `user`."""
        view = copy(self)
        view._user = user or self._user
        return view

    def note_answering(self, identities: Iterable[Identity]) -> None:
        self._answering |= dict.fromkeys(identities)

    def release(self) -> None:
        """Let go of the versions when the call ends, as a copy of its context may outlive it and would keep them."""
        self._found.clear()
        self._by_name.clear()

    def _routing_of(self, user: str | None) -> Routing:
        if self.is_shadow:
            return "shadow"
        if user:
            return int.from_bytes(hashlib.sha256(user.encode(errors="surrogatepass")).digest()[:6]) / 2**48
        return self._position()


# The choice of the HTTP request, or of the handler's own `__call__`, that is being answered.
VERSION_CHOICE: ContextVar[VersionChoice | None] = ContextVar("version_choice", default=None)


def named_user(payload: Mapping[str, Any]) -> str | None:
    """Return the end user that a payload names, in the same form whichever protocol's field holds the name."""
    metadata, inputs = payload.get("metadata"), payload.get("inputs")
    users = [payload.get("user"), payload.get("safety_identifier")]
    # The handler also takes a whole chat request as its `inputs`.
    users += [inputs.get("user")] if isinstance(inputs, Mapping) and "messages" in inputs else []
    users += [metadata.get("user_id")] if isinstance(metadata, Mapping) else []
    return next((str(each) for each in users if each not in (None, "")), None)
