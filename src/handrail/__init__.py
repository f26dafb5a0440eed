"""Serve a fine-tuned language model as it was uploaded. These names are the whole public Python interface."""

from handrail.core.garbage import without_collections

with without_collections():
    from handrail.bulk.result import Result
    from handrail.core.errors import EngineError, HandrailError, InputError, LoadError, OverloadedError
    from handrail.core.version import VERSION
    from handrail.evaluation.function import Evaluation, evaluate
    from handrail.handler.endpoint import EndpointHandler
    from handrail.protocols.hook_request import HookRequest

__version__ = VERSION
__all__ = [
    "EndpointHandler",
    "EngineError",
    "Evaluation",
    "HandrailError",
    "HookRequest",
    "InputError",
    "LoadError",
    "OverloadedError",
    "Result",
    "evaluate",
]
