"""Tells what each file of weights in a model's folder is for, by its name alone."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from handrail.repo.folder import Folder

FULL_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TRAINER_STATE = re.compile(
    r"(training_args|optimizer|optim|scheduler|lr_scheduler|scaler|sampler|rng_state|random_states|dl_state_dict"
    r"|custom_checkpoint|extra_state|recipe_state|trainer_state|training_state|train_state)"
    r"([-_.](\d+|of|states?|dict|rank\d*|world_size))*\.\w+|.*_optim_states\.pt"
)
# peft saves only the adapter, so trainers put the tensors that they trained in full beside it. ms-swift writes the
# first of these, the Qwen-VL fine-tuning scripts the second, and LLaVA and its descendants the third.
_TRAINED_IN_FULL = ("vit", "non_lora_state_dict", "non_lora_trainables")
_VALUE_HEAD = "value_head"
_READABLE = (".safetensors", ".bin", ".pt", ".pth")  # in the order of preference
_SUFFIXES = (
    *_READABLE,
    ".pth.tar",
    ".ckpt",
    ".pkl",
    ".pickle",
    ".npz",
    ".h5",
    ".msgpack",
    ".ot",
    ".gguf",
    ".onnx",
    ".tflite",
)
_OTHER_FORMAT = "another format of the weights that are served"
_REASONS = {
    TRAINER_STATE.pattern: "a trainer's state, which only resumes training",
    r".*\.(gguf|onnx|tflite)|(ggml|openvino|gptq_model).*|consolidated([-.]\d+(-of-\d+)?)?\.\w+"
    r"|(tf|flax|rust)_model(-\d+-of-\d+)?\.\w+": "an export for another library",
    r"pytorch_model_fsdp\.bin|model_world_size_\d+_rank_\d+\.pt|.*mp_rank_\d+_model_states\.pt": (
        "the trainer's own copy of the weights"
    ),
    r"(model[-_.])?mtp([-_.]\w+)*\.\w+|medusa_lm_head\.\w+": "a head that only drafts tokens",
    r"spk_dict\.pt": "the voices in which the model speaks",
}
# The names of other copies of the full weights, such as model.pt or transformers' variant model.fp16.safetensors.
_COPY_OF_FULL = re.compile(r"(pytorch_)?model(\.(fp|bf)\d+)?(-\d+-of-\d+)?(\.(fp|bf)\d+)?\.\w+|weights\.npz")


def trained_files(folder: Folder) -> list[str]:
    """Return the files of tensors that were trained in full and saved apart from the model or adapter."""
    return [name for stem in _TRAINED_IN_FULL if (name := _best_format(folder, stem))]


def value_head_file(folder: Folder) -> str | None:
    return _best_format(folder, _VALUE_HEAD)


def passed_over(folder: Folder, used: Collection[str]) -> dict[str, str]:
    """Return why each unused file of weights can be left out, for the files whose names show a reason."""
    return {name: reason for name in _others(folder, used) if (reason := _reason(folder, name))}


def unknown_files(folder: Folder, used: Collection[str] = ()) -> list[str]:
    """Return the files that may hold weights, that are not read, and whose names give no reason to leave them out."""
    read = {*used, *trained_files(folder), value_head_file(folder)}
    return [name for name in _others(folder, ()) if name not in read and not _reason(folder, name)]


def _best_format(folder: Folder, stem: str) -> str | None:
    return next((stem + suffix for suffix in _READABLE if stem + suffix in folder.files), None)


def _others(folder: Folder, used: Collection[str]) -> list[str]:
    return sorted(name for name in folder.files if name.lower().endswith(_SUFFIXES) and name not in used)


def _reason(folder: Folder, name: str) -> str | None:
    stem = PurePosixPath(name).stem
    if stem in (*_TRAINED_IN_FULL, _VALUE_HEAD):
        return _OTHER_FORMAT if _best_format(folder, stem) not in (name, None) else None
    if stem == "adapter_model" and any(each in folder for each in ADAPTER_WEIGHTS):
        return "an adapter that is not served, or another format of the one that is"
    if _COPY_OF_FULL.fullmatch(name) and any(map(FULL_WEIGHTS.fullmatch, folder.files)):
        return "another format or another save of the full weights"
    return next((reason for pattern, reason in _REASONS.items() if re.fullmatch(pattern, name)), None)


def has_full_weights(folder: Folder) -> bool:
    return any(FULL_WEIGHTS.fullmatch(name) for name in folder.files)


def adapter_file(folder: Folder) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in folder), None)


def has_weights(folder: Folder) -> bool:
    return has_full_weights(folder) or adapter_file(folder) is not None
