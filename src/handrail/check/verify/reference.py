"""Loads the reference as a user would: with transformers' Auto classes, peft, and the trainer's own extra step."""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
import transformers

from handrail.check.verify import dequantized
from handrail.check.verify.forward import differences, head_logits, image_inputs, jittered, logprobs_of, rewards
from handrail.check.verify.samples import Served, saved_config
from handrail.checkpoint import versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.shards import weight_files
from handrail.core import faults
from handrail.core.errors import LoadError
from handrail.core.resources import available_memory
from handrail.hf.four_bit import avoid_unfit_cpu_kernel
from handrail.hf.model import bars_only_on_a_terminal, quantization_config
from handrail.models.config import SCORE
from handrail.repo.folder import some
from handrail.repo.pickle_files import may_unpickle, refuse_unsafe_pickle
from handrail.repo.weight_files import adapter_file, trained_files, value_head_file


@dataclass(frozen=True, slots=True)
class Reference:
    """The logprobs that plain transformers and peft give for the samples, and their faults in loading the model."""

    name: str
    logprobs: torch.Tensor
    noise: torch.Tensor | None  # how far rounding alone moves each logprob
    faults: tuple[str, ...]


def best_reference(checkpoint: Checkpoint, served: Served) -> Reference:
    """Return the first reference that loads every tensor, or else the first that runs."""
    if stored := _fused_format(checkpoint, served.plan):
        dequantized.require_package(stored)
    incomplete, problems = [], []
    for kind in _classes(checkpoint, served):
        faults.free_memory()
        try:
            reference = _run_reference(kind, checkpoint, served)
        except Exception as error:
            problems.append(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
        else:
            if not reference.faults:
                return reference
            incomplete.append(reference)
    if incomplete:
        return incomplete[0]
    raise LoadError(
        f"Not verified: Handrail serves these files, but plain {_libraries(checkpoint)} cannot load or run them as "
        f"they are, so there is nothing to compare with. {problems[0]}"
    )


def _fused_format(checkpoint: Checkpoint, plan: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the quantization_config of weights that `fused` serves as they are stored. It is empty for all others."""
    return checkpoint.config.quantization if plan["fused"] else {}


def _classes(checkpoint: Checkpoint, served: Served) -> list[Any]:
    """Return the classes that a user might load the folder with. The one that was saved is tried first.

    A multimodal family has two Auto classes, and an adapter may have been trained on either. A class that config.json
    names is used only if no Auto class builds the family, since AutoConfig may choose another than the one named.
    """
    if checkpoint.classifier and not checkpoint.config.is_value_head:
        return [transformers.AutoModelForSequenceClassification]
    if checkpoint.config.own_class(checkpoint.settings.trust_remote_code):
        is_multimodal = "AutoModelForImageTextToText" in checkpoint.config.auto_map
    else:
        is_multimodal = any(sample.has_image for sample in served.samples)
    if is_multimodal:
        return [transformers.AutoModelForImageTextToText]
    saved = saved_config(checkpoint)
    if checkpoint.settings.trust_remote_code and "auto_map" in saved:
        return [transformers.AutoModelForCausalLM]
    family, named = str(saved.get("model_type")), str((saved.get("architectures") or [""])[0])
    tables = transformers.models.auto.modeling_auto
    built = {
        transformers.AutoModelForCausalLM: tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family),
        transformers.AutoModelForImageTextToText: tables.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family),
    }
    kinds = sorted((kind for kind in built if built[kind]), key=lambda kind: built[kind] != named)
    return kinds or [getattr(transformers, named, transformers.AutoModelForCausalLM)]


def _libraries(checkpoint: Checkpoint) -> str:
    return f"transformers {versions.VERSION}" + (
        f" with peft {peft.__version__}" if checkpoint.files.adapter_config else ""
    )


def _run_reference(kind: Any, checkpoint: Checkpoint, served: Served) -> Reference:
    """Load the model with the class `kind`, apply what training saved beside it, and run the samples."""
    options = _load_options(checkpoint, served.plan)
    head = checkpoint.classifier if checkpoint.adapter and not checkpoint.config.is_value_head else None
    if head:  # as its training script built the model, before peft put the trained head in
        options |= {"num_labels": len(head.labels), "ignore_mismatched_sizes": True}
    dtype, stored = options[versions.DTYPE_ARGUMENT], _fused_format(checkpoint, served.plan)
    base = (
        _dequantized_folder(checkpoint, dtype)
        if stored and dequantized.needs_copy(stored)
        else _base_folder(checkpoint)
    )
    with base as folder, bars_only_on_a_terminal():
        model, found = kind.from_pretrained(folder, output_loading_info=True, **options)
    if stored and dtype == torch.float32:
        model.float()  # some versions of transformers dequantise MXFP4 to bfloat16, which holds it exactly
    avoid_unfit_cpu_kernel(model)
    missing, unexpected = found["missing_keys"], [name for name in found["unexpected_keys"] if "v_head." not in name]
    if head:
        model.config.get_text_config().pad_token_id = head.pad_token_id
        missing = [name for name in missing if name != SCORE]
        unexpected = [name for name in unexpected if not {"lm_head", "embed_out"} & set(name.split("."))]
    problems = list(_left_out("transformers", missing, unexpected))
    saved = saved_config(checkpoint)
    if not versions.IS_5 and "rope_parameters" in (saved.get("text_config") or saved):
        problems.append(f"transformers {versions.VERSION} ignores the rope_parameters that version 5 saved.")
    if versions.ignores_layer_types(saved, model.config):
        problems.append(f"transformers {versions.VERSION} ignores the layer_types of a Mistral.")
    weights = " on the dequantised weights" if stored else ""
    name = f"{type(model).__name__} in {str(dtype).removeprefix('torch.')}{weights}, by {_libraries(checkpoint)}"
    # Quantised layers compute in 16 bits or fewer, whatever the rest does.
    coarsest = torch.bfloat16 if getattr(model, "is_quantized", False) else dtype
    if model.config.get_text_config().vocab_size != checkpoint.vocab_size:
        model.resize_token_embeddings(checkpoint.vocab_size, mean_resizing=False)  # as the training script did
    problems += _load_trained(model, checkpoint)
    if checkpoint.files.adapter_config:
        model = _with_adapter(model, checkpoint, problems)
    needs_image = any(sample.has_image and not sample.image_inputs for sample in served.samples)
    image = image_inputs(checkpoint) if needs_image else {}
    measure: Any = head_logits if checkpoint.classifier else partial(logprobs_of, image=image)
    if checkpoint.config.is_value_head:
        file = value_head_file(checkpoint.files.folder)
        home = checkpoint.files.folder.file(file) if file else checkpoint.weights.stored[SCORE].file
        measure = partial(rewards, head=_load_file(home, checkpoint))
    logprobs = measure(model.eval(), served.samples)
    noise = None
    if coarsest != torch.float32:
        with jittered(model.get_input_embeddings(), torch.finfo(coarsest).eps):
            noise = differences(measure(model, served.samples), logprobs)
    return Reference(name, logprobs, noise, tuple(problems))


def _load_options(checkpoint: Checkpoint, plan: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `from_pretrained` for the served model's device, type and quantisation."""
    dtype, gpus, stored = getattr(torch, plan["dtype"]), plan["gpus"], _fused_format(checkpoint, plan)
    if plan["fused"]:
        # `fused` computes in float32 on weights of 16 bits or fewer, which transformers cannot do. So the reference is
        # in float32 if that fits with a fifth more memory to work in, and otherwise in bfloat16.
        shapes = checkpoint.layout.shapes.values() if stored else map(checkpoint.weights.shape, checkpoint.weights)
        count = sum(map(math.prod, shapes))
        count += checkpoint.tower.nbytes // 2 if checkpoint.tower else 0
        free = available_memory() / 1.2
        if 2 * count > free:
            raise MemoryError("The reference does not fit in this machine's memory, even in 16 bits.")
        dtype = torch.float32 if 4 * count <= free else torch.bfloat16
    options = {
        versions.DTYPE_ARGUMENT: dtype,
        "device_map": "balanced" if len(gpus) > 1 else {"": gpus[0] if gpus else plan["device"]},
        "trust_remote_code": checkpoint.settings.trust_remote_code,
        **versions.NO_HUB_KERNELS,
    }
    if len(gpus) > 1:
        options["max_memory"] = {gpu: torch.cuda.mem_get_info(gpu)[0] for gpu in gpus}
    saved = saved_config(checkpoint)
    if plan["attention"] == "eager" or (saved.get("text_config") or saved).get("attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # the default, sdpa, leaves out a soft cap
    if plan["quantize"] != "none" and not plan["fused"]:
        options["quantization_config"] = quantization_config(plan["quantize"], plan["weight_only_int8"], dtype)
    return options | dequantized.dequantizing_options(stored) if stored else options


@contextmanager
def _base_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield the base's folder without the files that transformers would load although they are not served.

    transformers applies an adapter that lies beside the weights whatever `use_adapter` says, and falls back on a
    pickle.
    """
    folder, served = checkpoint.files.base.path, weight_files(checkpoint.files.base, [])
    for name in served:
        _require_safe(folder / name, checkpoint)
    unsafe = () if may_unpickle(checkpoint.settings.trust_remote_code) else (".bin", ".pt", ".pth")
    hidden = [f for f in folder.iterdir() if f.name.startswith("adapter_") or f.name.lower().endswith(unsafe)]
    if not hidden:
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for file in set(folder.iterdir()).difference(hidden):
            Path(view, file.name).symlink_to(file.resolve())
        yield Path(view)


@contextmanager
def _dequantized_folder(checkpoint: Checkpoint, dtype: torch.dtype) -> Iterator[Path]:
    """Yield a temporary copy of a quantised base, with plain weights in `dtype`."""
    base = checkpoint.files.base
    tensors: dict[str, torch.Tensor] = {}
    for name in weight_files(base, []):
        tensors |= _load_file(base.path / name, checkpoint)
    config = {name: value for name, value in base.json("config.json").items() if name != "quantization_config"}
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, "config.json").write_text(json.dumps(config))
        for file in base.path.glob("*.py"):  # the repo's own code
            Path(copy, file.name).symlink_to(file.resolve())
        dequantized.write_dequantized(tensors, checkpoint.config.quantization, dtype, Path(copy))
        yield Path(copy)


def _require_safe(file: Path, checkpoint: Checkpoint) -> None:
    """Raise LoadError if the libraries would unpickle this file and that is not safe.

    They go by a file's name, so they would unpickle even a file that Handrail has read as safetensors.
    """
    if file.suffix != ".safetensors":
        refuse_unsafe_pickle(file, checkpoint.settings.trust_remote_code)


def _load_file(file: Path, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    _require_safe(file, checkpoint)
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    return dict(torch.load(file, map_location="cpu", weights_only=True))


def _load_trained(model: Any, checkpoint: Checkpoint) -> Iterator[str]:
    """Load the tensors that were trained in full beside the adapter, as their trainers do. Yield what is left out."""
    folder, adapted = checkpoint.files.folder, checkpoint.files.adapter_config is not None
    own = model.state_dict().keys()
    wrapped = (".original_module.", ".modules_to_save.", *(() if adapted else (".base_layer.",)))
    for name in trained_files(folder) if adapted or not adapter_file(folder) else ():
        tensors = {}
        for saved, tensor in _load_file(folder.file(name), checkpoint).items():
            if tensor.is_floating_point() and not any(part in saved for part in wrapped):
                key = saved.removeprefix("base_model.model.").replace(".base_layer.", ".")
                spellings = (key, f"model.{key}", key.removeprefix("model."))
                tensors[next((each for each in spellings if each in own), key)] = tensor
        yield from _left_out("transformers", (), model.load_state_dict(tensors, strict=False).unexpected_keys)


def _with_adapter(model: Any, checkpoint: Checkpoint, problems: list[str]) -> Any:
    """Return the model with its adapter loaded by peft. Add any tensors that peft left out to `problems`."""
    _require_safe(checkpoint.files.folder.file(adapter_file(checkpoint.files.folder) or ""), checkpoint)
    # peft does not report the tensors that it could not place, but torch passes them to this hook.
    loads: list[Any] = []
    with model.register_load_state_dict_post_hook(lambda _, keys: loads.append(keys)):
        adapted = peft.PeftModel.from_pretrained(model, str(checkpoint.folder), torch_device="cpu")
    for keys in loads:
        problems += _left_out("peft", [name for name in keys.missing_keys if ".default" in name], keys.unexpected_keys)
    return adapted


def _left_out(library: str, missing: Sequence[str], unexpected: Sequence[str]) -> Iterator[str]:
    if missing:
        yield f"Plain {library} finds no values for {some(missing, 2)}, and leaves them untrained."
    if unexpected:
        yield f"Plain {library} finds no place for {some(unexpected, 2)}, and drops them."
