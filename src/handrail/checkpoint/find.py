"""Finds the folder of a repo that holds the model and, if that is an adapter, the folder of its base."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from handrail.checkpoint.adapter_config import FILE, AdapterConfig, read_adapter_config
from handrail.checkpoint.other_kinds import refuse_other_libraries
from handrail.checkpoint.places import STEP, ModelFiles, search_path, step_folders
from handrail.checkpoint.shards import no_weights_error
from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.core.settings_format import FILE_NAME
from handrail.repo.folder import Folder, some
from handrail.repo.locate import open_repo
from handrail.repo.weight_files import adapter_file, has_full_weights, has_weights

MAX_FOLDER_DEPTH = 4  # how many levels of folders are searched for a model
_CACHE_PATH = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?")
_FIX = "Set base_model to the folder or Hub id of the model that it was trained on."


def find_other(root: Folder, name: str) -> Folder:
    """Find a second model that a setting names. It may be in the repo, in another folder, or on the Hub."""
    return _inside(root, name) or _elsewhere(name, None, [])


def find_files(root: Folder, settings: Settings, notes: list[str]) -> ModelFiles:
    """Find the folder to serve and, if it holds an adapter, the folder of the adapter's base."""
    if not settings.subfolder and not has_full_weights(root):
        refuse_other_libraries(root)
    folder = find_model(root, settings.subfolder, notes, settings.adapters.values())
    refuse_other_libraries(folder)
    if folder != root and FILE_NAME in folder:
        if FILE_NAME not in root:
            raise LoadError(f"{folder}/{FILE_NAME} would not be read. Move it to the repo's root, or delete it.")
        notes.append(f"{folder}/{FILE_NAME} is not read: the one at the repo's root is.")
    if f"{FILE_NAME}.txt" in root:
        notes.append(f"{FILE_NAME}.txt is not read. Rename it to {FILE_NAME}.")
    if not _means_adapter(folder, settings, notes):
        return ModelFiles(folder, folder, None)
    config = read_adapter_config(folder)
    return ModelFiles(folder, _find_base(folder, config, settings, notes), config)


def find_model(root: Folder, subfolder: str | None, notes: list[str], named_adapters: Iterable[str] = ()) -> Folder:
    """Find the folder to serve.

    A folder with weights is preferred to its subfolders, and the highest checkpoint-N to the other checkpoints.
    """
    start = _named(root, subfolder) if subfolder else root
    found = _candidates(start, MAX_FOLDER_DEPTH)
    if not found:
        raise no_weights_error(start)
    if len(found) > 1:
        names = [str(folder.inside) for folder in found]
        fix = "Set subfolder to the one to serve, or give its own folder."
        raise LoadError(f"{root} holds several models: {some(names, 12)}. {fix}")
    folder = found[0]
    if not has_weights(folder):
        raise LoadError(f"{no_weights_error(folder)} To serve an earlier checkpoint, set subfolder.")
    if folder != start:
        notes.append(f"Found the model in {folder.inside}.")
    named = {(root.path / name).resolve() for name in named_adapters}
    others = [each for each in folder.folders if adapter_file(each) and each.path.resolve() not in named]
    if adapters := [each.inside.name for each in others if not STEP.fullmatch(each.inside.name)]:
        notes.append(f"The adapter in {some(adapters)} is not applied. To serve it, set subfolder.")
    return folder


def _named(root: Folder, subfolder: str) -> Folder:
    """Return the folder that the setting subfolder names. Raise LoadError if the repo lacks it."""
    folder = root
    for part in PurePosixPath(subfolder.replace("\\", "/").strip("/")).parts:
        if part not in folder.repo.entries(folder.inside)[1]:
            known = some(
                str(found.inside) if found.inside.parts else "the root" for found in _candidates(root, MAX_FOLDER_DEPTH)
            )
            hint = f" There are models in: {known}." if known else ""
            raise LoadError(f"{root} has no folder {subfolder}. Correct the setting subfolder.{hint}")
        folder /= part
    return folder


def _candidates(folder: Folder, depth: int) -> list[Folder]:
    """Return the folders that could be the model, searching at most `depth` levels below `folder`."""
    if has_weights(folder):
        return [folder]
    if not depth:
        return []
    steps = step_folders(folder)
    found = [each for child in folder.folders if child not in steps for each in _candidates(child, depth - 1)]
    if steps:
        # The last step counts even without weights: serving an earlier one unasked would be a guess.
        last = max(steps, key=steps.__getitem__)
        found = [each for each in found if each.path.resolve() != last.path.resolve()]  # ms-swift links to it
        found += _candidates(last, depth - 1) or ([] if found and len(steps) == 1 else [last])
    return found


def _find_base(adapter: Folder, config: AdapterConfig, settings: Settings, notes: list[str]) -> Folder:
    name = settings.base_model or config.base_model_name_or_path
    if not name:
        raise LoadError(f"{adapter}/{FILE} names no base for the adapter. {_FIX}")
    try:
        folder = _inside(adapter, name) or _elsewhere(name, None if settings.base_model else config.revision, notes)
    except LoadError as error:
        source = "the setting base_model" if settings.base_model else f"{adapter}/{FILE}"
        raise LoadError(f"The adapter's base is {name}, by {source}, and cannot be opened. {error} {_FIX}") from error
    # A base with an adapter beside it may or may not have that adapter merged in. It is accepted only if the operator
    # named it in base_model.
    if not has_full_weights(folder) or (adapter_file(folder) and not settings.base_model):
        raise LoadError(f"The adapter's base, {name}, holds an adapter itself. {_FIX}")
    return folder


def _inside(adapter: Folder, name: str) -> Folder | None:
    """Look for a model by its relative path in the repo, so that a repo can carry its adapter's base."""
    path = PurePosixPath(name)
    if path.is_absolute():
        return None
    return next((folder / name for folder in search_path(adapter) if has_full_weights(folder / name)), None)


def _elsewhere(name: str, revision: str | None, notes: list[str]) -> Folder:
    """Open a model outside the repo, by its folder or its Hub id."""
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


def _means_adapter(folder: Folder, settings: Settings, notes: list[str]) -> bool:
    """Return whether the folder's adapter is served, and not its full weights. Raise LoadError if that is unclear."""
    file, full, choice = adapter_file(folder), has_full_weights(folder), settings.use_adapter
    if full and choice is None and (file or FILE in folder):
        raise LoadError(
            f"{folder} holds full weights beside an adapter ({file or FILE}), and either could be "
            "the trained model. Set use_adapter to false if the adapter is merged into those weights, or to true to "
            "apply it to its base."
        )
    if choice is not None and not (file if choice else full):
        lacks = "adapter_model.safetensors" if choice else "full weights"
        raise LoadError(
            f"use_adapter is {str(choice).lower()}, but {folder} has no {lacks}. Unset it, or set subfolder."
        )
    adapted = file is not None and choice is not False
    if settings.base_model and not adapted:
        notes.append("base_model is set, and has no effect: full weights are served, with no adapter.")
    return adapted
