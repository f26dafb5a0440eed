"""Finds a decoder's classification or reward head. The model is loaded with `score` as its output layer."""

from collections.abc import Mapping
from typing import Any

from handrail.checkpoint.adapter_config import AdapterConfig
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.other_kinds import refuse_own_head
from handrail.checkpoint.places import ModelFiles
from handrail.checkpoint.tensor_check import with_model_names
from handrail.checkpoint.trainer import ARGUMENTS, TrainerRecord
from handrail.checkpoint.weights import read_headers
from handrail.core.classifier import Classifier, ScoreFunction
from handrail.core.errors import LoadError
from handrail.models.config import SCORE, SCORE_BIAS
from handrail.repo.folder import Folder, some
from handrail.repo.stored import Stored
from handrail.repo.weight_files import adapter_file, value_head_file

_CLASS = "ForSequenceClassification"
_SAVED_AS = (SCORE, "score.modules_to_save.default.weight", "score.modules_to_save.weight")
VALUE_HEAD = {"v_head.summary.weight": SCORE, "v_head.summary.bias": SCORE_BIAS}  # TRL's names, and Handrail's
_FUNCTIONS: dict[str, ScoreFunction] = {"regression": "none", "multi_label_classification": "sigmoid"}


def claims_head(files: ModelFiles) -> bool:
    """Return whether the config files say that the model is a classifier. No tensor is looked at."""
    adapter = files.adapter_config
    in_adapter = adapter is not None and (_trained_with_head(adapter) or adapter.saves_whole(SCORE))
    return in_adapter or _CLASS in str(files.base.json("config.json").get("architectures"))


def _trained_with_head(adapter: AdapterConfig) -> bool:
    """Return whether an adapter was trained on a classifier.

    Without a task_type, peft notes the model's class, and saves the head only if modules_to_save names it.
    """
    return adapter.task_type == "SEQ_CLS" or _CLASS in str((adapter.model_extra or {}).get("auto_mapping"))


def own_head(base: Folder, config: CheckpointConfig, tensors: Mapping[str, Stored]) -> Stored | None:
    """Return the classification head among the base's tensors, or None.

    config.json must name a classifier's class, because other classes use a layer called `score` for other purposes.
    """
    if SCORE not in tensors or not any(name.endswith(_CLASS) for name in config.architectures):
        return None
    if f"AutoModel{_CLASS}" in config.auto_map:
        refuse_own_head(base)
    return tensors[SCORE]


def adapter_head(files: ModelFiles, base_has_one: bool, trusted: bool) -> Stored | None:
    """Return the classification head that was saved with the adapter, or None. Raise LoadError if one is missing."""
    if (config := files.adapter_config) is None or not claims_head(files):
        return None
    tensors, _ = read_headers(files.folder, [adapter_file(files.folder) or ""], trusted)
    head = next((tensors[name] for name in _SAVED_AS if name in tensors), None)
    if head is None and _trained_with_head(config) and not base_has_one:
        if any(name.startswith(("score.", "classifier.")) and ".lora_" not in name for name in tensors):
            refuse_own_head(files.folder)
        raise LoadError(
            f"{files.folder} holds a classifier's adapter without its head ({SCORE}), and its base has none. The "
            'scores would be random. Train it with task_type SEQ_CLS, or with modules_to_save=["score"].'
        )
    return head


def value_head(
    files: ModelFiles, saved: Mapping[str, Stored], record: TrainerRecord, trusted: bool, notes: list[str]
) -> dict[str, Stored]:
    """Return a reward model's value head as the tensors of `score`. It is in a file of its own, or among `saved`.

    PPO leaves the same head beside a model that writes text, so the head counts only if the trainer says so.
    """
    file = value_head_file(files.folder)
    if not record.is_reward_model:
        if file:
            notes.append(
                f"The value head in {file} is not used, as no file of the trainer says that this is a reward model. "
                f'If it is one, put {{"rlhf_type": "rm"}} in {ARGUMENTS} beside it, and it will give rewards.'
            )
        return {}
    if file:
        files.folder.fetch(file)
        tensors = read_headers(files.folder, [file], trusted)[0]
    else:
        tensors = {name: stored for name, stored in saved.items() if name.startswith("v_head.")}
    if not (file or tensors):
        if not claims_head(files):
            raise LoadError(
                f"{files.folder} was trained as a reward model, by its trainer's arguments, and has no value head. "
                "Upload the value_head.safetensors that was saved with it."
            )
        return {}
    weight = tensors.get("v_head.summary.weight")
    if not weight or weight.shape[:1] != (1,) or tensors.keys() - VALUE_HEAD.keys():
        raise LoadError(
            f"The value head of {files.folder} has the tensors {some(tensors) or 'none'}. Handrail serves TRL's, "
            "which is one layer, v_head.summary, with one output."
        )
    return {VALUE_HEAD[name]: stored for name, stored in tensors.items()}


def with_head(config: CheckpointConfig, head: Stored) -> CheckpointConfig:
    """Return the config of a classifier with this head."""
    if len(head.shape) != 2 or not head.shape[0]:
        raise LoadError(f"{SCORE} in {head.file} has the shape {list(head.shape)}, which is no head's. Save it again.")
    return config.as_classifier(head.shape[0])


def with_value_head(config: CheckpointConfig, head: Mapping[str, Stored]) -> CheckpointConfig:
    """Return the config of a reward model with this value head."""
    return with_head(config, head[SCORE]).with_value_head(bias=SCORE_BIAS in head)


def check_value_head(head: Mapping[str, Stored], layout: Layout) -> None:
    """Raise LoadError if a value head's tensors lack the shapes that the model needs."""
    if wrong := [name for name, stored in head.items() if stored.shape != layout.shapes[name]]:
        raise LoadError(
            f"The value head in {head[SCORE].file} has the shape {list(head[wrong[0]].shape)}, and this model needs "
            f"{list(layout.shapes[wrong[0]])}. Upload the one that was saved with the weights."
        )


def without_output(tensors: Mapping[str, Stored], old: Layout, new: Layout, notes: list[str]) -> dict[str, Stored]:
    """Return a base's tensors without its output layer, which a head replaces, under the classifier's names."""
    output = old.output.removesuffix("weight")
    kept = {name: stored for name, stored in tensors.items() if not (old.place(name) or name).startswith(output)}
    return with_model_names(kept, new, notes)


def read_classifier(files: ModelFiles, config: CheckpointConfig, tokenizer: Any, notes: list[str]) -> Classifier | None:
    """Return a classifier's labels, score function and pad token, or None for a model that writes text.

    They come from config.json, which an adapter has only if training saved one beside it.
    """
    if not (count := config.num_scores):
        return None
    if config.is_value_head:
        notes.append("It is a reward model, and writes no text. Its value head scores the last token.")
        return Classifier(("reward",), "none", None)
    saved, file = files.folder.json("config.json"), f"{files.folder}/config.json"
    if "config.json" not in files.folder:
        saved, file = files.base.json("config.json"), f"{files.base}/config.json"
        if len(saved.get("id2label") or ()) != count:  # the base's labels belong to another head
            saved = {}
    if not (labels := _labels(saved.get("id2label"), count, file)):
        labels = tuple(f"LABEL_{index}" for index in range(count))
        notes.append(f"No config.json names the labels in id2label, so they are numbered from {labels[0]}.")
    function = _FUNCTIONS.get(str(saved.get("problem_type")), "sigmoid" if count == 1 else "softmax")
    pad = config.text_option("pad_token_id")
    if files.adapter_config:
        # Training in batches needs a pad token. If the config has none, trainers give the model the tokenizer's.
        own = (saved.get("text_config") or saved).get("pad_token_id")
        pad = next((each for each in (own, pad, tokenizer.pad_token_id) if type(each) is int), None)
    notes.append(f"It is a classifier, and writes no text. Labels: {count:,}. Default function_to_apply: {function}.")
    return Classifier(labels, function, pad)


def _labels(names: Any, count: int, file: str) -> tuple[str, ...]:
    """Return the labels that config.json's id2label names, in the order of the head's outputs."""
    if not names:
        return ()
    if not isinstance(names, dict) or names.keys() != set(map(str, range(count))):
        raise LoadError(
            f"{file} has a bad value: id2label should name the head's {count:,} labels, by numbers from 0. Correct it."
        )
    return tuple(str(names[str(index)]) for index in range(count))
