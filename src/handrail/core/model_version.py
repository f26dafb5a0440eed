"""One version of a served model: its weights, its prompt and its way of decoding."""

from dataclasses import dataclass, field
from typing import Any

from handrail.core.identity import Identity
from handrail.core.settings import Settings


@dataclass(frozen=True, slots=True, eq=False)
class ModelVersion:
    """The served model or a named adapter, as it was when `Service.find_version` returned it.

    A request that carries it is answered by this version, even if its name has been given to another since.
    """

    identity: Identity
    settings: Settings = field(repr=False)
    loaded: Any = field(default=None, repr=False)  # keeps its weights alive, and is only for its service to read
    has_chat_template: bool = False
