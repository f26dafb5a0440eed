"""The migration of `.resume` files from earlier releases, which also have format version 1 but fewer keys."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from handrail.core.json_values import Json
from handrail.data.images import IMAGE_COLUMNS
from handrail.data.rows import ADAPTER
from handrail.repo.weight_files import trained_files

if TYPE_CHECKING:
    from handrail.checkpoint.checkpoint import Checkpoint

KEY = "old_digests"  # where a provenance holds the result of `old_digests`


def migrated(stored: Json) -> Json:
    """Return a stored job with the keys that its release did not write, set to match how that release behaved."""
    # Those releases copied a column as data if they did not yet know it, or if no adapter was set up.
    data_columns = [*(() if "image_column" in stored else IMAGE_COLUMNS), ADAPTER]
    return {"adapters": {}, "files": {}, "data": {}, "reading": {"data_columns": data_columns}, **stored}


def in_stored_form(stored: Json, provenance: Json) -> Json | None:
    """Return the provenance as an earlier release would have stored it, so that it can be compared with `stored`.

    Return None if `stored` lists its `files`, which those releases did not do, or if there are no old digests.
    """
    if stored.get("files") or KEY not in provenance:
        return None
    return {"settings": provenance["settings"], **provenance[KEY]}


def old_digests(checkpoint: "Checkpoint", adapters: Iterable[str], known: Mapping[Path, str]) -> Json:
    """Return `model` and `adapters` as they were computed for a `.resume` file that does not list its `files`."""
    from handrail.checkpoint.conversion import file_digest

    def digests(files: Iterable[Path]) -> list[str]:
        return sorted(known.get(file) or file_digest(file) for file in files if file.is_file())

    weights = checkpoint.weights.files | (checkpoint.adapter.weights.files if checkpoint.adapter else set())
    configs = [file.parent / "config.json" for file in weights]
    configs += [checkpoint.folder / name for name in ("config.json", "adapter_config.json", "tokenizer.json")]
    # Those releases did not load these extra weights, so a model that has any must not match their jobs.
    weights |= {checkpoint.folder / name for name in trained_files(checkpoint.files.folder)}
    model = sorted(set(digests({*weights, *configs})))
    named = {}
    for name in adapters:
        found = checkpoint.adapters[name]
        own = digests({*found.adapter.weights.files, found.folder.file("adapter_config.json")})
        named[name] = hashlib.sha256(" ".join(own).encode()).hexdigest()
    facts = [model, checkpoint.tokenizer.chat_template, sorted(checkpoint.eos_token_ids)]
    return {"model": hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest(), "adapters": named}
