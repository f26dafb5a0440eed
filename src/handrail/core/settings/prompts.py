from typing import Literal

from pydantic import Field, field_validator

from handrail.core.settings.group import Group
from handrail.core.validation import Positive, Strings


class PromptSettings(Group):
    """Prompts"""

    prompt_format: Literal["auto", "chat", "raw"] = Field(
        "auto", description="Whether a string becomes a user turn. `auto`: unless it is formatted already."
    )
    system_prompt: str | None = Field(None, description="Opens every chat that has no system message of its own.")
    prompt_template: str | None = Field(
        None, description="Wraps a string in place of the model's template. `{input}` stands for the string."
    )
    prompt_markers: Strings = Field(
        (), description="A string that holds one of these, in any case, is formatted already."
    )
    max_input_tokens: Positive | None = Field(None, description="Longest prompt. Unset: the context, less one token.")
    overflow: Literal["refuse", "truncate"] = Field("refuse", description="What happens to a longer prompt.")

    @field_validator("prompt_template")
    @classmethod
    def _has_a_place_for_the_input(cls, template: str | None) -> str | None:
        if template is not None and "{input}" not in template:
            raise ValueError("should hold {input}, where the caller's text goes")
        return template

    @field_validator("prompt_markers")
    @classmethod
    def _no_empty_marker(cls, markers: tuple[str, ...]) -> tuple[str, ...]:
        if "" in markers:
            raise ValueError("should not hold an empty string, which every prompt would match")
        return markers
