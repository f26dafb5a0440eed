"""Anthropic's protocol: `/v1/messages`."""

from handrail.protocols.anthropic.request import MessagesRequest
from handrail.protocols.anthropic.response import ERRORS

__all__ = ["ERRORS", "MessagesRequest"]
