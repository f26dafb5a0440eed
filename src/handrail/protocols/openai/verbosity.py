"""OpenAI's `verbosity`, which becomes a sentence at the end of the system prompt."""

from collections.abc import Mapping
from typing import Literal

Verbosity = Literal["low", "medium", "high"]

VERBOSITY_SENTENCES: Mapping[Verbosity, str] = {
    "low": "Keep your answers brief.",
    "medium": "",
    "high": "Answer in full detail.",
}
