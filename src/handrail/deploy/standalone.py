"""Writes a folder of full weights that Handrail serves just as it serves the checkpoint that they came from.

The caller adds any handrail.toml, handler.py and named adapters.
"""

import json
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from handrail.checkpoint import versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.conversion import INDEX, encode
from handrail.checkpoint.inventory import model_lookups
from handrail.checkpoint.run_settings import generation_config
from handrail.checkpoint.tokenizer import has_vocabulary, processor_templates
from handrail.checkpoint.tokenizer_versions import SETTINGS
from handrail.checkpoint.tower import processor_home
from handrail.checkpoint.trainer import ARGUMENTS, read_trainer_record
from handrail.core.errors import ExportError
from handrail.core.interrupts import interruptible
from handrail.repo.folder import Folder, LocalRepo, read_start
from handrail.repo.stored import Stored

SHARD_BYTES = 1_000_000_000
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_VOCABULARY_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")
# The saved tokenizer.json holds all that these settings did, or they would undo Handrail's repairs.
_REPLACED_SETTINGS = (
    "added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space", "auto_map", "tokenizer_file",
    "name_or_path", "special_tokens_map_file", "max_length", "stride", "truncation_strategy", "fix_mistral_regex",
)  # fmt: skip


@contextmanager
def new_folder(path: Path, checkpoint: Checkpoint | None = None) -> Iterator[Path]:
    """Yield a hidden folder, whose files appear at `path` if the block succeeds and are deleted otherwise.

    Raise ExportError if `path` holds anything, lies inside one of the checkpoint's folders, or cannot be written.
    """
    target = path.resolve()
    for folder in _local_folders(checkpoint) if checkpoint else ():
        if target.is_relative_to(folder):
            raise ExportError(f"{path} is inside the model's folder, {folder}. Give a folder outside it.")
    hidden = f".{target.name}.{uuid.uuid4().hex[:8]}"
    # A folder that exists may be a mounted volume or the working directory, so it is filled and not replaced.
    draft = target / hidden if (exists := target.exists()) else target.with_name(hidden)
    try:
        if exists and (not target.is_dir() or any(target.iterdir())):
            raise ExportError(f"{path} exists already, and is not an empty folder. Give a new one, or move it away.")
        with interruptible() as check_interrupted:
            draft.mkdir(parents=True)
            yield draft
            check_interrupted()
        for source in list(draft.iterdir()) if exists else [draft]:
            source.rename(target / source.name if exists else target)
    except OSError as error:
        raise ExportError(f"{path} cannot be written: {error.strerror or error}. Nothing was kept.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _local_folders(checkpoint: Checkpoint) -> list[Path]:
    folders = [checkpoint.files.folder, checkpoint.files.base, *(each.folder for each in checkpoint.adapters.values())]
    return [folder.repo.root.resolve() for folder in folders if isinstance(folder.repo, LocalRepo)]


def write_weights(
    folder: Path, tensors: Iterable[tuple[str, NDArray[Any] | Stored]], shard_bytes: int = SHARD_BYTES
) -> None:
    """Write safetensors, with an index if they take several shards. At most one shard is held in memory.

    An array of uint16 is written as bfloat16, which `from_float32` rounds to. A `Stored` is copied as it is.
    """
    shards: list[list[str]] = []
    pending: dict[str, Stored] = {}
    total = size = 0

    def flush() -> None:
        with (folder / f"{len(shards)}.shard").open("wb") as stream:
            stream.writelines(encode(pending))
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        stored = tensor if isinstance(tensor, Stored) else _in_memory(tensor, folder)
        if pending and size + stored.nbytes > shard_bytes:
            flush()
            size = 0
        pending[name], size, total = stored, size + stored.nbytes, total + stored.nbytes
    flush()
    count = len(shards)
    files = (
        [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else ["model.safetensors"]
    )
    for number, file in enumerate(files):
        (folder / f"{number}.shard").rename(folder / file)
    if count > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _in_memory(values: NDArray[Any], folder: Path) -> Stored:
    dtype = "bfloat16" if values.dtype.name == "uint16" else values.dtype.name
    return Stored(folder, values.shape, dtype, None, load=lambda: values)


def write_descriptions(
    folder: Path, checkpoint: Checkpoint, config: CheckpointConfig, quantization: Mapping[str, Any] | None = None
) -> None:
    """Write every file but the weights: the configs, tokenizer, chat templates, processor and the repo's own code.

    `config` describes the weights, as `MergedWeights.config` does. `quantization` becomes its quantization_config.
    """
    if checkpoint.classifier:
        raise ExportError(f"{checkpoint.name} is a classifier. Only a model that writes text can be written out.")
    places = checkpoint.files.places
    _copy_code(folder, checkpoint)
    write_json(folder / "config.json", _config_values(config, quantization))
    _write_tokenizer(folder, checkpoint)
    generation = {name: value for name, value in generation_config(places).items() if name != "_from_model_config"}
    write_json(folder / "generation_config.json", generation | {"eos_token_id": sorted(checkpoint.eos_token_ids)})
    if record := read_trainer_record(checkpoint.files.folder).as_file():
        (folder / ARGUMENTS).write_bytes(record)
    if config.has_vision_tower and (home := processor_home(places)):
        for name in _PROCESSOR_FILES:
            if source := next((place for place in (home, *places) if name in place), None):
                (folder / name).write_bytes(read_start(source.file(name)))
        if template := next(processor_templates(places[: places.index(home) + 1]), None):
            write_json(folder / "chat_template.json", {"chat_template": template})


def write_json(file: Path, values: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _config_values(config: CheckpointConfig, quantization: Mapping[str, Any] | None) -> dict[str, Any]:
    values = config.to_dict()
    for name in ("name_or_path", "_name_or_path", "quantization_config", "_attn_implementation_autoset"):
        values.pop(name, None)
    if dtype := values.get(versions.DTYPE_ARGUMENT):
        values |= {"dtype": dtype, "torch_dtype": dtype}  # transformers 5 reads the first, and 4 the second
    return values | ({"quantization_config": dict(quantization)} if quantization else {})


def _write_tokenizer(folder: Path, checkpoint: Checkpoint) -> None:
    """Write the tokenizer that Handrail built, with its repairs. One that runs Python code is copied as it was saved.

    The chat templates go into tokenizer_config.json, where every version of transformers finds them.
    """
    tokenizer, places = checkpoint.tokenizer, checkpoint.files.places
    home = next(filter(has_vocabulary, places), places[-1])
    saved = next((place.json(SETTINGS) for place in places[: places.index(home) + 1] if SETTINGS in place), {})
    values = versions.tokenizer_config_for_this_version(saved)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or (values.get("auto_map") and checkpoint.settings.trust_remote_code):
        _copy(folder, home, [name for name in home.files if _is_vocabulary(name)])
    else:
        pipeline = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
        (folder / "tokenizer.json").write_text(json.dumps(pipeline, ensure_ascii=False), encoding="utf-8")
        values = {name: value for name, value in values.items() if name not in _REPLACED_SETTINGS}
        values |= {name: token for name, token in tokenizer.special_tokens_map.items() if name.endswith("_token")}
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        if (pipeline["pre_tokenizer"] or {}).get(
            "add_prefix_space"
        ):  # in transformers 4, the setting overrules the file
            values["add_prefix_space"] = True
    values |= {"model_max_length": checkpoint.context_length, "chat_template": template_value(tokenizer.chat_template)}
    write_json(folder / SETTINGS, values)


def template_value(templates: str | Mapping[str, str] | None) -> object:
    """Return a chat template, or several by name, in the form that tokenizer_config.json holds."""
    if isinstance(templates, Mapping):
        return [{"name": name, "template": text} for name, text in templates.items()]
    return templates


def _is_vocabulary(name: str) -> bool:
    return name in _VOCABULARY_FILES or name == "merges.txt" or name.endswith((".model", ".tiktoken"))


def _copy_code(folder: Path, checkpoint: Checkpoint) -> None:
    """Copy the repo's own modules, and the data files that they name."""
    places = checkpoint.files.places
    for lookup in model_lookups(checkpoint):
        for file in lookup.paths:
            if file.suffix == ".py" or (file.suffix in (".txt", ".model") and checkpoint.settings.trust_remote_code):
                homes = (place.path for place in places if file.is_relative_to(place.path))
                target = folder / file.relative_to(next(homes, file.parent))
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(read_start(lookup.folder.file(file.name)))


def _copy(folder: Path, source: Folder, names: Iterable[str]) -> None:
    for file in source.fetch(*names):
        (folder / file.name).write_bytes(read_start(file))
