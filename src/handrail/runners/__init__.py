"""Runners turn a step's works into tokens. They hold every tensor."""

from handrail.core.errors import HandrailError


class UnsupportedError(HandrailError):
    """By its design, a way of running the model does not serve this one. The message is the reason."""


class SelfCheckError(HandrailError):
    """A way of running the model should serve this one, and gives other results."""
