"""`extend_host`: Handrail's routes inside the app of the host that loaded handler.py.

This package holds all that Handrail knows of the hosts' internals. The web stack is imported only once a host is found.
"""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handrail.service import Service

TOOLKIT, HF_SERVE = "huggingface-inference-toolkit", "hf-serve"
# By the module that holds the host's app. The default container runs a top-level copy of the toolkit's.
_HOSTS = {
    "webservice_starlette": TOOLKIT,
    "huggingface_inference_toolkit.webservice_starlette": TOOLKIT,
    "hf_serve.server": HF_SERVE,
}

logger = logging.getLogger(__name__)


def extend_host(handler: Callable[..., Any], service: "Service", overridden: bool) -> None:
    """Never raises: the handler works without it. `overridden` says that its `__call__` is the user's own."""
    module = next((name for name in _HOSTS if hasattr(sys.modules.get(name), "app")), None)
    if module is None:
        obstacle = "no known host is running"
    elif _is_wrapped(handler):
        obstacle = "the host's handler wraps this one, and would be bypassed; subclass it instead"
    else:
        try:
            from handrail.hosting.mount import mount

            mount(_HOSTS[module], sys.modules[module].app, service, handler if overridden else None)
        except Exception as error:
            obstacle = f"{_HOSTS[module]} could not be extended ({type(error).__name__}: {error})"
        else:
            reach = " Only POST / and /predict pass through your __call__." if overridden else ""
            logger.info("Added streaming, /v1 and shared batches to %s.%s", _HOSTS[module], reach)
            return
    logger.warning("Staying a plain handler in spite of extend_host: %s.", obstacle)


def _is_wrapped(handler: object) -> bool:
    """Whether it is being built by the user's handler.py for its own use, and not by the host."""
    file = os.environ.get("CUSTOM_HANDLER_FILE") or os.environ.get("HF_DEFAULT_PIPELINE_NAME") or "handler.py"
    return any(
        frame.f_globals.get("__name__", "").partition(".")[0] == file.removesuffix(".py")
        and not any(value is handler for value in frame.f_locals.values())
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
