"""Where an adapter's base is."""

import re
from pathlib import PurePosixPath

from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.loading.adapter_config import FILE, AdapterConfig
from handrail.loading.hub import open_repo
from handrail.loading.repo import Folder
from handrail.loading.search import adapter_file, find_model, has_full_weights

_CACHE_PATH = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?")
_FIX = "Set base_model to the folder or Hub id of the model that it was trained on."


def find_base(adapter: Folder, config: AdapterConfig, settings: Settings, notes: list[str]) -> Folder:
    name = settings.base_model or config.base_model_name_or_path
    if not name:
        raise LoadError(f"{adapter}/{FILE} names no base for the adapter. {_FIX}")
    try:
        folder = _inside(adapter, name) or _elsewhere(name, None if settings.base_model else config.revision, notes)
    except LoadError as error:
        source = "the setting base_model" if settings.base_model else f"{adapter}/{FILE}"
        raise LoadError(f"The adapter's base is {name}, by {source}, and cannot be opened. {error} {_FIX}") from error
    # Weights beside another adapter may or may not have it merged in. Beside this one, the operator has chosen.
    if not has_full_weights(folder) or (adapter_file(folder) and not settings.base_model):
        raise LoadError(f"The adapter's base, {name}, holds an adapter itself. {_FIX}")
    return folder


def _inside(adapter: Folder, name: str) -> Folder | None:
    """A relative name is first looked for in the repo, so that a repo can carry its base."""
    path = PurePosixPath(name)
    if path.is_absolute():
        return None
    return next((folder / name for folder in adapter.lineage() if has_full_weights(folder / name)), None)


def _elsewhere(name: str, revision: str | None, notes: list[str]) -> Folder:
    try:
        repo = open_repo(name, revision)
    except LoadError:
        # A path into the trainer's download cache still says exactly which model it was.
        if not (cached := _CACHE_PATH.fullmatch(name.replace("\\", "/"))):
            raise
        repo = open_repo(f"{cached[1]}/{cached[2]}", cached[3])
        notes.append(f"The base was named by a path in another machine's cache. Using that commit of {repo.name}.")
    root = Folder(repo)
    return root if has_full_weights(root) else find_model(root, None, notes)
