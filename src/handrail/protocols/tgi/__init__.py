"""The protocol of Text Generation Inference (TGI). Its prompts are raw text, and a stop string stays in the reply.

The handler's protocol reuses TGI's `parameters`, `details`, stream events and errors.
"""

from handrail.protocols.tgi.parameters import OTHER_NAMES, PARAMETER_NAMES, Parameters, check_streamable
from handrail.protocols.tgi.request import CompatGenerateRequest, GenerateRequest, GenerateStreamRequest
from handrail.protocols.tgi.response import (
    ERRORS,
    ChatTokenizeResponse,
    Details,
    Info,
    SimpleToken,
    StreamResponse,
    TokenStream,
    to_details,
)

__all__ = [
    "ERRORS",
    "OTHER_NAMES",
    "PARAMETER_NAMES",
    "ChatTokenizeResponse",
    "CompatGenerateRequest",
    "Details",
    "GenerateRequest",
    "GenerateStreamRequest",
    "Info",
    "Parameters",
    "SimpleToken",
    "StreamResponse",
    "TokenStream",
    "check_streamable",
    "to_details",
]
