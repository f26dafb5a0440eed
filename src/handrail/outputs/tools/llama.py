"""Llama 3.1: the reply is the call, with or without a marker before it."""

from handrail.core.request import ToolCallFormat

LLAMA = ToolCallFormat(
    marker="<|python_tag|>",
    start="",
    link="; ",
    end="",
    arguments_key="parameters",
    signature='"parameters":',
)
