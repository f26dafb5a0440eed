"""The upload of a bundle to the Hub, in one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import BundleError
from handrail.core.faults import http_response
from handrail.core.settings_format import FILE_NAME
from handrail.core.version import VERSION
from handrail.deploy.card import is_hub_id
from handrail.deploy.existing_repo import corrected_cards, folder_settings, stale_files
from handrail.deploy.settings_file import with_values
from handrail.deploy.upload import Upload, without_local_bases
from handrail.repo.folder import read_text
from handrail.repo.hub import HubRepo, hub_token, retried


@dataclass(frozen=True)
class Commit:
    repo: str
    url: str
    private: bool
    parent: str | None  # the repo's commit that this one was planned against
    upload: Upload
    deletions: list[str]


class _Api(HfApi):
    def preupload_lfs_files(self, *arguments: Any, **options: Any) -> None:
        """Upload while ignoring the repo's .gitignore, whose patterns (checkpoint-*/) would silently drop files."""
        options["gitignore_content"] = "#"
        super().preupload_lfs_files(*arguments, **options)


def check_name(repo: str) -> None:
    if not is_hub_id(repo):
        raise BundleError(f"--push takes a Hub id such as owner/name; got {repo!r}.")


def plan_commit(repo: str, upload: Upload, checkpoint: Checkpoint) -> Commit:
    """Return the commit that would make `repo` serve the bundle.

    It creates a missing repo, private, but sends no file.
    """
    api = _Api(token=hub_token())
    with _explained(repo):
        url = retried(partial(api.create_repo, repo, private=True, exist_ok=True))
        info = retried(partial(api.model_info, url.repo_id))
        existing = {file.rfilename for file in info.siblings or ()}
        listed = HubRepo(url.repo_id, info.sha or "main", frozenset(map(PurePosixPath, existing)))
        deletions = stale_files(upload, checkpoint, existing)
        paths = existing.difference(deletions).union(upload.files)
        edited = corrected_cards(upload, checkpoint, listed, paths)
    notes = [f"The repo's {card} loses its line on transformers, which is about another model." for card in edited]
    if changes := folder_settings(upload.root, checkpoint, paths):
        edited[FILE_NAME] = with_values(read_text(upload.root / FILE_NAME), changes).encode()
        lines = " and ".join(f"{name} = {value!r}" for name, value in changes.items())
        notes.append(f"The uploaded {FILE_NAME} also sets {lines}, so that the host finds what was checked.")
    # Only a served adapter with no `base_model` needs the path in its config, to find its base.
    if not checkpoint.files.adapter_config or checkpoint.settings.base_model or "base_model" in changes:
        edited |= (configs := without_local_bases(upload))
        notes += [f"The uploaded {path} lacks the local path of its base, which is not needed." for path in configs]
    upload = replace(upload, files=upload.files | edited, notes=upload.notes + notes)
    return Commit(url.repo_id, str(url), bool(info.private), info.sha, upload, deletions)


def push(commit: Commit) -> None:
    """Make the commit. The Hub refuses it if the repo has changed since `plan_commit`."""
    api = _Api(token=hub_token())
    with _explained(commit.repo):
        additions = [CommitOperationAdd(path, content) for path, content in sorted(commit.upload.files.items())]
        operations = [*additions, *(CommitOperationDelete(path, is_folder=False) for path in commit.deletions)]
        message = f"Serve with Handrail {VERSION}"
        retried(
            partial(api.create_commit, commit.repo, operations, commit_message=message, parent_commit=commit.parent)
        )


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client, and so the class, differs between versions of huggingface_hub
        cause = " ".join(str(error).split())[:400]
        raise BundleError(
            f"The bundle is written, but its upload to {repo} failed: {cause}\n{_advice(error)}"
        ) from error


def _advice(error: Exception) -> str:
    status = getattr(http_response(error), "status_code", 0)
    if status in (401, 403):
        return "Set HF_TOKEN to a token that may write there."
    if status == 412:
        return "The repo has changed meanwhile. Run it again."
    if 400 <= status < 500 and status not in (408, 429):
        return "The Hub refuses this upload as it is. Correct what it names."
    return "Run it again."
