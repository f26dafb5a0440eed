"""The parts that every protocol is built from.

A request is a pydantic model. A response is a TypedDict, which is cheap enough to build for every token of a stream.
The OpenAPI document is generated from both.
"""

from handrail.protocols.base.encoding import KeepsAlive, StreamEncoder, encode_event, encode_json
from handrail.protocols.base.errors import ErrorFormat, ErrorInfo
from handrail.protocols.base.fields import (
    AdapterId,
    CacheSalt,
    EndUser,
    String,
    end_user,
    expect,
    input_error,
    json_type,
    of_type,
    one_of,
    parse_text,
    type_tag,
    unknown_field,
)
from handrail.protocols.base.generation import GenerationRequest, PreparedPrompt
from handrail.protocols.base.models import RequestModel, SamplingModel, StrictModel, Unsupported

__all__ = [
    "AdapterId",
    "CacheSalt",
    "EndUser",
    "ErrorFormat",
    "ErrorInfo",
    "GenerationRequest",
    "KeepsAlive",
    "PreparedPrompt",
    "RequestModel",
    "SamplingModel",
    "StreamEncoder",
    "StrictModel",
    "String",
    "Unsupported",
    "encode_event",
    "encode_json",
    "end_user",
    "expect",
    "input_error",
    "json_type",
    "of_type",
    "one_of",
    "parse_text",
    "type_tag",
    "unknown_field",
]
