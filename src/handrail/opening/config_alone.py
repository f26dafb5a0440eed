"""Opens a model of which there is only a config.json, so that its memory can be planned before it is trained."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.classifier import claims_head
from handrail.checkpoint.config import CheckpointConfig, context_length, read_config
from handrail.checkpoint.layout import Shape
from handrail.checkpoint.places import ModelFiles
from handrail.checkpoint.run_settings import generation_config, settings_file_of
from handrail.checkpoint.tokenizer import eos_token_ids, load_tokenizer
from handrail.checkpoint.weights import Weights
from handrail.core.errors import LoadError
from handrail.core.settings_sources import SettingsSources
from handrail.opening.checkpoint import examining
from handrail.opening.tensors import layout_of, tower_shapes
from handrail.repo.folder import Folder
from handrail.repo.locate import find_repo
from handrail.repo.stored import FLOATS, Stored

_FILE = "config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")
# Files that may lie beside a config.json that is alone. Any other may be weights, or show that some are missing.
_NOT_WEIGHTS = re.compile(r"(?!adapter_config\.|.*\.index\.).*\.(jsonl?|csv|parquet|toml|jinja|txt|md|model|py)")


def open_config_alone(path: str, arguments: Mapping[str, Any]) -> Checkpoint | None:
    """Return a checkpoint that can be planned and not loaded, or None if `path` has more than a config.

    `path` is a config.json, or a folder with one and no weights. The checkpoint has the tensors that the config calls
    for, without values. Its tokenizer is None unless one lies beside the config.
    """
    local = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    is_file = local.name == _FILE and os.path.isfile(local)  # noqa: PTH113 (Path.is_file raises on a long name)
    if not is_file and not os.path.isdir(local):  # noqa: PTH112
        return None
    folder = find_repo(str(local.parent) if is_file else path)
    if not is_file and (_FILE not in folder or folder.folders or not all(map(_NOT_WEIGHTS.fullmatch, folder.files))):
        return None
    with examining(path):
        return _open(path, folder, SettingsSources(arguments))


def _open(name: str, folder: Folder, sources: SettingsSources) -> Checkpoint:
    notes: list[str] = []
    sources, generation = sources.with_file(settings_file_of(folder, notes)), generation_config([folder])
    settings = sources.resolve(generation)
    if settings.adapters or settings.draft_model not in (None, "self"):
        raise LoadError(
            f"A plan from {_FILE} alone cannot count adapters or draft_model. Give the whole model, or unset them. "
            "max_adapter_bytes keeps room for adapters."
        )
    trusted = settings.trust_remote_code
    config = read_config(folder, None, trusted, notes)
    if config.quantization:
        raise LoadError(
            f"{folder}/{_FILE} is that of a quantised model, whose size it does not tell. Give the model's folder or "
            "Hub id with --no-generate, which reads only the files' headers. Or give the unquantised model's "
            f"{_FILE} with --quantize."
        )
    if claims_head(ModelFiles(folder, folder, None)):
        raise LoadError(
            f"{folder}/{_FILE} is a classifier's, whose plan needs its weights. Give the model's folder or Hub id with "
            f"--no-generate. Or give its base's {_FILE}, which needs a little more memory."
        )
    layout, dtype = layout_of(config, trusted), _stored_dtype(folder, notes)

    def weights_of(shapes: Mapping[str, Shape]) -> Weights:
        return Weights({name: Stored(folder.path / _FILE, shape, dtype, None) for name, shape in shapes.items()})

    text = {name: shape for name, shape in layout.shapes.items() if not (layout.tied and name == layout.output)}
    tower = None
    if config.has_vision_tower and settings.images:
        tower = weights_of({} if config.own_class(trusted) else tower_shapes(config, layout, settings))
    tokenizer = _tokenizer(folder, config, trusted, notes)
    return Checkpoint(
        name=name,
        revision=None,
        files=ModelFiles(folder, folder, None),
        settings=settings,
        sources=sources,
        config=config,
        tokenizer=tokenizer,
        eos_token_ids=eos_token_ids(tokenizer, config, generation, settings.eos_token_id) if tokenizer else frozenset(),
        context_length=context_length(config, settings.runner != "packed", notes),
        vocab_size=config.vocab_size,
        notes=tuple(notes),
        layout=layout,
        weights=weights_of(text),
        adapter=None,
        tower=tower,
    )


def _stored_dtype(folder: Folder, notes: list[str]) -> str:
    saved = folder.json(_FILE)
    parts = [part for part in (saved, saved.get("text_config")) if isinstance(part, dict)]
    named = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    if dtype := next((each for each in named if each in FLOATS), None):
        return str(dtype)
    notes.append(f"{_FILE} names no dtype, so the weights are taken to be stored in bfloat16.")
    return "bfloat16"


def _tokenizer(folder: Folder, config: CheckpointConfig, trusted: bool, notes: list[str]) -> Any:
    has_files = any(name in folder for name in _TOKENIZER_FILES)
    return load_tokenizer([folder], config, trusted, notes) if has_files else None
