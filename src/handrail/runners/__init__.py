"""Runners turn a step's works into tokens. They hold every tensor."""

from handrail.core.errors import HandrailError


class UnsupportedError(HandrailError):
    """A runner, or one of its optimisations, is not designed for this model. The message gives the reason."""


class SelfCheckError(HandrailError):
    """A runner or a kernel should work for this model, but gave other results than its reference."""
