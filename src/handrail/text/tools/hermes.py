"""Hermes and Qwen: each call in its own pair of tags."""

from handrail.text.tools.format import CallFormat

HERMES = CallFormat(
    marker="<tool_call>",
    start="<tool_call>\n",
    link="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    arguments_key="arguments",
    signature="<tool_call>",
)
