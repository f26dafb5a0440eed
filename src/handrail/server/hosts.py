"""Reads the variables and mounts that hosting platforms give a container, and finds a host's app that loaded Handrail.

The web libraries are imported only once such an app is found, because a bundle does not install them.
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
from handrail.core.settings_format import FILE_NAME
from handrail.core.validation import brief

if TYPE_CHECKING:
    from handrail.service.interface import Service

DEFAULT_PORT = 8080  # the one that SageMaker requires
MOUNTS = (Path("/repository"), Path("/opt/ml/model"))  # Inference Endpoints, SageMaker

TOOLKIT, HF_SERVE = "huggingface-inference-toolkit", "hf-serve"
# Maps the module that holds a host's app to the host's name. Inference Endpoints' default container runs a top-level
# copy of the toolkit's module.
_HOSTS = {
    "webservice_starlette": TOOLKIT,
    "huggingface_inference_toolkit.webservice_starlette": TOOLKIT,
    "hf_serve.server": HF_SERVE,
}
# Variables that show that the container runs on SageMaker or Vertex AI, both of which authorise callers themselves.
_SAGEMAKER = ("SAGEMAKER_BIND_TO_PORT", "SAGEMAKER_SAFE_PORT_RANGE", "SAGEMAKER_CONTAINER_LOG_LEVEL", "SAGEMAKER_BATCH")
_VERTEX_AI = ("AIP_HTTP_PORT", "AIP_PREDICT_ROUTE")

logger = logging.getLogger(__name__)


def choose_port(settings: Settings, environment: Mapping[str, str]) -> int:
    """Return the port from the settings, or else from Vertex AI's or SageMaker's variable, or else the default."""
    if settings.port is not None:
        return settings.port
    for variable in ("AIP_HTTP_PORT", "SAGEMAKER_BIND_TO_PORT"):
        if text := environment.get(variable):
            if not (text.isdecimal() and len(text) <= 5 and int(text) <= 65535):
                raise SettingsError(f"{variable} should be a port number; got {brief(text)}.")
            return int(text)
    return DEFAULT_PORT


def choose_model(given: str, environment: Mapping[str, str], mounts: Sequence[Path] = MOUNTS) -> str:
    """Return the model to serve: the one given, or else the first folder that a platform has mounted with files.

    If none is given and HF_MODEL_DIR or HF_MODEL_ID is set, return "", so that the loader reads those variables.
    """
    if given or environment.get("HF_MODEL_DIR") or environment.get("HF_MODEL_ID"):
        return given
    for mount in mounts:
        if mount.is_dir() and any(mount.iterdir()):
            return str(mount)
    raise LoadError("No model was named. Run `handrail serve MODEL`, or set HF_MODEL_DIR or HF_MODEL_ID.")


def check_key(settings: Settings, environment: Mapping[str, str]) -> None:
    """Refuse to start a server whose key cannot work, or that needs one and has none."""
    on_sagemaker = any(map(environment.get, _SAGEMAKER))
    if settings.api_key and on_sagemaker:
        raise SettingsError(
            "api_key cannot work on SageMaker, which strips the header that carries it. Remove HANDRAIL_API_KEY, and "
            "limit who may call the endpoint with IAM."
        )
    if settings.require_key and not (settings.api_key or on_sagemaker or any(map(environment.get, _VERTEX_AI))):
        raise SettingsError(
            "No API key is set, so whoever reaches this port could use the model. Set HANDRAIL_API_KEY. If something "
            "in front of this server checks its callers, set HANDRAIL_REQUIRE_KEY=false instead."
        )


def join_host(handler: Callable[..., Any], service: "Service") -> None:
    """Add Handrail's routes to the host's app, if `extend_host` asks for that.

    The handler works without the routes, but an API key does not, because only those routes see a request's headers. So
    this raises SettingsError if a key is set and a host would serve the handler without asking for the key.
    """
    settings, module = service.settings, _running_host()
    if settings.extend_host:
        obstacle = _extend_host(handler, service, module) if module else "no known host is running"
        fix = "Mend that, or remove"
    else:
        obstacle, fix = "extend_host is false", f"Set extend_host = true in {FILE_NAME}, or remove"
    if obstacle is None:
        return
    if settings.api_key and (module or settings.extend_host):
        raise SettingsError(
            f"api_key is set, but no caller would be asked for it, as {obstacle}. {fix} HANDRAIL_API_KEY and rely on "
            "the host's own protection."
        )
    if settings.api_key:
        logger.warning("api_key guards only Handrail's own routes. Whatever calls this handler must check its callers.")
    if module and (settings.capture_dir or settings.versions_file):
        logger.warning("capture_dir and versions_file have no effect, as %s.", obstacle)
    if settings.extend_host:
        logger.warning("Staying a plain handler in spite of extend_host: %s.", obstacle)


def _extend_host(handler: Callable[..., Any], service: "Service", module: str) -> str | None:
    """Mount the routes in the host's app. Return None on success, and otherwise the reason why that failed."""
    if _is_wrapped(handler):
        return "the host's handler wraps this one, and would be bypassed; subclass it instead"
    try:
        from handrail.server.mount import mount

        mount(sys.modules[module].app, service, is_toolkit=_HOSTS[module] == TOOLKIT)
    except LoadError:  # a plain handler would serve another version than `versions_file` lists, or capture nothing
        raise
    except Exception as error:
        return f"{_HOSTS[module]} could not be extended ({type(error).__name__}: {error})"
    logger.info("Added streaming, /v1 and shared batches to %s.", _HOSTS[module])
    return None


def report_health(service: "Service") -> None:
    """Make a running host's health routes fail when the service is down, whatever `extend_host` says.

    This is for a service whose worker process can die while the host lives on. A failure is logged and not raised.
    """
    if module := _running_host():
        try:
            from handrail.server.mount import mount_health

            mount_health(sys.modules[module].app, service)
        except Exception as error:
            logger.warning("If the worker dies, %s will still pass for healthy (%r).", _HOSTS[module], error)


def _running_host() -> str | None:
    """Return the name of the imported module that holds a known host's app, if there is one."""
    return next((name for name in _HOSTS if hasattr(sys.modules.get(name), "app")), None)


def _is_wrapped(handler: object) -> bool:
    """Return whether the user's handler.py is creating this handler to wrap it, so that the host never calls it."""
    file = os.environ.get("CUSTOM_HANDLER_FILE") or os.environ.get("HF_DEFAULT_PIPELINE_NAME") or "handler.py"
    return any(
        frame.f_globals.get("__name__", "").partition(".")[0] == file.removesuffix(".py")
        and not any(value is handler for value in frame.f_locals.values())
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
