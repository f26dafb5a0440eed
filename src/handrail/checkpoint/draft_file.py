"""The stored format of a draft table, which `handrail tune` writes beside a model's or an adapter's weights."""

import hashlib
import json
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.weights import Weights
from handrail.core.draft_table import MAX_CONTEXT, START, DraftTable, Follower, as_text
from handrail.core.errors import LoadError
from handrail.core.validation import brief
from handrail.repo.folder import Folder

DRAFT_FILE = "handrail_drafts.json"
FORMAT_VERSION = 1
_START_ID = -1  # in a context, the start of the reply
_FIX = "Delete the file. `handrail tune` can then make a new one."

_Count = Annotated[int, Field(ge=1, le=2**31)]
_Context = Annotated[list[Annotated[int, Field(ge=_START_ID, lt=ord(START))]], Field(max_length=MAX_CONTEXT)]


class _Contents(BaseModel):
    made_for: str
    # A context, the token that most often followed it, how often it did, and how often any token did.
    followers: list[tuple[_Context, Annotated[int, Field(ge=0, lt=ord(START))], _Count, _Count]]


@dataclass(frozen=True, slots=True)
class DraftFile:
    name: str
    made_for: str  # see `model_digest`
    table: DraftTable

    def check_model(self, weights: Weights, adapter: Adapter | None) -> None:
        if self.made_for != model_digest(weights, adapter):
            raise LoadError(f"{self.name} was made for another model, or before this one was trained further. {_FIX}")


def read_draft_file(folder: Folder, vocab_size: int) -> DraftFile | None:
    """Return the folder's draft table, or None if it has none. Raise LoadError if the file cannot be used."""
    if DRAFT_FILE not in folder:
        return None
    name = f"{folder}/{DRAFT_FILE}"
    try:
        values = folder.json(DRAFT_FILE)
        if (version := values.get("format_version")) != FORMAT_VERSION:
            reads = f"this Handrail reads {FORMAT_VERSION}. Upgrade Handrail, or delete the file"
            raise LoadError(f"{name} has format_version {brief(version)}, and {reads}.")
        contents = _Contents.model_validate(values)
    except ValidationError:
        raise LoadError(f"{name} is damaged. {_FIX}") from None
    if any(token >= vocab_size for _, token, _, _ in contents.followers):
        raise LoadError(f"{name} was made for a model with more tokens. {_FIX}")
    followers = {
        as_text(ord(START) if each == _START_ID else each for each in context): Follower(chr(token), hits, total)
        for context, token, hits, total in contents.followers
    }
    return DraftFile(name, contents.made_for, DraftTable(followers))


def encode_draft_file(table: DraftTable, made_for: str) -> bytes:
    followers = [
        [[_START_ID if each == START else ord(each) for each in context], ord(token), hits, total]
        for context, (token, hits, total) in sorted(table.followers.items())
    ]
    values = {"format_version": FORMAT_VERSION, "made_for": made_for, "followers": followers}
    return json.dumps(values, separators=(",", ":")).encode() + b"\n"


def model_digest(weights: Weights, adapter: Adapter | None) -> str:
    """Return a hash of the middle row of each of the adapter's matrices or, without an adapter, of the model's.

    Stored tables depend on this formula. It reads no names and counts equal rows once, as both the names and the tying
    of weights vary with the version of transformers. An adapter keeps its table on any copy of its base.
    """
    tensors = (adapter.weights if adapter and len(adapter.weights) else weights).stored.values()
    matrices = (each for each in tensors if len(each.shape) > 1 and each.nbytes)
    rows = (each.read(range(each.shape[0] // 2, each.shape[0] // 2 + 1)) for each in matrices)
    return hashlib.sha256(b"".join(sorted({hashlib.sha256(row.tobytes()).digest() for row in rows}))).hexdigest()
