"""Mistral: a marker, then a JSON list of calls."""

from handrail.core.request import ToolCallFormat

MISTRAL = ToolCallFormat(
    marker="[TOOL_CALLS]",
    start="[TOOL_CALLS] [",
    link=", ",
    end="]",
    arguments_key="arguments",
    signature="[TOOL_CALLS]",
)
