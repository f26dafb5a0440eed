"""What hosting platforms tell a container through variables and mounts."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from handrail.core.errors import LoadError, SettingsError
from handrail.core.settings import Settings
from handrail.core.validation import brief

DEFAULT_PORT = 8080  # the one that SageMaker requires
MOUNTS = (Path("/repository"), Path("/opt/ml/model"))  # Inference Endpoints, SageMaker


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
