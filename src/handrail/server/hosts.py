"""Hosting platforms: what they tell a container through variables and mounts, and finding the app that loaded us.

The web stack is imported only once such an app is found, as a bundle does not install it.
"""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.core.errors import LoadError, SettingsError
from handrail.core.settings import Settings
from handrail.core.validation import brief

if TYPE_CHECKING:
    from handrail.service import Service

DEFAULT_PORT = 8080  # the one that SageMaker requires
MOUNTS = (Path("/repository"), Path("/opt/ml/model"))  # Inference Endpoints, SageMaker

TOOLKIT, HF_SERVE = "huggingface-inference-toolkit", "hf-serve"
# By the module that holds the host's app. The default container runs a top-level copy of the toolkit's.
_HOSTS = {
    "webservice_starlette": TOOLKIT,
    "huggingface_inference_toolkit.webservice_starlette": TOOLKIT,
    "hf_serve.server": HF_SERVE,
}
CUSTOM_CALL_WARNING = (
    "Only POST / and /predict pass through your __call__: /v1 and /generate go round it. "
    "Code in preprocess and postprocess runs on every route."
)

logger = logging.getLogger(__name__)


def choose_port(settings: Settings, environment: Mapping[str, str]) -> int:
    if settings.port is not None:
        return settings.port
    for variable in ("AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT"):
        if text := environment.get(variable):
            if not (text.isdecimal() and len(text) <= 5 and int(text) <= 65535):
                raise SettingsError(f"{variable} should be a port number; got {brief(text)}.")
            return int(text)
    return DEFAULT_PORT


def choose_model(given: str, environment: Mapping[str, str], mounts: Sequence[Path] = MOUNTS) -> str:
    """An empty answer leaves the choice between HF_MODEL_DIR and HF_MODEL_ID to the loader."""
    if given or environment.get("HF_MODEL_DIR") or environment.get("HF_MODEL_ID"):
        return given
    for mount in mounts:
        if mount.is_dir() and any(mount.iterdir()):
            return str(mount)
    raise LoadError("No model was named. Run `handrail serve MODEL`, or set HF_MODEL_DIR or HF_MODEL_ID.")


def extend_host(handler: Callable[..., Any], service: "Service") -> None:
    """Never raises: the handler works without it."""
    if (module := _running_host()) is None:
        obstacle = "no known host is running"
    elif _is_wrapped(handler):
        obstacle = "the host's handler wraps this one, and would be bypassed; subclass it instead"
    else:
        try:
            from handrail.server.mount import mount

            mount(_HOSTS[module], sys.modules[module].app, service)
        except Exception as error:
            obstacle = f"{_HOSTS[module]} could not be extended ({type(error).__name__}: {error})"
        else:
            logger.info("Added streaming, /v1 and shared batches to %s.", _HOSTS[module])
            return
    logger.warning("Staying a plain handler in spite of extend_host: %s.", obstacle)


def report_health(service: "Service") -> None:
    """For a service that can die without its host, whatever `extend_host` says. Never raises."""
    if module := _running_host():
        try:
            from handrail.server.mount import mount_health

            mount_health(sys.modules[module].app, service)
        except Exception as error:
            logger.warning("If the worker dies, %s will still pass for healthy (%r).", _HOSTS[module], error)


def _running_host() -> str | None:
    return next((name for name in _HOSTS if hasattr(sys.modules.get(name), "app")), None)


def _is_wrapped(handler: object) -> bool:
    """Whether it is being built by the user's handler.py for its own use, and not by the host."""
    file = os.environ.get("CUSTOM_HANDLER_FILE") or os.environ.get("HF_DEFAULT_PIPELINE_NAME") or "handler.py"
    return any(
        frame.f_globals.get("__name__", "").partition(".")[0] == file.removesuffix(".py")
        and not any(value is handler for value in frame.f_locals.values())
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
