"""OpenAI's chat and text completions."""

from handrail.dialects.openai.chat import parse_chat
from handrail.dialects.openai.completions import parse_completion

__all__ = ["parse_chat", "parse_completion"]
