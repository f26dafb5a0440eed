"""From a model's folder to one that a host can serve. Nothing is written until everything has been checked."""

import itertools
import json
import os
import shutil
import tempfile
import tomllib
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from handrail.core.settings import FILE_NAME, resolve_settings
from handrail.deploy import container, requirements, settings_file
from handrail.deploy.archive import ARCHIVE, build_archive, is_our_archive
from handrail.deploy.errors import BundleError
from handrail.deploy.old_handler import system_prompt_of
from handrail.loading.files import read_start, read_text
from handrail.report import Report, check_model

HANDLER_FILE = "handler.py"
# hf-serve does not put the folder on sys.path. In a Hub cache this file is a link, which must not be followed.
HANDLER = f'''\
"""Serves the model in this folder with Handrail. Its settings are in {FILE_NAME}."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().with_name("{ARCHIVE}")))

import handrail  # noqa: E402


class EndpointHandler(handrail.EndpointHandler):
    """For your own pre- and post-processing, define __call__(self, payload) around super().__call__(payload)."""
'''
# The machine that makes a bundle says nothing of the one that will run it.
_ROOMY = "h100x8"


@dataclass(frozen=True)
class Bundle:
    root: Path
    report: Report
    files: dict[str, bytes]  # all four, as they should be
    displaced: frozenset[str]  # files of the user's, to be kept under another name
    model_folders: list[Path]
    warnings: list[str]


def plan_bundle(
    folder: str,
    settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
    hardware: str | None = None,
    force: bool = False,
) -> Bundle:
    """`settings` go into handrail.toml. `hardware` is the endpoint's, as `handrail check` names it."""
    root, settings = _root(folder), settings or {}
    old = _settings_text(root, settings)
    text, displaced = _choose_settings(old, preset, force)
    handler, remarks = _bytes(root / HANDLER_FILE), list[str]()
    if preset and "system_prompt" not in settings:
        text, remarks = _keep_system_prompt(text, preset, [handler, _bytes(root / f"{HANDLER_FILE}.bak")])
    text = settings_file.with_values(text, settings)

    # One that loads the archive began as ours, and may hold the user's subclass by now.
    theirs = handler is not None and ARCHIVE.encode() not in handler
    foreign = {HANDLER_FILE: theirs, ARCHIVE: (root / ARCHIVE).exists() and not is_our_archive(root / ARCHIVE)}
    displaced |= {name for name, is_foreign in foreign.items() if is_foreign}
    if displaced and not force:
        names = " and ".join(sorted(displaced))
        raise BundleError(f"{root} has its own {names}. Add --force to replace that, with a copy kept as NAME.bak.")
    if handler is None or force:
        displaced |= {HANDLER_FILE} if handler not in (None, HANDLER.encode()) else set()
        handler = HANDLER.encode()

    report = _check(root, old or "", text, settings, hardware or _ROOMY)
    if report.fault or not report.model:
        raise BundleError(f"Nothing was written, as the model cannot be served. {report.fault}")
    if not hardware:
        report.hardware = report.plan = None

    listed = read_text(root / requirements.FILE) if (root / requirements.FILE).exists() else ""
    merged = requirements.merge(listed, "bitsandbytes" in report.requirements)
    warnings = [
        *container.surprises(root, report.model, resolve_settings(settings).trust_remote_code),
        *(container.unmet(line) for line in report.requirements if line != "bitsandbytes" and line not in listed),
        *requirements.hazards(merged),
        *settings_file.not_extending(text),
        *remarks,
    ]
    report.requirements = []
    files = {
        ARCHIVE: build_archive(),
        requirements.FILE: _encoded(root / requirements.FILE, listed, merged),
        FILE_NAME: _encoded(root / FILE_NAME, old, text),
        HANDLER_FILE: handler,  # last, since it is what makes a host look for the others
    }
    return Bundle(root, report, files, frozenset(displaced), container.model_folders(root, report.model), warnings)


def write_bundle(bundle: Bundle) -> dict[str, str]:
    """Says what became of each file."""
    outcomes = {}
    for name, data in bundle.files.items():
        file = bundle.root / name
        before = _bytes(file)
        outcomes[name] = "unchanged" if before == data else "written" if before is None else "updated"
        if before == data:
            continue
        try:
            if name in bundle.displaced:
                outcomes[name] = f"replaced; yours is now {_back_up(file).name}"
            _replace(file, data)
        except OSError as error:
            raise BundleError(f"{file} cannot be written: {error.strerror}. Mend that, or bundle a copy.") from None
    return outcomes


def _check(root: Path, old: str, new: str, settings: Mapping[str, Any], hardware: str) -> Report:
    """The folder as it will be, with `new` for its settings in place of `old`."""
    values = settings_file.values_of(new)
    arguments = values | dict(settings)
    if settings_file.values_of(old).keys() <= values.keys():
        return check_model(str(root), arguments, hardware, False)
    # No argument can unset a line of the old file, so links to all else are checked. As a sibling, they keep "../base".
    try:
        beside = root.parent if os.access(root.parent, os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix=".handrail-", dir=beside) as twin:
            for entry in root.iterdir():
                if entry.name.lower() != FILE_NAME:
                    Path(twin, entry.name).symlink_to(entry, entry.is_dir())
            Path(twin, FILE_NAME).write_text(new, "utf-8")
            report = check_model(twin, arguments, hardware, False)
    except OSError as error:
        raise BundleError(
            f"The new settings cannot be checked beside the old: {error}. Move {root / FILE_NAME} away first."
        ) from None
    twin_text, root_text = (json.dumps(str(path))[1:-1] for path in (twin, root))
    return Report(**json.loads(json.dumps(asdict(report)).replace(twin_text, root_text)))


def _root(folder: str) -> Path:
    root = Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111 (Path.expanduser raises on ~nobody)
    if not folder or not root.is_dir():
        raise BundleError(
            f"There is no folder {folder}. Give the model's folder; for a model on the Hub, first run "
            "`hf download OWNER/NAME --local-dir FOLDER`."
        )
    return root


def _settings_text(root: Path, settings: Mapping[str, Any]) -> str | None:
    file = root / FILE_NAME
    resolve_settings(settings, file if file.exists() else None)  # so that all that follows may trust both
    return read_text(file) if file.exists() else None


def _choose_settings(old: str | None, preset: str | None, force: bool) -> tuple[str, set[str]]:
    """Only a preset displaces the user's settings, and not the preset that they began from, unless forced."""
    if preset is None:
        return settings_file.STARTER if old is None else old, set()
    new = settings_file.preset_text(preset)
    if old is None:
        return new, set()
    if settings_file.is_start_of(old, new) and not force:
        return old, set()
    untouched = old in (settings_file.STARTER, *settings_file.presets().values())
    return settings_file.replaced(old, new), set() if untouched else {FILE_NAME}


def _keep_system_prompt(text: str, preset: str, handlers: list[bytes | None]) -> tuple[str, list[str]]:
    """A preset's system prompt only holds the place of the one that the model was trained with."""
    ours = tomllib.loads(settings_file.preset_text(preset)).get("system_prompt")
    if ours is None or tomllib.loads(text).get("system_prompt") != ours:
        return text, []
    if found := next(filter(None, map(system_prompt_of, filter(None, handlers))), None):
        return settings_file.with_values(text, {"system_prompt": found}), []
    return text, [
        f"No system prompt could be read from a {HANDLER_FILE} of yours, so {FILE_NAME} has the preset's. "
        "If the model was trained with another, give it with --system-prompt."
    ]


def _bytes(file: Path) -> bytes | None:
    return read_start(file) if file.exists() else None


def _encoded(file: Path, old: str | None, new: str) -> bytes:
    """An unchanged file keeps its very bytes, and a changed one its line endings."""
    before = _bytes(file)
    if before is not None and new == old:
        return before
    return new.replace("\n", "\r\n" if before and b"\r" in before else "\n").encode()


def _back_up(file: Path) -> Path:
    names = (file.with_name(f"{file.name}{f'.{n}' if n else ''}.bak") for n in itertools.count())
    return Path(shutil.copyfile(file, next(name for name in names if not name.exists())))


def _replace(file: Path, data: bytes) -> None:
    """Never half a file, and never a write through a link into the Hub's cache."""
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
