"""The choice of a bundle's files to upload: what serving needs, the card, the licence, and what `--include` adds."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from handrail.checkpoint.adapter_config import FILE as ADAPTER_CONFIG
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import BundleError
from handrail.core.settings_format import FILE_NAME
from handrail.deploy.bundle import ARCHIVE
from handrail.deploy.card import is_card, without_local_paths
from handrail.deploy.container import REQUIREMENTS, download_warnings
from handrail.deploy.model_files import path_in, served_paths, trained_places, trainer_records
from handrail.handler.file import HANDLER_FILE
from handrail.repo.code_files import named_files, with_imports
from handrail.repo.folder import read_start, read_text

NOT_UPLOADED = "The bundle is written, but nothing was uploaded:"
_LICENCE = re.compile(
    r"((licen[cs]e|copying)([-_.](apache|mit|model|code|weights))?|notice|use_policy)(\.(md|txt|rst))?", re.IGNORECASE
)
_SECRET_NAME = re.compile(
    r"\..*|.*\.(env|pem|key|p12|pfx)|.*(credential|secret|password|service.?account|api.?key).*|(.*[-_])?token\.\w+",
    re.IGNORECASE,
)
# Names of data sets and logs. A handler that imports a training script for its prompt can seem to read those too.
_DATA_NAME = re.compile(
    r"(.*[-_./])?(train(ing)?|val(id(ation)?)?|eval|test|datasets?|logs?)([-_./].*)?", re.IGNORECASE
)
# The access tokens of the Hub, GitHub, AWS, OpenAI and Anthropic.
_TOKEN = rb"\b(?:hf_[A-Za-z0-9]{30,}|gh[po]_[A-Za-z0-9]{36}|github_pat_\w{40,}|AKIA[A-Z0-9]{16}|sk-[\w-]{40,})"
# The password in scheme://user:password@host. It does not match a port, ${NAME}, $NAME, {name}, <name> or %s.
_PASSWORD = rb"""://[^\s/:"']*:(?!\d+[?#,;]|\$[A-Z_][A-Z\d_]*@|%(?:\(\w+\))?s@|\*+@)[^\s/@"'{}<>]+@[\w\[{$%]"""
_SECRET = re.compile(b"|".join((_TOKEN, _PASSWORD, rb"-----BEGIN [A-Z ]*PRIVATE KEY-----")))
_LOCAL_BASE = re.compile(rb'("base_model_name_or_path"\s*:\s*)"(?:[/~\\]|[A-Za-z]:)(?:[^"\\]|\\.)*"')
_SEARCHED_BYTES = 4_000_000


@dataclass
class Upload:
    root: Path
    # Each file or its edited contents, by path in the repo.
    files: dict[str, Path | bytes] = field(default_factory=dict)
    by_name: set[str] = field(default_factory=set)  # the paths that `--include` names exactly
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def read(self, path: str) -> bytes:
        return content if isinstance(content := self.files[path], bytes) else read_start(content)

    @property
    def size(self) -> int:
        return sum(len(each) if isinstance(each, bytes) else each.stat().st_size for each in self.files.values())

    @property
    def left_out(self) -> list[str]:
        """Return the paths that are not uploaded. A folder from which nothing is uploaded is one entry."""
        folders = {parent.as_posix() for path in self.files for parent in PurePosixPath(path).parents}
        entries = {each.relative_to(self.root).as_posix(): each for f in folders for each in (self.root / f).iterdir()}
        rest = entries.keys() - self.files.keys() - folders
        return sorted(f"{path}/" if entries[path].is_dir() else path for path in rest)


def select_files(root: Path, checkpoint: Checkpoint, include: Sequence[str] = ()) -> Upload:
    """Choose the files to upload from the bundle in `root`. `include` holds further paths or patterns inside it."""
    upload = Upload(root)
    modules = with_imports(root, [root / HANDLER_FILE])
    served = served_paths(root, checkpoint)
    code = _paths(root, modules)
    paths = served | {ARCHIVE, FILE_NAME, REQUIREMENTS} | {path for path in code if not _has_secret_name(path)}
    upload.by_name = by_name = _paths(root, (file for each in include if (file := root / each).is_file()))

    named = _paths(root, named_files(root, modules) | _named_requirements(root))
    asked = _paths(root, (file for pattern in include for file in _matches(root, pattern)))
    for path in sorted((_paths(root, papers_of(root, checkpoint)) | code | named | asked) - paths - by_name):
        if _leads_outside(root, root / path):
            upload.warnings.append(f"{path} is a link that leads out of the folder. {_left_out(path)}")
        elif _has_secret_name(path) or (path in named | asked and _holds_secret(root / path)):
            upload.warnings.append(f"{path} seems to hold a secret. {_left_out(path)}")
        elif path in named - asked - code and _DATA_NAME.fullmatch(path):
            upload.warnings.append(f"The code names {path}, which seems to be a data set or a log. {_left_out(path)}")
        else:
            paths.add(path)

    for path in sorted(paths | by_name):
        upload.files[path] = root / path if path in by_name else _without_secrets(upload, path, path in served)
        if is_card(PurePosixPath(path).name):
            upload.files[path] = _card(root / path, checkpoint)
    for path, record in trainer_records(root, checkpoint).items():
        if path not in by_name:
            upload.files[path] = record
            upload.notes.append(f"The uploaded {path} holds only those of the trainer's arguments that serving needs.")
    upload.warnings += download_warnings((named | code) & upload.files.keys() - served)
    return upload


def papers_of(root: Path, checkpoint: Checkpoint) -> set[Path]:
    """Return the licences and the model cards that lie in `root` beside the served files."""
    folders = {root / PurePosixPath(path).parent for path in served_paths(root, checkpoint)} | {root}
    papers = {file for folder in folders for file in folder.iterdir() if _LICENCE.fullmatch(file.name)}
    places = {root, *(root / place for place in trained_places(root, checkpoint))}
    return papers | {file for place in places for file in place.iterdir() if is_card(file.name)}


def without_local_bases(upload: Upload) -> dict[str, bytes]:
    """Return the adapters' configs that name their base by an absolute path, without that path."""
    configs: dict[str, bytes] = {}
    for path in upload.files:
        if PurePosixPath(path).name == ADAPTER_CONFIG:
            data, count = _LOCAL_BASE.subn(rb"\1null", upload.read(path))
            configs |= {path: data} if count else {}
    return configs


def _paths(root: Path, files: Iterable[Path]) -> set[str]:
    return {path for file in files if file.is_file() and (path := path_in(root, file))}


def _matches(root: Path, pattern: str) -> Iterator[Path]:
    """Yield the files that one `--include` matches. Hidden files count only if they are named exactly."""
    try:
        found = [root / pattern] if (root / pattern).exists() else list(root.glob(pattern))
    except (ValueError, NotImplementedError, OSError):  # a malformed or absolute pattern
        found = []
    if not found or not all(path_in(root, each) for each in found):
        raise BundleError(f"{NOT_UPLOADED} --include {pattern} names nothing inside {root}. Give a path from there.")
    for each in found:
        start = each if each == root / pattern else root
        files = each.rglob("*") if each.is_dir() else [each]
        yield from (file for file in files if not any(part.startswith(".") for part in file.relative_to(start).parts))


def _named_requirements(root: Path) -> set[Path]:
    """Return the wheels, archives and other requirements files that requirements.txt names by path."""
    words = re.sub(r"#.*", "", read_text(root / REQUIREMENTS)).split()
    paths = (word.removeprefix("/repository/") for word in words)  # which is where the default container has the repo
    return {root / path for path in paths if path.endswith((".txt", ".whl", ".zip", ".tar.gz"))}


def _leads_outside(root: Path, file: Path) -> bool:
    """Return whether `file` is a link to somewhere outside `root`.

    Every file of a snapshot in the Hub's cache is a link to a blob of the same repo, which counts as inside.
    """
    homes = [root, *(folder.parent / "blobs" for folder in root.parents if folder.name == "snapshots")]
    return not any(map(file.resolve().is_relative_to, homes))


def _left_out(path: str) -> str:
    return f"It is left out. To upload it all the same, add --include {path}."


def _has_secret_name(path: str) -> bool:
    return _SECRET_NAME.fullmatch(PurePosixPath(path).name) is not None


def _holds_secret(file: Path) -> bool:
    return file.suffix != ".safetensors" and _SECRET.search(read_start(file, _SEARCHED_BYTES)) is not None


def _without_secrets(upload: Upload, path: str, is_served: bool) -> Path | bytes:
    """Return a required file for upload, or raise BundleError if it holds a secret.

    A served config may have recorded the token that its model was loaded with. Its contents are returned without that.
    """
    if not _holds_secret(file := upload.root / path):
        return file
    data = re.sub(rb'(token"\s*:\s*)"' + _TOKEN + b'"', rb"\1null", read_start(file))
    if not (is_served and path.endswith("config.json")) or _SECRET.search(data):
        raise BundleError(
            f"{NOT_UPLOADED} {path} holds an access token, a private key or a URL with a password. Take it out, and "
            f"give it to the endpoint as a variable. To upload the file as it is, add --include {path}."
        )
    upload.notes.append(f"The uploaded {path} lacks the access token that yours holds.")
    return data


def _card(file: Path, checkpoint: Checkpoint) -> bytes:
    try:
        return without_local_paths(file, str(checkpoint.files.base) if checkpoint.files.adapter_config else None)
    except UnicodeDecodeError:
        raise BundleError(f"{NOT_UPLOADED} {file} is not UTF-8 text. Save it as UTF-8.") from None
