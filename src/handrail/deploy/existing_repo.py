"""What a push must do about the files that a repo has already, so that the repo serves the model that was checked.

Files that the loader would read with the new model, or in its place, are deleted. Models in other folders are kept,
and the uploaded settings name the right folder where a search would now find another.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.find import find_model
from handrail.checkpoint.inventory import DESCRIPTIONS, all_lookups
from handrail.checkpoint.places import own_places
from handrail.checkpoint.tokenizer_versions import VERSION_IN_CARD, trained_under
from handrail.checkpoint.trainer import ARGUMENT_FILES
from handrail.core.errors import LoadError
from handrail.core.faults import http_response
from handrail.deploy.card import is_card
from handrail.deploy.model_files import path_in, trained_places
from handrail.deploy.upload import Upload
from handrail.repo.folder import Folder
from handrail.repo.hub import HubRepo, retried
from handrail.repo.weight_files import (
    ADAPTER_WEIGHTS,
    FULL_WEIGHTS,
    adapter_file,
    has_full_weights,
    trained_files,
    unknown_files,
    value_head_file,
)

# The loader takes a folder that has one of these files for another library's model.
_OTHER_LIBRARIES = ("modules.json", "model_index.json", "adapters.safetensors")
_MAX_CARD_BYTES = 10_000_000


def stale_files(upload: Upload, checkpoint: Checkpoint, existing: Collection[str]) -> list[str]:
    """Return the repo's `existing` files that must be deleted, because they would change what it serves."""
    root, repo = upload.root, _listing({*existing, *upload.files})
    served = {path: folder for folder in _folders(checkpoint) if (path := path_in(root, folder.path))}
    stale: set[str] = set()

    def add(folder: Folder, names: Iterable[str]) -> None:
        stale.update({(folder.inside / name).as_posix() for name in names if name in folder.files} - {*upload.files})

    for lookup in all_lookups(checkpoint):
        if path := path_in(root, lookup.folder.path):
            add(repo / path, filter(lookup.matches, (repo / path).files))
    for trained in (checkpoint.files.folder, *(each.folder for each in checkpoint.adapters.values())):
        add(repo / str(trained.inside), _further_weights(repo / str(trained.inside)))
    for path in trained_places(root, checkpoint):
        add(repo / path, ARGUMENT_FILES)
    for path in upload.files:
        if path.endswith(".py"):  # Python would import a package of the same name in its place
            add(repo / path.removesuffix(".py"), ["__init__.py"])
    for path in served:
        for folder in (repo / path).lineage():
            if folder == repo / path or has_full_weights(folder) or adapter_file(folder):
                # A file that the checked folder has too did not disturb the check.
                add(folder, [name for name in _model_files(folder) if not (root / folder.inside / name).exists()])
            add(folder, [name for name in _OTHER_LIBRARIES if not (root / folder.inside / name).exists()])

    # The check ignored the files beside another model's weights. If the repo lacks those weights, they would be read.
    repo = _listing({*existing, *upload.files} - stale)
    for path, checked in served.items():
        known = {path_in(root, place.path) for place in own_places(checked)}
        for place in own_places(repo / path):
            if place.inside.as_posix() not in known:
                add(place, [*_descriptions(place), *ARGUMENT_FILES])
                add(templates := place / "additional_chat_templates", templates.files)
    return sorted(stale)


def corrected_cards(upload: Upload, checkpoint: Checkpoint, repo: HubRepo, paths: Collection[str]) -> dict[str, bytes]:
    """Return new contents for cards that the check did not read and that name another version of transformers.

    If no other file says which version trained a model, the loader tokenises as the version in a card does, so that
    line is removed. `paths` are the repo's files once the commit is made.
    """
    files, after = checkpoint.files, _listing(paths)
    # For each card, the versions of the models that will read it.
    versions: defaultdict[str, set[bytes]] = defaultdict(set)
    for folder in (files.folder, *(each.folder for each in checkpoint.adapters.values())):
        version = str(trained_under([*own_places(folder), *own_places(files.base), *files.places])).encode()
        checked = {path_in(upload.root, place.path) for place in own_places(folder)}
        for place in own_places(after / str(folder.inside)):
            for card in ((place.inside / name).as_posix() for name in filter(is_card, place.files)):
                if card not in upload.files or place.inside.as_posix() not in checked:
                    versions[card].add(version)
    cards = {}
    for card, wanted in versions.items():
        text = upload.read(card) if card in upload.files else _read_card(repo, PurePosixPath(card))
        lines = text.splitlines(keepends=True)
        kept = [line for line in lines if not (found := VERSION_IN_CARD.match(line)) or {found[1]} == wanted]
        if kept != lines and len(text) < _MAX_CARD_BYTES:
            cards[card] = b"".join(kept)
    return cards


def folder_settings(root: Path, checkpoint: Checkpoint, paths: Collection[str]) -> dict[str, Any]:
    """Return the settings to change so that, in a repo with these files, the loader finds the checked folders."""
    repo, settings, files = _listing(paths), checkpoint.settings, checkpoint.files
    changes: dict[str, Any] = {}
    if not _finds(repo, settings.subfolder, files.folder):
        changes["subfolder"] = files.folder.inside.as_posix()
    adapters = {
        name: each.folder.inside.as_posix()
        for name, each in checkpoint.adapters.items()
        if not _finds(repo, settings.adapters[name], each.folder)
    }
    if adapters:
        changes["adapters"] = settings.adapters | adapters
    # A folder inside the bundle may be named by a path that exists only on this machine.
    others = {"base_model": files.base, "draft_model": checkpoint.draft and checkpoint.draft.files.folder}
    for name, folder in others.items():
        if folder and (path := path_in(root, folder.path)) and folder != Folder(files.folder.repo) / path:
            changes[name] = path
    return changes


def _read_card(repo: HubRepo, card: PurePosixPath) -> bytes:
    try:
        return retried(partial(repo.read_range, card, 0, _MAX_CARD_BYTES))
    except Exception as error:  # the HTTP client, and so the class, differs between versions of huggingface_hub
        if getattr(http_response(error), "status_code", None) in (404, 416):  # it is gone, or empty
            return b""
        raise


def _listing(paths: Collection[str]) -> Folder:
    """Return a stand-in repo that has only these file names, on which the loader's own search can run."""
    return Folder(HubRepo("the repo", "main", frozenset(map(PurePosixPath, paths)), cut_off="it is only a listing"))


def _finds(repo: Folder, start: str | None, folder: Folder) -> bool:
    with suppress(LoadError):
        return find_model(repo, start, []).inside == folder.inside
    return False


def _folders(checkpoint: Checkpoint) -> Iterator[Folder]:
    yield from (checkpoint.files.folder, checkpoint.files.base)
    yield from (each.folder for each in checkpoint.adapters.values())
    if checkpoint.draft:
        yield from _folders(checkpoint.draft)


def _model_files(folder: Folder) -> Iterator[str]:
    """Yield the names of the files in a model's folder that the loader would read, or refuse."""
    yield from (name for name in folder.files if FULL_WEIGHTS.fullmatch(name) or name.lower() in ADAPTER_WEIGHTS)
    yield from _descriptions(folder)
    yield from unknown_files(folder)
    yield from _further_weights(folder)


def _further_weights(folder: Folder) -> Iterator[str]:
    """Yield the names of extra weights that are applied on top of a model, such as a value head.

    Each is listed in every file format that the folder has, because if one were deleted the loader would read the next.
    """
    stems = {PurePosixPath(name).stem for name in (*trained_files(folder), value_head_file(folder)) if name}
    yield from (name for name in folder.files if re.sub(r"\.(safetensors|bin|pth?)$", "", name) in stems)


def _descriptions(folder: Folder) -> list[str]:
    return [name for name in folder.files if re.fullmatch(DESCRIPTIONS, name, re.IGNORECASE)]
