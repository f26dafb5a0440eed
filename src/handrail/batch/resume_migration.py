"""The migration of `.resume` files from earlier releases, which also have format version 1 but fewer keys."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from handrail.core.json_values import Json
from handrail.data.images import IMAGE_COLUMNS
from handrail.data.mapping import BESIDE_PROMPT
from handrail.data.rows import ADAPTER
from handrail.repo.weight_files import trained_files

if TYPE_CHECKING:
    from handrail.checkpoint.checkpoint import Checkpoint

KEY = "old_digests"  # where a provenance holds the result of `old_digests`
# The keys of a JSON row that each release read as parameters. Any parameter that was added later was a column of data.
_FIRST_PARAMETERS = frozenset(
    {"best_of", "decoder_input_details", "details", "do_sample", "frequency_penalty", "grammar", "ignore_eos"}
    | {"logit_bias", "max_new_tokens", "max_tokens", "min_new_tokens", "min_p", "no_repeat_ngram_size"}
    | {"presence_penalty", "repetition_penalty", "return_full_text", "seed", "stop", "stop_sequences", "stop_strings"}
    | {"temperature", "top_k", "top_n_tokens", "top_p", "truncate", "typical_p"}
)
_SECOND_PARAMETERS = _FIRST_PARAMETERS.union(
    {"cache_salt", "candidate_labels", "chat_template_kwargs", "function_to_apply", "skip_special_tokens"}
)


def migrated(stored: Json) -> Json:
    """Return a stored job with the keys that its release did not write, set to match how that release behaved."""
    return {"adapters": {}, "files": {}, "data": {}, "reading": _old_reading(stored), **stored}


def _old_reading(stored: Json) -> Json:
    """Return how the release that stored this job read its input.

    Neither release knew layouts, so each continued a chat's final answer, and copied `system`, `tools`, `model` and
    `user` as data. The first, which stored no `image_column`, also knew no images and no fields of `prompt_template`.
    """
    is_first = "image_column" not in stored
    unknown = BESIDE_PROMPT - (_FIRST_PARAMETERS if is_first else _SECOND_PARAMETERS)
    data_columns = sorted({ADAPTER, *unknown, *(IMAGE_COLUMNS if is_first else ())})
    return {"data_columns": data_columns, "layouts": False, "fields": not is_first, "markups": [], "encodings": []}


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
