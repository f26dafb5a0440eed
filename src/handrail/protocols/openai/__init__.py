"""OpenAI's chat and text completions."""

from handrail.protocols.openai.chat import parse_chat
from handrail.protocols.openai.completions import parse_completion

__all__ = ["parse_chat", "parse_completion"]
