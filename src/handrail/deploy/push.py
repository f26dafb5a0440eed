"""A bundle, uploaded to the Hub in one commit."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.repocard import RepoCard
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from handrail.core.errors import BundleError
from handrail.core.version import VERSION

# What training and bundling leave behind, which the endpoint would download at each start. Hidden files hold secrets.
_LEFTOVERS = re.compile(
    r"\..*|.*\.bak|__pycache__|runs|wandb|checkpoint[-_]\d+|global_step\d+"
    r"|(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pt|pth|bin)"
)
_CARD = "README.md"


def check_name(repo: str) -> None:
    if not _is_hub_id(repo):
        raise BundleError(f"--push takes a Hub id such as owner/name; got {repo!r}.")


def files_to_push(root: Path, needed: Sequence[Path]) -> list[Path]:
    """`needed` are the model's folders, which go up even if one is a checkpoint-N."""
    return sorted(_walk(root, {place for folder in needed for place in (folder, *folder.parents)}))


def push(root: Path, files: Sequence[Path], repo: str, base: str | None = None) -> str:
    """A new repo is private. `base` is where an adapter's base was found. Returns the repo's address."""
    api = HfApi(token=os.environ.get("HF_TOKEN") or os.environ.get("HF_HUB_TOKEN") or None)
    failed = f"The bundle is written, but its upload to {repo} failed:"
    try:
        additions = [
            CommitOperationAdd(file.relative_to(root).as_posix(), _card(file, base) if file == root / _CARD else file)
            for file in files
        ]
        url = api.create_repo(repo, private=True, exist_ok=True)
        api.create_commit(url.repo_id, additions, commit_message=f"Serve with Handrail {VERSION}")
    except UnicodeDecodeError:
        raise BundleError(f"{failed} {_CARD} is not UTF-8 text. Save it as UTF-8.") from None
    except Exception as error:  # the HTTP client, and so the class, differs between versions of huggingface_hub
        raise BundleError(f"{failed} {' '.join(str(error).split())[:400]}\n{_advice(error)}") from error
    return str(url)


def _advice(error: BaseException) -> str:
    """huggingface_hub wraps some of the Hub's answers, such as its verdict on a card, in other errors."""
    while not hasattr(error, "response") and error.__cause__:
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if status in (401, 403):
        return "Set HF_TOKEN to a token that may write there."
    if 400 <= status < 500 and status not in (408, 429):
        return "The Hub refuses this upload as it is. Correct what it names."
    return "Run it again."


def _card(file: Path, base: str | None) -> bytes:
    """Trainers note local paths where the Hub takes only its own ids, and it refuses the whole commit for one."""
    saved = file.read_bytes()
    text = saved.decode("utf-8-sig")
    if not text.lstrip().startswith("---"):
        return saved
    try:
        card = RepoCard(text)
    except Exception:  # of YAML's parser or of the card's. The Hub says what is wrong.
        return saved
    before = {key: card.data[key] for key in ("base_model", "datasets", "tags") if key in card.data}
    for key in ("base_model", "datasets"):
        names = before.get(key, [])
        names = names if isinstance(names, list) else [names]
        if not all(map(_is_hub_id, names)):
            card.data[key] = list(filter(_is_hub_id, names)) or None
    if all(card.data[key] == value for key, value in before.items()):
        return saved
    if "base_model" in before and not card.data.get("base_model") and base and _is_hub_id(base):
        card.data["base_model"] = None if Path(base).is_dir() else base
    if isinstance(tags := before.get("tags"), list):  # peft repeats the path in a tag
        card.data["tags"] = [tag for tag in tags if not _tags_a_path(str(tag))]
    return str(card).encode()


def _tags_a_path(tag: str) -> bool:
    return tag.startswith("base_model:") and not _is_hub_id(tag.split(":", 2)[-1])


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return name is not None


def _walk(folder: Path, needed: set[Path]) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry not in needed and _LEFTOVERS.fullmatch(entry.name):
            continue
        if entry.is_file():
            yield entry
        # A link to a folder may lead anywhere, and a virtual environment is no part of a model.
        elif entry in needed or (entry.is_dir() and not entry.is_symlink() and not (entry / "pyvenv.cfg").exists()):
            yield from _walk(entry, needed)
