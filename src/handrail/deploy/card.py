"""The cleaning of a model card's metadata, so that the Hub accepts it."""

from pathlib import Path

from huggingface_hub.repocard import RepoCard
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

CARD = "README.md"


def is_card(name: str) -> bool:
    """Return whether `name` is README.md in any mix of capitals, as the loader reads all of those."""
    return name.lower() == CARD.lower()


def without_local_paths(file: Path, base: str | None) -> bytes:
    """Return a card without the local paths in its metadata. `base` is where an adapter's base was found.

    Trainers record local paths where the Hub takes only its own ids, and the Hub refuses the whole commit for one.
    """
    saved = file.read_bytes()
    text = saved.decode("utf-8-sig")
    if not text.lstrip().startswith("---"):
        return saved
    try:
        card = RepoCard(text)
    except Exception:  # the metadata is malformed; the Hub will say how
        return saved
    before = {key: card.data[key] for key in ("base_model", "datasets", "tags") if key in card.data}
    for key in ("base_model", "datasets"):
        names = before.get(key, [])
        names = names if isinstance(names, list) else [names]
        if not all(map(is_hub_id, names)):
            card.data[key] = list(filter(is_hub_id, names)) or None
    if all(card.data[key] == value for key, value in before.items()):
        return saved
    if "base_model" in before and not card.data.get("base_model") and base and is_hub_id(base):
        card.data["base_model"] = None if Path(base).is_dir() else base
    if isinstance(tags := before.get("tags"), list):  # peft repeats the path in a tag
        card.data["tags"] = [tag for tag in tags if not _tags_a_path(str(tag))]
    return str(card).encode()


def _tags_a_path(tag: str) -> bool:
    return tag.startswith("base_model:") and not is_hub_id(tag.split(":", 2)[-1])


def is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return name is not None
