"""What tells one version of a model from another: the settings that change an answer, and the digest of it all."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.conversion import file_digest
from handrail.checkpoint.inventory import adapter_places, description_lookups, files_affecting_replies
from handrail.checkpoint.tokenizer_versions import trained_under
from handrail.core.json_values import Json
from handrail.core.settings import EngineSettings, LoadingSettings, ServerSettings, Settings
from handrail.repo.folder import Folder

# The settings that change no answer. The loading settings are covered by the digests and the plan of what they loaded.
_NO_EFFECT = frozenset(
    {*ServerSettings.model_fields, *EngineSettings.model_fields, *LoadingSettings.model_fields, "extend_host"}
)
# The settings whose text is hidden from callers, unless `reveal_prompt` is set.
_HIDDEN = ("system_prompt", "prompt_template", "chat_template", "chat_template_kwargs")
_SCRYPT_COST = 1 << 12  # 4 MB and about 10 ms


def answer_settings(settings: Settings) -> Json:
    """Return the settings that change an answer, as JSON.

    Those at their defaults are left out, so that a release which adds a setting changes no digest.
    """
    values, defaults = (each.model_dump(mode="json", exclude=set(_NO_EFFECT)) for each in (settings, Settings()))
    return {name: value for name, value in sorted(values.items()) if value != defaults[name]}


def load_settings(checkpoint: Checkpoint, plan: Mapping[str, Any]) -> Json:
    """Return what in the way that a model was loaded changes its answers."""
    settings = {name: plan.get(name) for name in ("dtype", "quantize")}
    if (cache := checkpoint.settings.cache_tokens) and cache < checkpoint.context_length:
        settings["cache_tokens"] = cache  # a cache smaller than the context shortens the context
    if (kv_dtype := checkpoint.settings.kv_cache_dtype) != "auto":
        settings["kv_cache_dtype"] = kv_dtype
    return settings


def description_digest(checkpoint: Checkpoint, named: Folder | None) -> str:
    """Return a hash of the files in `description_lookups`, and of the version of transformers that trained."""
    digests = set()
    for file in files_affecting_replies(description_lookups(checkpoint, named)):
        status = file.stat()
        digests.add(_file_digest(file, status.st_ino, status.st_size, status.st_ctime_ns))
    places = adapter_places(checkpoint, named) if named else checkpoint.files.places
    return _digest([sorted(digests), trained_under(places)])


def version_digest(base: str, parts: Sequence[object], settings: Settings) -> str:
    """Return the digest of one version, from that of its base's weights and from its other `parts`, which are JSON.

    Callers see the result, so it must not let them cheaply test guesses at a hidden prompt. A caller who lacks the
    weights cannot compute it at all. One who has them could test a guess by running the model, and the hidden text goes
    through scrypt so that the digest is no faster than that.
    """
    values = answer_settings(settings)
    hidden = {name: values.pop(name) for name in _HIDDEN if name in values}
    stretched = _stretched(json.dumps(hidden), base) if hidden else None
    return _digest([base, parts, values, stretched])[:32]


@lru_cache(64)
def _stretched(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=_SCRYPT_COST, r=8, p=1).hex()


@lru_cache(64)
def _file_digest(file: Path, *stamp: int) -> str:
    """Return a file's hash, which is computed once for each `stamp`, as many adapters use their base's tokenizer."""
    return file_digest(file)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
