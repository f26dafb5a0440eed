"""Repos on the Hugging Face Hub. One request pins the commit and lists it; cached files then cost none.

The listing lets a model be found among a trainer's checkpoints, and checked and planned for from its headers, before
anything is downloaded. `snapshot_download` would ask for the listing again at each call.
"""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

from handrail.core import faults
from handrail.core.errors import LoadError
from handrail.core.files import write_atomically
from handrail.repo.folder import Header, LocalRepo, Repo
from handrail.repo.tensor_files import MAX_HEADER

_TIMEOUT_SECONDS = 10
_BACKOFF_SECONDS = (1, 2, 4)  # before each retry, unless the Hub asks for longer
_LONGEST_WAIT_SECONDS = 300  # the Hub counts requests in windows of this length
_LONGEST_WAIT_WITH_A_COPY_SECONDS = 60
_HEADER_GUESS = 100_000  # the bytes to ask for first, which are enough for most headers
_DOWNLOADS_AT_ONCE = 4

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class HubRepo:
    """One commit of a repo on the Hub. Its files are downloaded into huggingface_hub's cache as they are needed."""

    name: str
    revision: str
    files: frozenset[PurePosixPath]
    cut_off: str | None = None  # why nothing can be downloaded, where that is known already

    @property
    def root(self) -> Path:
        return _cache(self.name) / "snapshots" / self.revision

    def entries(self, folder: PurePosixPath) -> tuple[frozenset[str], frozenset[str]]:
        below = [file.relative_to(folder).parts for file in self.files if folder in file.parents]
        return frozenset(p[0] for p in below if len(p) == 1), frozenset(p[0] for p in below if len(p) > 1)

    def fetch(self, files: Sequence[PurePosixPath]) -> None:
        if absent := [file for file in files if not (self.root / file).exists()]:
            if self.cut_off:
                raise LoadError(
                    f"{absent[0]} of {self.name} is not in the download cache, and {self.cut_off}. Start once with a "
                    "network, or give a folder."
                )
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                list(pool.map(self._download, absent))

    def peek(self, files: Sequence[PurePosixPath]) -> list[Header] | None:
        cached = all((self.root / file).exists() for file in files)
        if cached or self.cut_off or any(file.suffix != ".safetensors" for file in files):
            return None
        try:
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
                return list(pool.map(self._header, files))
        except Exception as error:
            logger.debug("No header could be had (%s). The whole file will show why.", _first_line(error))
            return None

    def _header(self, file: PurePosixPath) -> Header:
        # huggingface_hub 0.30 reads a header with no timeout, and so may wait for ever.
        start = retried(partial(self.read_range, file, 0, _HEADER_GUESS))
        end = 8 + int.from_bytes(start[:8], "little")
        if len(start) < end <= MAX_HEADER:
            start = retried(partial(self.read_range, file, 0, end))
        entries = json.loads(start[8:end])
        return {name: (entry["dtype"], entry["shape"]) for name, entry in entries.items() if name != "__metadata__"}

    def read_range(self, file: PurePosixPath, start: int, count: int) -> bytes:
        """Return `count` bytes of a file from the offset `start`, without downloading the rest."""
        url = hf_hub_url(self.name, str(file), revision=self.revision)
        headers = build_hf_headers(token=hub_token()) | {"Range": f"bytes={start}-{start + count - 1}"}
        response = get_session().get(url, headers=headers, timeout=_TIMEOUT_SECONDS)
        response.raise_for_status()
        return response.content

    def _download(self, file: PurePosixPath) -> None:
        logger.info("Downloading %s from %s.", file, self.name)
        try:
            retried(partial(hf_hub_download, self.name, str(file), revision=self.revision, token=hub_token()))
        except Exception as error:
            if faults.is_disk_full(error):
                raise LoadError(
                    f"{file} of {self.name} could not be downloaded: the disk that holds {constants.HF_HUB_CACHE} is "
                    "full. Free some space, or set HF_HOME to a folder on a larger disk."
                ) from error
            raise _refusal(self.name, self.revision, error) or LoadError(
                f"{file} of {self.name} could not be downloaded: {_first_line(error).rstrip('.')}. "
                "Check the network, and start again."
            ) from error


def retried(
    call: Callable[[], T], backoff: Sequence[float] = _BACKOFF_SECONDS, longest_wait: float = _LONGEST_WAIT_SECONDS
) -> T:
    """Make a call to the Hub, and repeat it while the Hub is busy, after the wait that the Hub asks for.

    huggingface_hub's own backoff does not cover a listing, and in 0.30 it ignores the Hub's headers.
    """
    for seconds in backoff:
        try:
            return call()
        except Exception as error:
            wait = _wait_after(error, seconds)
            if wait is None or wait > longest_wait:
                raise
            logger.warning("The Hub is busy (%s). Trying again in %g s.", _first_line(error), wait)
        time.sleep(wait)
    return call()


def _wait_after(error: Exception, least: float) -> float | None:
    """Return the seconds to wait before a failed request is repeated, or None if waiting would not help."""
    response = faults.http_response(error)
    if response is None:
        return least if faults.is_timeout(error) else None
    if response.status_code not in (408, 429) and response.status_code < 500:
        return None
    return max(least, _asked_wait(response))


def _asked_wait(response: Any) -> int:
    """Return the seconds that a response asks the client to wait, or 0.

    Any response may have a header such as `RateLimit: "api";r=0;t=12`, which lists quotas. `r` is the number of
    requests that are left, and `t` the seconds until the quota is renewed. Only a quota that is used up counts.
    """
    waits = [response.headers.get("Retry-After", "")]
    for quota in response.headers.get("RateLimit", "").split(","):
        values = dict(re.findall(r";\s*(\w+)\s*=\s*(\d+)", quota))
        if response.status_code == 429 and values.get("r", "0") == "0":
            waits.append(values.get("t", ""))
    return max((int(wait) for wait in waits if wait.isdecimal()), default=0)


def open_on_hub(name: str, revision: str) -> Repo:
    """Open a revision of a Hub repo. If the Hub cannot be reached or refuses, open the cached copy if there is one."""
    listing = partial(HfApi().model_info, name, revision=revision, token=hub_token(), timeout=_TIMEOUT_SECONDS)
    try:
        if _cached_commit(name, revision):  # with a copy to fall back on, an outage should not hold the start up
            info = retried(listing, _BACKOFF_SECONDS[:1], _LONGEST_WAIT_WITH_A_COPY_SECONDS)
        else:
            info = retried(listing)
    except Exception as error:
        # The HTTP client, and so the class of a network error, differs between versions of huggingface_hub.
        return _open_cached(name, revision, error)
    repo = HubRepo(name, str(info.sha), frozenset(PurePosixPath(file.rfilename) for file in info.siblings or ()))
    # Save the listing and the branch's commit for a later start without a network. Downloads by commit leave no record
    # of the branch, and without the listing, the few cached files would be mistaken for the whole repo.
    _keep(_listing(name, repo.revision), json.dumps(sorted(map(str, repo.files))))
    if revision != repo.revision:
        _keep(_cache(name) / "refs" / revision, repo.revision)
    return repo


def _keep(file: Path, text: str) -> None:
    """Write a small file into the Hub cache, unless the cache is read-only."""
    try:
        if not file.exists() or file.read_text() != text:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, text.encode())
    except OSError:
        logger.debug("The Hub cache is read-only.")


def _cached_commit(name: str, revision: str) -> str | None:
    ref = _cache(name) / "refs" / revision
    commit = ref.read_text().strip() if os.path.isfile(ref) else revision  # noqa: PTH113
    return commit if os.path.isdir(_cache(name) / "snapshots" / commit) else None  # noqa: PTH112


def _open_cached(name: str, revision: str, error: Exception) -> Repo:
    commit = _cached_commit(name, revision)
    offline = isinstance(error, errors.OfflineModeIsEnabled)
    cause = "HF_HUB_OFFLINE is set" if offline else f"the Hub cannot be reached ({_first_line(error)})"
    refusal = _refusal(name, revision, error)
    if commit is None:
        raise refusal or LoadError(
            f"{name} is not a folder and is not in the download cache, and {cause}. "
            "Start once with a network, or give a folder."
        ) from error
    level = logging.INFO if offline else logging.WARNING
    cause = "the Hub refuses access (check HF_TOKEN)" if refusal else cause
    logger.log(level, "Using the cached copy of %s: %s.", name, cause)
    if (listing := _listing(name, commit)).is_file():
        return HubRepo(name, commit, frozenset(map(PurePosixPath, json.loads(listing.read_text()))), cause)
    return LocalRepo(name, _cache(name) / "snapshots" / commit, commit)


def _listing(name: str, commit: str) -> Path:
    return _cache(name) / ".handrail" / f"{commit}.json"


def _refusal(name: str, revision: str, error: Exception) -> LoadError | None:
    """Return the error to show if the Hub refused a request, or None if the request failed for another reason."""
    refused = getattr(faults.http_response(error), "status_code", None) in (401, 403, 404)
    if isinstance(error, errors.GatedRepoError):
        return LoadError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, and set HF_TOKEN to a token of "
            "that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return LoadError(f"{name} has no revision {revision}. Correct it after the @ in the name, or in HF_REVISION.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or refused:
        return LoadError(
            f"{name} is not a folder, and the Hub shows no such model. Check the spelling. If it is private, set "
            "HF_TOKEN to a token that may read it."
        )
    return None


def _cache(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"


def hub_token() -> str | None:
    """Return the token in the environment. None lets huggingface_hub use the token of a login."""
    return (os.environ.get("HF_TOKEN") or os.environ.get("HF_HUB_TOKEN") or "").strip() or None


def _first_line(error: Exception) -> str:
    if (response := faults.http_response(error)) is not None and response.status_code >= 400:
        asked = _asked_wait(response)
        return f"HTTP {response.status_code}" + (f", retry after {asked} s" if asked else "")
    return faults.describe(error)
