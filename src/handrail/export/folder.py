"""Writes the model as a folder of merged weights for transformers and vLLM, and checks it with transformers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from handrail.checkpoint import library
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.merge import MergedWeights
from handrail.checkpoint.merge_towers import merged_towers
from handrail.checkpoint.tokenizer_versions import SETTINGS
from handrail.checkpoint.trainer import ARGUMENTS
from handrail.deploy.standalone import template_value, write_descriptions, write_json, write_weights
from handrail.export.report import ExportReport
from handrail.export.samples import Sample, compare_prompts
from handrail.export.served import ServedModel
from handrail.export.template import exported_templates, with_settings
from handrail.export.weights import rounded, with_progress
from handrail.opening.checkpoint import open_checkpoint
from handrail.repo.folder import read_json
from handrail.repo.stored import FLOATS, Stored

_ALWAYS = ("repetition_penalty", "no_repeat_ngram_size", "min_new_tokens")
_WHEN_SAMPLING = ("top_p", "min_p", "typical_p")
# These keep the HANDRAIL_ variables that located the served model from applying to the written one.
_ITSELF = {"subfolder": ".", "use_adapter": False, "adapters": {}, "speculation": False}
CARRIED = frozenset({*_ALWAYS, *_WHEN_SAMPLING, "do_sample", "temperature", "top_k", "max_new_tokens", "stop"})


def write_folder(
    folder: Path, served: ServedModel, samples: Sequence[Sample], report: ExportReport
) -> Checkpoint | None:
    """Write and check the folder. Return it as a checkpoint, or None if its weights are the served ones unchanged."""
    checkpoint = served.checkpoint
    dtype = checkpoint.settings.dtype
    towers = merged_towers(checkpoint, None if dtype == "auto" else dtype)
    if is_copy := not checkpoint.files.adapter_config and (dtype == "auto" or bool(checkpoint.config.quantization)):
        write_descriptions(folder, checkpoint, checkpoint.config, checkpoint.config.quantization)
        write_weights(folder, with_progress([*checkpoint.weights.stored.items(), *towers.items()]))
        report.written.append("The weights are copied as they are stored.")
    else:
        weights = MergedWeights(checkpoint)
        if dtype == "auto":  # an adapter may bring embeddings in float32, so the commonest type decides
            dtypes = [weights.dtype(name) for name in weights]
            common = max(FLOATS, key=dtypes.count)
        else:
            common = dtype
        write_descriptions(folder, checkpoint, weights.config)
        _set_dtype(folder, common)
        write_weights(folder, _merged(weights, towers, common))
        report.written.append(
            f"The weights are in {common}{', with the adapter merged' if checkpoint.files.adapter_config else ''}."
        )
    (folder / ARGUMENTS).unlink(missing_ok=True)  # the template now holds the system prompt
    _write_templates(folder, served)
    write_json(folder / "generation_config.json", _generation_config(served))
    if served.params.stop:
        report.warnings.append(
            "The model has stop strings. Pass tokenizer= to transformers' generate, and stop to vLLM."
        )
    _check_prompts(folder, served, samples, report)
    written = open_checkpoint(str(folder), _ITSELF | {"trust_remote_code": checkpoint.settings.trust_remote_code})
    return None if is_copy else written


def _merged(
    weights: MergedWeights, towers: dict[str, Stored], dtype: str
) -> Iterator[tuple[str, NDArray[Any] | Stored]]:
    for name in with_progress(list(weights)):
        # Some families keep small tensors in float32 on purpose, and their constants may be integers.
        is_kept = weights.dtype(name) not in FLOATS or (
            len(weights.shape(name)) < 2 and weights.dtype(name) == "float32"
        )
        yield name, weights.stored(name)[name] if is_kept else rounded(name, weights.read(name), dtype)
    yield from towers.items()


def _set_dtype(folder: Path, dtype: str) -> None:
    values, named = read_json(folder / "config.json"), {"dtype": dtype, "torch_dtype": dtype}
    parts = {name: part | named for name, part in values.items() if isinstance(part, dict) and part.keys() & named}
    write_json(folder / "config.json", values | parts | named)


def _write_templates(folder: Path, served: ServedModel) -> None:
    templates = exported_templates(served)
    value = template_value(templates if len(templates) > 1 else templates.get("default"))
    write_json(folder / SETTINGS, read_json(folder / SETTINGS) | {"chat_template": value})
    if (for_images := folder / "chat_template.json").exists():
        source = served.checkpoint.settings.chat_template or read_json(for_images)["chat_template"]
        write_json(for_images, {"chat_template": with_settings(served, source)})


def _generation_config(served: ServedModel) -> dict[str, Any]:
    """Return Handrail's defaults, and none of the base's options that Handrail does not apply."""
    checkpoint, params = served.checkpoint, served.params
    values: dict[str, Any] = {
        "bos_token_id": checkpoint.tokenizer.bos_token_id,
        "eos_token_id": list(served.end_tokens) or None,
        "pad_token_id": checkpoint.tokenizer.pad_token_id,
        "do_sample": not params.greedy,
        "temperature": params.temperature,  # vLLM ignores do_sample, and is greedy only at 0
        "top_k": None if params.greedy else params.top_k,  # transformers' own default is 50
        "stop_strings": list(params.stop) or None,
        "max_new_tokens": served.max_new_tokens,
        "max_length": None if served.max_new_tokens else checkpoint.context_length,
    }
    for name in _ALWAYS if params.greedy else (*_ALWAYS, *_WHEN_SAMPLING):
        if (value := getattr(params, name)) != type(params).model_fields[name].default:
            values[name] = value
    return {name: value for name, value in values.items() if value is not None}


def _check_prompts(folder: Path, served: ServedModel, samples: Sequence[Sample], report: ExportReport) -> None:
    tokenizer = library.auto_tokenizer(folder, None, served.checkpoint.settings.trust_remote_code)

    def encode(sample: Sample) -> list[int]:
        if not served.prompter.has_chat_template:
            return list(tokenizer.encode(sample.messages[-1]["content"]))
        text = tokenizer.apply_chat_template(sample.as_json, add_generation_prompt=True, tokenize=False)
        return list(tokenizer.encode(text, add_special_tokens=False))

    compare_prompts(served, samples, "transformers", encode, report)
