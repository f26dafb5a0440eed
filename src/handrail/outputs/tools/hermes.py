"""Hermes and Qwen: each call in its own pair of tags."""

from handrail.core.request import ToolCallFormat

HERMES = ToolCallFormat(
    marker="<tool_call>",
    start="<tool_call>\n",
    link="\n</tool_call>\n<tool_call>\n",
    end="\n</tool_call>",
    arguments_key="arguments",
    signature="<tool_call>",
)
