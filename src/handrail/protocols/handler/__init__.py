"""The handler's protocol: the payloads that `EndpointHandler` and `POST /` take, and the replies that they give."""

from handrail.protocols.handler.custom_call import reply_text, to_payload
from handrail.protocols.handler.inputs import is_batch
from handrail.protocols.handler.parameters import PARAMETER_NAMES, HandlerParameters
from handrail.protocols.handler.payload import missing_inputs, wants_stream
from handrail.protocols.handler.replies import inline_error, to_reply, unlisted
from handrail.protocols.handler.request import HandlerRequest
from handrail.protocols.handler.vertex import VertexRequest, instance_payloads, single_prompt, to_predictions

__all__ = [
    "PARAMETER_NAMES",
    "HandlerParameters",
    "HandlerRequest",
    "VertexRequest",
    "inline_error",
    "instance_payloads",
    "is_batch",
    "missing_inputs",
    "reply_text",
    "single_prompt",
    "to_payload",
    "to_predictions",
    "to_reply",
    "unlisted",
    "wants_stream",
]
