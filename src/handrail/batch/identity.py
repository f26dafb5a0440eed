"""What a job's answers depend on beside its input. Every value is stored, so none may change between releases."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handrail.batch.rows import Json
from handrail.core.settings import EngineSettings, LoadingSettings, ServerSettings, Settings

if TYPE_CHECKING:
    from handrail.loading.checkpoint import Checkpoint

# The loading settings count through what they loaded, and the others change no row.
_WITHOUT_EFFECT = frozenset(
    {*ServerSettings.model_fields, *EngineSettings.model_fields, *LoadingSettings.model_fields}
    | {"extend_host", "reply_format", "error_format"}
)
_DESCRIPTIONS = ("config.json", "adapter_config.json", "tokenizer.json")


def settings_of(checkpoint: "Checkpoint", plan: Mapping[str, Any]) -> Json:
    """Settings at their defaults are left out, so that a release which adds one still resumes older jobs."""
    values, defaults = checkpoint.settings.model_dump(mode="json"), Settings().model_dump(mode="json")
    settings = {name: values[name] for name in values.keys() - _WITHOUT_EFFECT if values[name] != defaults[name]}
    settings |= {"dtype": plan["dtype"], "quantize": plan["quantize"]}
    if (cache := checkpoint.settings.cache_tokens) and cache < checkpoint.context_length:
        settings["cache_tokens"] = cache  # it is the context, then
    return dict(sorted(settings.items()))


def model_digest(checkpoint: "Checkpoint") -> str:
    """By content: a model may move, and a trainer may save other weights of the same size in its place."""
    with ThreadPoolExecutor(8) as pool:
        digests = sorted(set(pool.map(_digest, _files(checkpoint))))
    facts = [digests, checkpoint.tokenizer.chat_template, sorted(checkpoint.eos_token_ids)]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def model_stamps(checkpoint: "Checkpoint") -> dict[Path, tuple[int, ...]]:
    """Equal at two moments only if no file of the digest was written, replaced or deleted between them."""
    stamps: dict[Path, tuple[int, ...]] = {}
    for file in _files(checkpoint):
        with suppress(FileNotFoundError):
            status = file.stat()
            stamps[file] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return stamps


def _files(checkpoint: "Checkpoint") -> set[Path]:
    parts = [checkpoint.weights, *([checkpoint.adapter.weights] if checkpoint.adapter else ())]
    files = {stored.file for weights in parts for stored in weights.stored.values()}
    base = {file.parent / "config.json" for file in files}
    return files | {file for file in (*base, *(checkpoint.folder / name for name in _DESCRIPTIONS)) if file.is_file()}


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
