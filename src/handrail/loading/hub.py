"""Repos on the Hugging Face Hub. One request pins the commit and lists it; cached files then cost none."""

import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from handrail.core.errors import LoadError
from handrail.loading.repo import LocalRepo, Repo

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LISTING_SECONDS = 10
_DOWNLOADS_AT_ONCE = 4

logger = logging.getLogger(__name__)


def open_repo(name: str, revision: str | None = None) -> Repo:
    """A folder if there is one of that name, else a Hub id."""
    local = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if os.path.isdir(local):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return LocalRepo(name.rstrip("/") or name, local.absolute())
    if os.path.isfile(local):  # noqa: PTH113
        raise LoadError(f"{name} is a file. Give the folder that holds the model: {local.parent}")
    if address := re.fullmatch(r"https://(?:huggingface|hf)\.co/([^/]+/[^/?#]+).*", name):
        raise LoadError(f"{name} is a web address. Give the Hub id: {address[1]}")
    if not _HUB_ID.fullmatch(name):
        raise LoadError(f"There is no folder {name}. Give a model's folder, or a Hub id such as owner/name.")
    return _open_on_hub(name, revision or "main")


@dataclass(frozen=True)
class HubRepo:
    name: str
    revision: str
    files: frozenset[PurePosixPath]

    @property
    def root(self) -> Path:
        return _cache(self.name) / "snapshots" / self.revision

    def entries(self, folder: PurePosixPath) -> tuple[frozenset[str], frozenset[str]]:
        below = [file.relative_to(folder).parts for file in self.files if folder in file.parents]
        return frozenset(p[0] for p in below if len(p) == 1), frozenset(p[0] for p in below if len(p) > 1)

    def fetch(self, files: Sequence[PurePosixPath]) -> None:
        if absent := [file for file in files if not (self.root / file).exists()]:
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                list(pool.map(self._download, absent))

    def _download(self, file: PurePosixPath) -> None:
        logger.info("Downloading %s from %s.", file, self.name)
        try:
            hf_hub_download(self.name, str(file), revision=self.revision, token=_token())
        except Exception as error:
            raise _refusal(self.name, self.revision, error) or LoadError(
                f"{file} of {self.name} could not be downloaded: {_first_line(error)} "
                "Check the network and the free disk space, and start again."
            ) from error


def _open_on_hub(name: str, revision: str) -> Repo:
    try:
        info = HfApi().model_info(name, revision=revision, token=_token(), timeout=_LISTING_SECONDS)
    except Exception as error:
        # The HTTP client, and so the class of a network error, differs between versions of huggingface_hub.
        if refusal := _refusal(name, revision, error):
            raise refusal from error
        return _open_cached(name, revision, error)
    repo = HubRepo(name, str(info.sha), frozenset(PurePosixPath(file.rfilename) for file in info.siblings or ()))
    _remember(repo, revision)
    return repo


def _remember(repo: HubRepo, revision: str) -> None:
    """Downloads by commit leave no record of the branch, which a later start without a network needs."""
    ref = _cache(repo.name) / "refs" / revision
    try:
        if revision != repo.revision and not (ref.exists() and ref.read_text() == repo.revision):
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(repo.revision)
    except OSError:
        logger.debug("The Hub cache is read-only.")


def _open_cached(name: str, revision: str, error: Exception) -> Repo:
    ref = _cache(name) / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    root = _cache(name) / "snapshots" / commit
    offline = isinstance(error, errors.OfflineModeIsEnabled)
    cause = "HF_HUB_OFFLINE is set" if offline else f"the Hub cannot be reached ({_first_line(error)})"
    if not root.is_dir():
        raise LoadError(
            f"{name} is not a folder and is not in the download cache, and {cause}. "
            "Start once with a network, or give a folder."
        ) from error
    logger.log(logging.INFO if offline else logging.WARNING, "Using the cached copy of %s: %s.", name, cause)
    return LocalRepo(name, root, commit)


def _refusal(name: str, revision: str, error: Exception) -> LoadError | None:
    """What the Hub's answer means, if it gave one."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return LoadError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, and set HF_TOKEN to a token of "
            "that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return LoadError(f"{name} has no revision {revision}. Correct HF_REVISION, or unset it.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return LoadError(
            f"{name} is not a folder, and the Hub shows no such model. Check the spelling. If it is private, set "
            "HF_TOKEN to a token that may read it."
        )
    return None


def _cache(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"


def _token() -> str | None:
    # None lets huggingface_hub use the token of a login.
    return (os.environ.get("HF_TOKEN") or os.environ.get("HF_HUB_TOKEN") or "").strip() or None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
