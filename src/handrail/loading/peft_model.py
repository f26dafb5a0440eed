"""An adapter put on a transformers model by peft, with every tensor accounted for."""

import dataclasses
from typing import Any

import peft
import torch

from handrail.core.errors import LoadError
from handrail.loading.adapter import Adapter
from handrail.loading.adapter_config import FILE
from handrail.loading.files import some
from handrail.loading.stock_model import quietly

_PREFIX = "base_model.model."


def with_adapter(model: Any, adapter: Adapter) -> Any:
    """Not merged: adding it to 16-bit or quantised weights would round much of it away."""
    rehearsal = model.device.type == "meta"
    config = _peft_config(adapter, rehearsal)
    tensors = adapter.weights.placeholders() if rehearsal else adapter.weights.state_dict()
    own = {name for name, _ in model.named_parameters()}
    try:
        with quietly():
            wrapped = peft.get_peft_model(model, config)
            found = peft.set_peft_model_state_dict(wrapped, {_PREFIX + name: t for name, t in tensors.items()})
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError) or "memory" in str(error):
            raise
        raise LoadError(
            f"peft {peft.__version__} cannot put the adapter {adapter.file} on {adapter.base}: "
            f"{' '.join(str(error).split())[:300]} Check base_model, and that {FILE} was saved with these weights."
        ) from error
    if found.unexpected_keys:
        raise LoadError(
            f"The adapter {adapter.file} has tensors that match no layer of {adapter.base}: "
            f"{some(map(_plain, found.unexpected_keys), 2)}. Set base_model to the model that it was trained on."
        )
    saved = {_plain(name) for name in peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)}
    unset = {_plain(name) for name in found.missing_keys} & saved - own
    if lacking := [name for name in unset if ".base_layer." not in name and not adapter.config.saves_whole(name)]:
        raise LoadError(f"{adapter.file} lacks tensors that {FILE} calls for: {some(lacking)}. Save the adapter again.")
    return wrapped.eval().requires_grad_(False)


def _plain(name: str) -> str:
    return name.removeprefix(_PREFIX).replace(".default", "")


def _peft_config(adapter: Adapter, rehearsal: bool) -> Any:
    saved, file = adapter.config, adapter.file.with_name(FILE)
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(saved.peft_type)
    known = {field.name for field in dataclasses.fields(kind) if field.init} if kind else set()
    unknown = saved.other_options.keys() - known if kind else {f"peft_type {saved.peft_type}"}
    if saved.ensure_weight_tying and "ensure_weight_tying" not in known and adapter.reason:
        unknown = {*unknown, "ensure_weight_tying"}
    if unknown:
        raise LoadError(
            f"{file} sets {some(unknown)}, which peft {peft.__version__} does not know. Install a newer peft, or "
            "upload the result of merge_and_unload(). If it is a remark of your own, remove it."
        )
    # Whole tensors, biases among them, are in the model already.
    values = saved.model_dump(
        exclude_unset=True, exclude={"modules_to_save", "lora_dropout", "runtime_config", "auto_mapping"}
    )
    values |= {"inference_mode": True, "task_type": "CAUSAL_LM", "base_model_name_or_path": None}
    if rehearsal or not saved.changes_base:
        values["init_lora_weights"] = True
    try:
        return kind(**{name: value for name, value in values.items() if name in known})
    except (ValueError, TypeError, ImportError) as error:
        raise LoadError(f"{file} has a bad value: {error} Correct it.") from error
