"""Opens the repo that a user names: a local folder, or a model on the Hub."""

import os
import re
from contextlib import suppress
from pathlib import Path

from handrail.core.errors import LoadError
from handrail.repo.folder import Folder, LocalRepo, Repo, read_start

GGUF_ADVICE = (
    "this is GGUF, the format of llama.cpp and Ollama, which Handrail does not read. Give the model that it was "
    "converted from, or save the trained model with save_pretrained (in Unsloth, save_pretrained_merged)."
)
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
ID_AND_REVISION = re.compile(r"(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(\w[\w-]{0,63}(?:[./][\w-]{1,63}){0,4}))?", re.ASCII)


def find_repo(path: str) -> Folder:
    """Open the root of the repo at `path`. If `path` is empty, HF_MODEL_DIR or HF_MODEL_ID names the repo."""
    if not (name := path or os.environ.get("HF_MODEL_DIR") or os.environ.get("HF_MODEL_ID")):
        raise LoadError("No model was named. Give a folder or a Hub id, or set HF_MODEL_DIR or HF_MODEL_ID.")
    return Folder(open_repo(name, os.environ.get("HF_REVISION")))


def open_repo(name: str, revision: str | None = None) -> Repo:
    """Open the folder of this name if there is one, and else the Hub repo. An id's @revision overrides `revision`."""
    local = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isdir(local):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return LocalRepo(name.rstrip("/") or name, local.absolute())
    if name.lower().endswith(".gguf") or _starts_as_gguf(local):
        raise LoadError(f"{name}: {GGUF_ADVICE}")
    if os.path.isfile(local):  # noqa: PTH113
        plan = ". To plan from this file alone, run `handrail check` with --hardware."
        raise LoadError(
            f"{name} is a file. Give the folder that holds the model: {local.parent}"
            + (plan if local.name == "config.json" else "")
        )
    if address := re.fullmatch(r"https://(?:huggingface|hf)\.co/([^/]+/[^/?#]+).*", name):
        raise LoadError(f"{name} is a web address. Give the Hub id: {address[1]}")
    if parts := ID_AND_REVISION.fullmatch(name):
        name, revision = parts[1], parts[2] or revision
    elif not _HUB_ID.fullmatch(name):
        raise LoadError(f"There is no folder {name}. Give a model's folder, or a Hub id such as owner/name.")
    from handrail.repo.hub import open_on_hub  # imported here, so that a local model needs no HTTP client

    return open_on_hub(name, revision or "main")


def _starts_as_gguf(file: Path) -> bool:
    """Recognise GGUF by its first bytes, since Ollama keeps its models in files without an ending."""
    with suppress(LoadError):
        return os.path.isfile(file) and read_start(file, 4) == b"GGUF"  # noqa: PTH113
    return False
