"""Writes the parts of a tuned folder that tuning leaves as they are, and its draft tables."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from handrail.checkpoint.adapter_config import FILE as ADAPTER_CONFIG
from handrail.checkpoint.base_match import MERGED_ADAPTER
from handrail.checkpoint.checkpoint import Checkpoint, NamedAdapter
from handrail.checkpoint.draft_file import DRAFT_FILE, encode_draft_file, model_digest
from handrail.checkpoint.inventory import Lookup, all_lookups, model_lookups
from handrail.checkpoint.run_settings import LOCATORS, settings_file_of
from handrail.core.draft_table import DraftTable
from handrail.core.settings_format import FILE_NAME, FORMAT_VERSION
from handrail.deploy import model_files, settings_file
from handrail.deploy.card import is_card
from handrail.deploy.container import REQUIREMENTS
from handrail.deploy.standalone import write_json
from handrail.deploy.upload import papers_of
from handrail.handler.file import HANDLER_FILE
from handrail.repo.code_files import named_files, with_imports
from handrail.repo.folder import Folder, read_text

# The flags that describe the machine that tunes, and so are not saved.
_OF_THIS_MACHINE = ("device", "threads")
# The settings that name the model's files. The tuned folder gets its own values for them.
NAMES_FILES = (*LOCATORS, "draft_model")


def copy_model(checkpoint: Checkpoint, flags: Mapping[str, Any], out: Path) -> None:
    """Copy the model as it is served, with `flags` among its settings. An adapter's base stays where it is."""
    root, files, settings = _root(checkpoint), checkpoint.files, checkpoint.settings
    _copy_lookups(root, all_lookups(checkpoint), out)
    _copy(root, papers_of(root, checkpoint), out)
    locators, pinned = model_files.pin_base(root, checkpoint)
    homes, adapters = _copy_adapters(checkpoint, root)
    _write(out, model_files.trainer_records(root, checkpoint) | model_files.copy_from_run(root, checkpoint))
    _write(out, pinned | adapters)
    values: dict[str, Any] = {"base_model": settings.base_model, "use_adapter": settings.use_adapter, **locators}
    values |= {"subfolder": files.folder.inside.as_posix() if files.folder.inside.parts else None, "adapters": homes}
    if files.adapter_config and (base := _path_of(root, files.base)):
        if settings.base_model:
            values["base_model"] = base
        else:
            config = files.folder.json(ADAPTER_CONFIG) | {"base_model_name_or_path": base, "revision": None}
            write_json(out / files.folder.inside / ADAPTER_CONFIG, config)
    _finish(checkpoint, {**flags, **values, "draft_model": _draft_model(checkpoint)}, out)


def complete_rounded(checkpoint: Checkpoint, flags: Mapping[str, Any], quantize: str, out: Path) -> None:
    """Add the settings, the owner's code and the named adapters to a folder of rounded weights."""
    root = _root(checkpoint)
    _copy(root, (file for file in papers_of(root, checkpoint) if file.parent == root and not is_card(file.name)), out)
    if checkpoint.draft:
        _copy_lookups(root, model_lookups(checkpoint.draft), out)
    if checkpoint.adapter:
        config = json.loads((out / "config.json").read_bytes())
        write_json(out / "config.json", config | {MERGED_ADAPTER: model_digest(checkpoint.weights, checkpoint.adapter)})
    homes, adapters = _copy_adapters(checkpoint, out)
    _write(out, adapters)
    draft_model = checkpoint.draft and _draft_model(checkpoint)  # `self` would be a copy of the same weights
    values = dict.fromkeys(LOCATORS) | {"adapters": homes, "draft_model": draft_model, "quantize": quantize}
    _finish(checkpoint, {**flags, **values}, out)


def write_tables(tuned: Checkpoint, tables: Mapping[str | None, DraftTable]) -> None:
    """Write each table beside its version in the folder that `tuned` was opened from. None is the model itself."""
    for name, table in tables.items():
        version: Checkpoint | NamedAdapter = tuned if name is None else tuned.adapters[name]
        folder = tuned.files.folder if name is None else tuned.adapters[name].folder
        (folder.path / DRAFT_FILE).write_bytes(encode_draft_file(table, model_digest(tuned.weights, version.adapter)))


def _finish(checkpoint: Checkpoint, values: Mapping[str, Any], out: Path) -> None:
    """Write the owner's code, and handrail.toml with `values` in it. A value that names no files is taken out."""
    root, given = _root(checkpoint), Folder(checkpoint.files.folder.repo)
    if HANDLER_FILE in given:
        given.fetch(*(name for name in given.files if name.endswith(".py") or name == REQUIREMENTS))
        modules = with_imports(root, [root / HANDLER_FILE])
        _copy(root, {*modules, *named_files(root, modules), root / REQUIREMENTS}, out)
    file = settings_file_of(given, [])
    text = read_text(file) if isinstance(file, Path) else file
    unset = [name for name in NAMES_FILES if values[name] in (None, {})]
    values = {name: value for name, value in values.items() if name not in (*unset, *_OF_THIS_MACHINE)}
    if text is not None or values:
        if text is None:  # the starter sets extend_host, which would open routes beside the owner's handler
            text = f"format_version = {FORMAT_VERSION}\n" if HANDLER_FILE in given else settings_file.STARTER
        text = settings_file.without(text, unset)
        (out / FILE_NAME).write_text(settings_file.with_values(text, values), encoding="utf-8")


def _root(checkpoint: Checkpoint) -> Path:
    return checkpoint.files.folder.repo.root.resolve()


def _path_of(root: Path, folder: Folder) -> str | None:
    """Return the path by which the tuned folder finds another model, or None if that is another repo on the Hub."""
    return model_files.path_in(root, folder.path) or (None if folder.repo.revision else str(folder.path.resolve()))


def _draft_model(checkpoint: Checkpoint) -> str | None:
    draft = checkpoint.draft
    return (draft and _path_of(_root(checkpoint), draft.files.folder)) or checkpoint.settings.draft_model


def _copy_adapters(checkpoint: Checkpoint, root: Path) -> tuple[dict[str, str], dict[str, bytes]]:
    folders = {name: each.folder for name, each in checkpoint.adapters.items()}
    return model_files.copy_adapters(root, folders, checkpoint.settings.trust_remote_code)


def _copy_lookups(root: Path, lookups: Iterable[Lookup], out: Path) -> None:
    inside = (lookup for lookup in lookups if model_files.path_in(root, lookup.folder.path))
    _copy(root, (file for lookup in inside for file in lookup.folder.fetch(*lookup.names)), out)


def _copy(root: Path, files: Iterable[Path], out: Path) -> None:
    """Copy those files that lie in `root` to the same places in `out`, unless it has them already."""
    for file in files:
        if file.is_file() and (path := model_files.path_in(root, file)) and not (out / path).exists():
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, out / path)


def _write(out: Path, files: Mapping[str, bytes]) -> None:
    for path, data in files.items():
        (out / path).parent.mkdir(parents=True, exist_ok=True)
        (out / path).write_bytes(data)
