"""The settings by group, in the order that help texts and the docs show them."""

from pydantic import BaseModel

from handrail.core.settings.model import Settings


def groups() -> dict[str, type[BaseModel]]:
    """By title, which is a group's docstring."""
    return {str(group.__doc__): group for group in reversed(Settings.__bases__) if issubclass(group, BaseModel)}
