"""OpenAI's protocol, with a module for each of its APIs."""

from handrail.protocols.openai.base import ERRORS, ModelCard
from handrail.protocols.openai.chat import ChatCompletionRequest
from handrail.protocols.openai.completions import CompletionRequest
from handrail.protocols.openai.responses import ResponsesRequest

__all__ = ["ERRORS", "ChatCompletionRequest", "CompletionRequest", "ModelCard", "ResponsesRequest"]
