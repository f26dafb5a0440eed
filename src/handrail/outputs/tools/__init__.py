"""Tool calls in a reply. Each format that models write has one file."""

from handrail.core.request import ToolCallFormat
from handrail.outputs.tools.hermes import HERMES
from handrail.outputs.tools.llama import LLAMA
from handrail.outputs.tools.mistral import MISTRAL

__all__ = ["FORMATS", "HERMES", "LLAMA", "MISTRAL", "format_of"]

FORMATS = (HERMES, MISTRAL, LLAMA)


def format_of(written: str) -> ToolCallFormat:
    """The format of a call as a template writes it. Hermes if none fits, as Handrail's own tool prompt asks for it."""
    return next((format for format in FORMATS if format.signature in written), HERMES)
