"""A bundle, uploaded to the Hub in one commit."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from handrail.core.version import VERSION
from handrail.deploy.errors import BundleError

# What training and bundling leave behind, which the endpoint would download at each start. Hidden files hold secrets.
_LEFTOVERS = re.compile(
    r"\..*|.*\.bak|__pycache__|runs|wandb|checkpoint[-_]\d+|global_step\d+"
    r"|(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pt|pth|bin)"
)


def check_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except ValueError:
        raise BundleError(f"--push takes a Hub id such as owner/name; got {repo!r}.") from None


def files_to_push(root: Path, needed: Sequence[Path]) -> list[Path]:
    """`needed` are the model's folders, which go up even if one is a checkpoint-N."""
    return sorted(_walk(root, {place for folder in needed for place in (folder, *folder.parents)}))


def push(root: Path, files: Sequence[Path], repo: str) -> str:
    """A new repo is private. Returns its address."""
    api = HfApi(token=os.environ.get("HF_TOKEN") or os.environ.get("HF_HUB_TOKEN") or None)
    try:
        additions = [CommitOperationAdd(file.relative_to(root).as_posix(), file) for file in files]
        url = api.create_repo(repo, private=True, exist_ok=True)
        api.create_commit(url.repo_id, additions, commit_message=f"Serve with Handrail {VERSION}")
    except Exception as error:  # the HTTP client, and so the class, differs between versions of huggingface_hub
        refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        fix = "Set HF_TOKEN to a token that may write there, and run" if refused else "Run"
        cause = " ".join(str(error).split())[:400]
        raise BundleError(
            f"The bundle is written, but its upload to {repo} failed: {cause}\n{fix} it again."
        ) from error
    return str(url)


def _walk(folder: Path, needed: set[Path]) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry not in needed and _LEFTOVERS.fullmatch(entry.name):
            continue
        if entry.is_file():
            yield entry
        # A link to a folder may lead anywhere, and a virtual environment is no part of a model.
        elif entry in needed or (entry.is_dir() and not entry.is_symlink() and not (entry / "pyvenv.cfg").exists()):
            yield from _walk(entry, needed)
