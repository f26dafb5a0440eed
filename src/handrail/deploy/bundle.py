"""`handrail bundle`, which makes a model's folder servable by a host. It writes nothing until all is checked."""

import io
import itertools
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files as package_files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from handrail.batch.model import without_settings_warnings
from handrail.check.report import Report, check_model
from handrail.check.training.findings import DataReport
from handrail.check.training.run import TrainingData
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.conversion import convert
from handrail.checkpoint.places import run_of
from handrail.checkpoint.run_settings import LOCATORS, settings_file_of
from handrail.core.errors import BundleError
from handrail.core.files import write_atomically
from handrail.core.settings import ENV_PREFIX, GenerationSettings, PromptSettings
from handrail.core.settings_format import FILE_NAME
from handrail.core.settings_sources import SettingsSources
from handrail.core.version import VERSION
from handrail.deploy import container, model_files, settings_file
from handrail.deploy.as_trained import with_training_settings
from handrail.handler.file import HANDLER_FILE, overrides_call, syntax_error, unused_warning
from handrail.opening.checkpoint import open_checkpoint
from handrail.repo.folder import Folder, read_start, read_text
from handrail.repo.locate import open_repo
from handrail.service.hooks.methods import CUSTOM_CALL_WARNING

# The archive of Handrail's own code. Unlike a folder, one file passes the host's download filter whatever its members
# are called, costs one request at each start, and leaves nothing stale behind after an upgrade.
ARCHIVE = "handrail.zip"
_STAMP = b"Written by `handrail bundle`, version "
# The bundle's handler.py. hf-serve does not put the folder on sys.path, so it does that itself. In a Hub cache this
# file is a link, which must not be resolved.
HANDLER = f'''\
"""Serves the model in this folder with Handrail. Its settings are in {FILE_NAME}."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().with_name("{ARCHIVE}")))

import handrail  # noqa: E402


class EndpointHandler(handrail.EndpointHandler):
    """For your own code on every route, define preprocess(self, request) and postprocess(self, request, text)."""
'''
# The hardware to plan for if none is given. It is large, as the machine that makes a bundle says nothing of its host.
_DEFAULT_HARDWARE = "h100x8"


@dataclass(frozen=True)
class Bundle:
    root: Path
    report: Report
    files: dict[str, bytes]  # the contents to write, keyed by path from the root
    displaced: frozenset[str]  # the user's files that will be replaced, and kept as .bak copies
    pickles: list[list[Path]]  # weights to convert to safetensors: each list is one file, or the shards of one model
    trusted: bool
    warnings: list[str]
    training: DataReport | None  # the comparison with the training rows, before its fix was made

    def open_written(self) -> Checkpoint:
        """Open the model as the written bundle describes it."""
        values = settings_file.values_of(read_text(self.root / FILE_NAME))
        with without_settings_warnings():
            return open_checkpoint(str(self.root), values | {"trust_remote_code": self.trusted})


def plan_bundle(
    folder: str,
    settings: Mapping[str, Any] | None = None,
    preset: str | None = None,
    hardware: str | None = None,
    force: bool = False,
    training: TrainingData | None = None,
) -> Bundle:
    """Check the model in `folder`, and return the bundle to write. Raise BundleError if it cannot be made.

    `settings` go into handrail.toml. `hardware` is the endpoint's, as `handrail check` names it. With `force`, the
    user's own files may be replaced. With `training`, the file also gets the settings that those rows call for.
    """
    root, settings = _root(folder), settings or {}
    remarks: list[str] = []
    file = settings_file_of(given := Folder(open_repo(str(root))), remarks)
    sources = SettingsSources(settings, warn=False).with_file(file)  # validates both, for all that follows
    trusted = sources.resolve().trust_remote_code
    old = read_text(file) if isinstance(file, Path) else file
    text, displaced = settings_file.choose_settings(old, preset, force)
    if isinstance(file, str) and displaced:  # the settings came from the training run's file, which is never changed
        if not force:
            raise BundleError(f"{remarks[0]} Add --force to use the preset's instead.")
        displaced, remarks = set(), []
    handler = _bytes(root / HANDLER_FILE)
    if handler is None and (run := run_of(given)) and unused_warning(str(run.path)):
        remarks.append(f"{run}/{HANDLER_FILE} has code of its own, which this bundle lacks. Copy it in to keep that.")
    about_preset: list[str] = []
    if preset and "system_prompt" not in settings:
        handlers = [handler, _bytes(root / f"{HANDLER_FILE}.bak")]
        text, about_preset = settings_file.keep_system_prompt(text, preset, handlers)
        remarks += about_preset
    text = settings_file.with_values(text, settings)
    # The host lacks this machine's environment, so variables that choose the model are saved as flags would be.
    variables = SettingsSources({}, warn=False).resolve()
    unwritten = variables.model_fields_set - settings_file.values_of(text).keys()
    settings = {name: getattr(variables, name) for name in LOCATORS if name in unwritten} | dict(settings)
    text = settings_file.with_values(text, settings)
    remarks += _variable_warnings(unwritten)
    adapters = model_files.find_adapters(root, sources.resolve().adapters if "adapters" in settings else {})
    homes, copies = model_files.copy_adapters(root, adapters, trusted)
    text = settings_file.with_values(text, {"adapters": homes} if homes else {})

    # A handler.py that loads the archive began as Handrail's, and may hold the user's subclass by now.
    theirs = handler is not None and ARCHIVE.encode() not in handler
    foreign = {HANDLER_FILE: theirs, ARCHIVE: (root / ARCHIVE).exists() and not _is_our_archive(root / ARCHIVE)}
    foreign |= {name: _bytes(root / name) not in (None, data) for name, data in copies.items()}
    displaced |= {name for name, is_foreign in foreign.items() if is_foreign}
    if displaced and not force:
        names = " and ".join(sorted(displaced))
        raise BundleError(f"{root} has its own {names}. Add --force to replace that, and keep a .bak copy.")
    if handler is None or force:
        displaced |= {HANDLER_FILE} if handler not in (None, HANDLER.encode()) else set()
        handler = HANDLER.encode()
    if fault := syntax_error(handler):
        raise BundleError(f"Nothing was written, as {root / HANDLER_FILE} {fault}")
    if overrides_call(handler) and settings_file.values_of(text).get("extend_host"):
        remarks.append(CUSTOM_CALL_WARNING)

    compared = None
    if training:
        before = settings_file.values_of(text)
        text, compared = with_training_settings(root, text, settings, unwritten, handler, training)
        displaced |= {FILE_NAME} if isinstance(file, Path) and before.keys() & compared.fix.keys() else set()
        if "system_prompt" in compared.fix:  # so the preset's is not in use
            remarks = [each for each in remarks if each not in about_preset]
        remarks += compared.unmended

    # The file's values are passed as arguments too, so that they outweigh this machine's variables.
    arguments = settings_file.values_of(text) | dict(settings)
    report = check_model(str(root), arguments, hardware or _DEFAULT_HARDWARE, generate=False, settings_text=text)
    if report.fault or not report.model:
        raise BundleError(f"Nothing was written, as the model cannot be served. {report.fault}")
    # Name the folder, or a search would also find the copied adapters.
    if copies and (inside := Path(report.model["folder"]).relative_to(root)).parts:
        text = settings_file.with_values(text, {"subfolder": inside.as_posix()})
    if not hardware:
        report.hardware = report.plan = None
    if not homes:  # adapters that handrail.toml names must lie inside the folder
        model_files.find_adapters(root, settings_file.values_of(text).get("adapters", {}), only_in_repo=True)

    with without_settings_warnings():
        checkpoint = open_checkpoint(str(root), arguments, text)
    pinned_settings, pinned_files = model_files.pin_base(root, checkpoint)
    text = settings_file.with_values(text, pinned_settings)
    copies |= model_files.copy_from_run(root, checkpoint) | pinned_files
    displaced |= pinned_files.keys()

    listed = read_text(root / container.REQUIREMENTS) if (root / container.REQUIREMENTS).exists() else ""
    merged = container.merge_requirements(listed, "bitsandbytes" in report.requirements)
    unmet = [line for line in report.requirements if line != "bitsandbytes" and line not in listed]
    warnings = [
        *container.model_warnings(root, report.model, trusted),
        *container.download_warnings({*model_files.served_paths(root, checkpoint), *copies}),
        *model_files.weight_warnings(root, checkpoint),
        *map(container.unmet_warning, unmet),
        *container.requirement_warnings(merged),
        *settings_file.extend_host_warnings(text),
        *remarks,
    ]
    report.requirements = []
    files = copies | {
        ARCHIVE: _build_archive(),
        container.REQUIREMENTS: _encoded(root / container.REQUIREMENTS, listed, merged),
        FILE_NAME: _encoded(root / FILE_NAME, old, text),
        HANDLER_FILE: handler,  # last, since it is what makes a host look for the others
    }
    pickles = model_files.pickles(root, checkpoint)
    return Bundle(root, report, files, frozenset(displaced), pickles, trusted, warnings, compared)


def write_bundle(bundle: Bundle) -> dict[str, str]:
    """Write the bundle, and return what became of each file."""
    outcomes: dict[str, str] = {}
    for pickles in bundle.pickles:
        try:
            written = convert(pickles, bundle.trusted)
        except OSError as error:
            raise BundleError(
                f"{pickles[0]} cannot be converted to safetensors: {error.strerror}. Mend that, or bundle a copy."
            ) from None
        outcome = f"converted from {pickles[0].name if len(pickles) == 1 else 'the .bin shards'}, which you still have"
        outcomes |= {model_files.path_in(bundle.root, file) or str(file): outcome for file in written}
    for name, data in bundle.files.items():
        file = bundle.root / name
        before = _bytes(file)
        outcomes[name] = "unchanged" if before == data else "written" if before is None else "updated"
        if before == data:
            continue
        try:
            if name in bundle.displaced:
                outcomes[name] = f"replaced; yours is now {_back_up(file).name}"
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, data)  # this replaces a link, and so never writes into the Hub's cache
        except OSError as error:
            raise BundleError(f"{file} cannot be written: {error.strerror}. Mend that, or bundle a copy.") from None
    return outcomes


def _root(folder: str) -> Path:
    root = Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111 (Path.expanduser raises on ~nobody)
    if not folder or not root.is_dir():
        raise BundleError(
            f"There is no folder {folder}. Give the model's folder; for a model on the Hub, first run "
            "`hf download OWNER/NAME --local-dir FOLDER`."
        )
    return root


def _variable_warnings(names: set[str]) -> Iterator[str]:
    """Yield a warning for each variable that shapes prompts or replies here, but is not saved in the bundle."""
    shaping = {*GenerationSettings.model_fields, *PromptSettings.model_fields} - {"do_sample"}
    for name in sorted(names & shaping):
        yield f"{ENV_PREFIX}{name.upper()} is set here, and is not in the bundle. Give it as a flag to put it there."


def _bytes(file: Path) -> bytes | None:
    return read_start(file) if file.exists() else None


def _encoded(file: Path, old: str | None, new: str) -> bytes:
    """Return the bytes to write for the text `new`: the file's own if unchanged, and else with its line endings."""
    before = _bytes(file)
    if before is not None and new == old:
        return before
    return new.replace("\n", "\r\n" if before and b"\r" in before else "\n").encode()


def _back_up(file: Path) -> Path:
    names = (file.with_name(f"{file.name}{f'.{n}' if n else ''}.bak") for n in itertools.count())
    return Path(shutil.copyfile(file, next(name for name in names if not name.exists())))


def _build_archive() -> bytes:
    """Return Handrail's package as a zip file. The same code gives the same bytes, so a repeated push uploads none."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = _STAMP + VERSION.encode()
        for name, data in sorted(_members(package_files("handrail"), "handrail")):
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _is_our_archive(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.comment.startswith(_STAMP)
    except (OSError, zipfile.BadZipFile):
        return False


def _members(folder: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            yield from _members(entry, f"{prefix}/{entry.name}")
        else:
            yield f"{prefix}/{entry.name}", entry.read_bytes()
