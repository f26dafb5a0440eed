"""What a bundle adds to a model's own files, so that a host with only this folder serves the model that was checked."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import quote

import tomlkit

from handrail.checkpoint.adapter_config import FILE as ADAPTER_CONFIG
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.conversion import converted_names, encode, is_pickle, originals_of, source_of
from handrail.checkpoint.draft_file import DRAFT_FILE
from handrail.checkpoint.inventory import (
    DESCRIPTIONS,
    Lookup,
    adapter_weight_lookups,
    all_lookups,
    model_lookups,
    weight_lookups,
)
from handrail.checkpoint.named_adapter import find_adapter
from handrail.checkpoint.places import COPY_MARK, own_places
from handrail.checkpoint.tokenizer import chat_template_in
from handrail.checkpoint.tokenizer_versions import VERSION_IN_CARD
from handrail.checkpoint.trainer import ARGUMENT_FILES, ARGUMENTS, read_trainer_record
from handrail.core.errors import BundleError
from handrail.core.settings_format import FILE_NAME
from handrail.deploy.card import CARD
from handrail.deploy.container import PINS
from handrail.repo.folder import Folder, LocalRepo, read_start, read_text
from handrail.repo.locate import ID_AND_REVISION, open_repo
from handrail.repo.tensor_files import tensors_in
from handrail.repo.weight_files import trained_files

_MORE_TEMPLATES = "additional_chat_templates"


def path_in(root: Path, path: Path) -> str | None:
    """Return a path as the repo spells it, or None if it lies outside `root`. A link inside `root` counts as inside."""
    spellings = (Path(os.path.normpath(path)), path.parent.resolve() / path.name, path.resolve())
    inside = (each.relative_to(root) for each in spellings if each.is_relative_to(root))
    return next((each.as_posix() for each in inside if ".." not in each.parts), None)


def served_paths(root: Path, checkpoint: Checkpoint) -> set[str]:
    """Return the paths of the model's files inside `root`, as they are once the pickles are converted."""
    files = {file for lookup in all_lookups(checkpoint) if path_in(root, lookup.folder.path) for file in lookup.paths}
    for originals in pickles(root, checkpoint):
        files = files - {*originals, originals[0].with_name("pytorch_model.bin.index.json")}
        files.update(converted_names(originals))
    return {path for file in files if (path := path_in(root, file))}


def trained_places(root: Path, checkpoint: Checkpoint) -> set[str]:
    """Return the repo paths of the model's folder, its named adapters' folders, and their training runs' folders."""
    folders = (checkpoint.files.folder, *(each.folder for each in checkpoint.adapters.values()))
    return {path for folder in folders for place in own_places(folder) if (path := path_in(root, place.path))}


def find_adapters(root: Path, paths: Mapping[str, str], only_in_repo: bool = False) -> dict[str, Folder]:
    return {name: find_adapter(Folder(open_repo(str(root))), path, only_in_repo) for name, path in paths.items()}


def copy_adapters(root: Path, adapters: Mapping[str, Folder], trusted: bool) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return where each named adapter lies in the bundle, and the files of those that must be copied there."""
    homes: dict[str, str] = {}
    copies: dict[str, bytes] = {}
    for name, folder in adapters.items():
        if (real := folder.path.resolve()).is_relative_to(root):
            homes[name] = real.relative_to(root).as_posix()
            continue
        homes[name] = home = f"adapters/{quote(name, safe='')}"
        files = _adapter_files(folder, trusted)
        earlier = Folder(LocalRepo(home, root / home))
        left = {
            *Lookup(earlier, DESCRIPTIONS).names,
            *trained_files(earlier),
            *earlier.files & {CARD, FILE_NAME, ARGUMENTS, DRAFT_FILE},
        }
        left = left.union(f"{_MORE_TEMPLATES}/{each}" for each in (earlier / _MORE_TEMPLATES).files) - files.keys()
        if left:
            raise BundleError(
                f"Nothing was written, as {root / home / min(left)} belongs to an earlier adapter {name}, and would be "
                f"served with the new one. Move {root / home} away."
            )
        copies |= {f"{home}/{each}": data for each, data in files.items()}
    return homes, copies


def _adapter_files(folder: Folder, trusted: bool) -> dict[str, bytes]:
    """Return the files of a standalone copy of an adapter. Of its card, only the version of transformers is kept."""
    places = list(own_places(folder))
    files = {path.name: read_start(path) for place in reversed(places) for path in _descriptions(place)}
    if extra := next((place / _MORE_TEMPLATES for place in places if chat_template_in(place)), None):
        files |= {
            f"{_MORE_TEMPLATES}/{name}": read_start(extra.file(name)) for name in Lookup(extra, r".+\.jinja").names
        }
    for file in (folder.file(name) for lookup in adapter_weight_lookups(folder) for name in lookup.names):
        data = b"".join(encode(tensors_in(file, trusted))) if is_pickle(file) else read_start(file)
        files[f"{file.stem.lower()}.safetensors"] = data
    if home := next((place for place in places if FILE_NAME in place), None):
        files[FILE_NAME] = _without_locators(read_text(home.file(FILE_NAME))).encode()
    if DRAFT_FILE in folder:
        files[DRAFT_FILE] = read_start(folder.file(DRAFT_FILE))
    if record := _adapter_record(folder, places):
        files[ARGUMENTS] = record
    files[COPY_MARK] = b"`handrail bundle` copied this adapter here. It takes no files from the folders above.\n"
    return files | ({CARD: line} if (line := _version_line(places)) else {})


def trainer_records(root: Path, checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return, by its path in the repo, the args.json to upload for the model and for each named adapter in `root`."""
    served = checkpoint.files
    records = {served.folder.inside.as_posix(): read_trainer_record(served.folder).as_file()}
    for folder in (each.folder for each in checkpoint.adapters.values()):
        if path := path_in(root, folder.path):
            own = [place for place in own_places(folder) if place not in served.places]
            records.setdefault(path, _adapter_record(folder, own))
    return {Path(path, ARGUMENTS).as_posix(): record for path, record in records.items() if record}


def _adapter_record(folder: Folder, places: list[Folder]) -> bytes | None:
    """Return an args.json for a named adapter whose own `places` have a trainer's arguments, and otherwise None.

    An empty record is kept too, because it says that the adapter was trained without a system prompt.
    """
    if any(name in place for place in places for name in ARGUMENT_FILES):
        return read_trainer_record(folder).as_file() or b"{}\n"
    return None


def _without_locators(text: str) -> str:
    """Return an adapter's handrail.toml without the settings that name folders which its copy does not have."""
    document = tomlkit.parse(text)
    for name in ("subfolder", "adapters", "draft_model"):
        document.pop(name, None)
    return tomlkit.dumps(document)


def _descriptions(folder: Folder) -> list[Path]:
    return folder.fetch(*Lookup(folder, DESCRIPTIONS).names)


def _version_line(places: list[Folder]) -> bytes:
    """Return the line of the nearest card that names a version of transformers, which may decide the token ids."""
    lines = (line for place in places if CARD in place for line in read_start(place.file(CARD)).splitlines())
    return next((line + b"\n" for line in lines if VERSION_IN_CARD.match(line)), b"")


def copy_from_run(root: Path, checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the files that the model takes from its training run's folder, if `root` is one checkpoint of a run."""
    files = checkpoint.files
    runs = [place for place in own_places(files.folder) if not path_in(root, place.path) and place != files.base]
    copies: dict[str, bytes] = {}
    for lookup in model_lookups(checkpoint) if runs else ():
        if lookup.folder not in (*runs, *(run / _MORE_TEMPLATES for run in runs)):
            continue
        for name in lookup.names:
            path, data = (lookup.folder.inside / name).as_posix(), read_start(lookup.folder.file(name))
            if not (root / path).exists():
                copies.setdefault(path, data)
            elif lookup.affects_replies and read_start(root / path) != data:
                raise BundleError(
                    f"Nothing was written, as the model reads both {root / path} and {lookup.folder}/{name}, and a "
                    f"bundle can hold only one. Bundle {root.parent} with --subfolder {root.name}."
                )
    if runs and not (root / ARGUMENTS).exists() and (record := read_trainer_record(files.folder).as_file()):
        copies[ARGUMENTS] = record
    if line := _version_line(runs):
        card = read_start(root / CARD) if (root / CARD).is_file() else b""
        copies |= {} if VERSION_IN_CARD.search(card) else {CARD: card + b"\n" + line}
    return copies


def pin_base(root: Path, checkpoint: Checkpoint) -> tuple[dict[str, str], dict[str, bytes]]:
    """Return the settings and the files that pin an adapter's base on the Hub to the commit that was checked.

    The commit is written wherever the base is named: in the `base_model` setting, or else in adapter_config.json, where
    it lasts only until a trainer saves another adapter.
    """
    files, repo = checkpoint.files, checkpoint.files.base.repo
    if not (config := files.adapter_config) or not (commit := repo.revision):
        return {}, {}
    if checkpoint.settings.base_model:
        return {"base_model": f"{repo.name}@{commit}"} if ID_AND_REVISION.fullmatch(repo.name) else {}, {}
    name = str(config.base_model_name_or_path)
    if commit in name or (name, config.revision) == (repo.name, commit):
        return {}, {}
    values = files.folder.json(ADAPTER_CONFIG) | {"base_model_name_or_path": repo.name, "revision": commit}
    path = files.folder.file(ADAPTER_CONFIG).relative_to(root).as_posix()
    return {}, {path: json.dumps(values, indent=2).encode() + b"\n"}


def pickles(root: Path, checkpoint: Checkpoint) -> list[list[Path]]:
    """Return the served weights inside `root` that torch.save wrote: a list for each file, or for a model's shards."""
    saves = (list(filter(is_pickle, each.paths)) for each in _weights(checkpoint) if path_in(root, each.folder.path))
    return list({save[0]: save for save in saves if save}.values())


def weight_warnings(root: Path, checkpoint: Checkpoint) -> Iterator[str]:
    """Yield a warning for each part of the model's files that the bundle will not serve."""
    base = checkpoint.files.base.repo
    if checkpoint.settings.base_model and base.revision and not ID_AND_REVISION.fullmatch(base.name):
        yield f"The base {base.name} cannot be pinned to a commit. Give --base-model with its owner, as OWNER/NAME."
    for lookup in _weights(checkpoint):
        for file in lookup.paths[:1]:
            if not path_in(root, lookup.folder.path):
                if is_pickle(file) and lookup.folder.repo.revision:
                    yield (
                        f"{lookup.folder}/{file.name} is a pickle, which the default container's torch {PINS['torch']} "
                        "cannot read safely. Download that model into this folder, and name it there to convert it."
                    )
            elif not is_pickle(file) and (unused := originals_of(file)) and not source_of(file):
                yield (
                    f"{unused[0].name} is neither served nor uploaded, because {file.name} lies beside it. If it holds "
                    "the model that you mean, move the safetensors away and run this again."
                )


def _weights(checkpoint: Checkpoint) -> Iterator[Lookup]:
    yield from weight_lookups(checkpoint)
    for each in checkpoint.adapters.values():
        yield from adapter_weight_lookups(each.folder)
    if checkpoint.draft:
        yield from weight_lookups(checkpoint.draft)
