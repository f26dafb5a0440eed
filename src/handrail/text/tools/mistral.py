"""Mistral: a marker, then a JSON list of calls."""

from handrail.text.tools.format import CallFormat

MISTRAL = CallFormat(
    marker="[TOOL_CALLS]",
    start="[TOOL_CALLS] [",
    link=", ",
    end="]",
    arguments_key="arguments",
    signature="[TOOL_CALLS]",
)
