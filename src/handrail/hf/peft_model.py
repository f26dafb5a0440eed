"""Has peft put an adapter that is more than a plain LoRA on a transformers model, and accounts for every tensor."""

import dataclasses
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import peft
import torch
from packaging.version import Version
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.dora import DoraLinearLayer

from handrail.checkpoint import versions
from handrail.checkpoint.adapter import Adapter
from handrail.checkpoint.adapter_config import FILE
from handrail.core.errors import LoadError, OutdatedError
from handrail.hf.accounting import Ledger
from handrail.hf.experts.forward import ExpertFactors, LoraExperts, rounded_of
from handrail.hf.lora import LoraLinear, UnreadableWeightError, is_router, linear_layers
from handrail.hf.model import quietly
from handrail.repo.folder import some

_PREFIX = "base_model.model."
_NAME = "default"  # peft's name for a model's only adapter
_FACTOR = re.compile(r"\.lora_[AB]\.default\.weight$")


def with_adapter(model: Any, adapter: Adapter) -> Any:
    """Return the model in peft's wrapper, with the adapter on it. Raise LoadError if the adapter does not fit.

    The adapter is not merged, as 16-bit or quantised weights would round much of it away.
    """
    dry_run = model.device.type == "meta"
    config = _peft_config(adapter, dry_run, hasattr(model.config, "num_scores"))
    ledger = Ledger(adapter.weights, model.dtype, dry_run=dry_run)
    tensors = {_PREFIX + name: tensor for name, tensor in ledger.state_dict().items()}
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    try:
        with quietly():
            wrapped = peft.get_peft_model(model, config)
            tensors = _in_this_expert_layout(tensors, wrapped, adapter)
            placed = _place_factors(wrapped, tensors)
            found = peft.set_peft_model_state_dict(wrapped, {n: t for n, t in tensors.items() if n not in placed})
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
    unset = {_plain(name) for name in found.missing_keys} & saved - own.keys() - set(map(_plain, placed))
    unset -= _never_trained(wrapped, unset, adapter)
    if lacking := [name for name in unset if ".base_layer." not in name and not adapter.config.saves_whole(name)]:
        raise LoadError(f"{adapter.file} lacks tensors that {FILE} calls for: {some(lacking)}. Save the adapter again.")
    before = set(map(id, own.values()))
    if dropped := ledger.unaccounted(t for t in (*wrapped.parameters(), *wrapped.buffers()) if id(t) not in before):
        raise LoadError(
            f"The model that peft {peft.__version__} built does not hold these tensors of {adapter.file}: "
            f"{some(dropped)}. Install the version of peft that saved it, or upload the result of merge_and_unload()."
        )
    if not dry_run and adapter.config.is_lora_on_linear_layers:
        replace_lora_layers(wrapped)
    _replace_expert_wrappers(wrapped)
    return wrapped.eval().requires_grad_(False)


@torch.no_grad()
def replace_lora_layers(wrapped: Any) -> None:
    """Replace peft's linear layers that hold a plain LoRA or DoRA by `LoraLinear`, and leave the others to peft.

    `packed` can fuse a `LoraLinear`. It also works out DoRA's scales once, where peft does so at every step, from the
    whole weight matrix.
    """
    model = wrapped.get_base_model()
    for name, layer in linear_layers(model, model.device).items():
        if _is_plain_lora(lora := layer.module) and not is_router(layer.base):
            a, b = lora.lora_A[_NAME].weight.detach(), lora.lora_B[_NAME].weight.float() * lora.scaling[_NAME]
            magnitude = lora.lora_magnitude_vector[_NAME].weight if _NAME in lora.lora_magnitude_vector else None
            with suppress(UnreadableWeightError):
                model.set_submodule(name, LoraLinear(layer, layer.factors(a, b, magnitude)).eval())


@torch.no_grad()
def _replace_expert_wrappers(parent: Any) -> None:
    """Replace peft's wrappers around rounded experts by `LoraExperts`.

    At every step, peft would build the change to all experts of a layer, which is as large as their unrounded weights.
    """
    for name, child in list(parent.named_children()):
        base, lora = child, dict[str, list[ExpertFactors]]()
        while parameter := getattr(base, "parameter_name", None):  # one wrapper for each parameter
            if rounded_of(experts := base.get_base_layer()):
                lora[parameter] = [_expert_factors(base, experts)]
            base = base.base_layer
        if lora:
            setattr(parent, name, LoraExperts(base, lora))
        else:
            _replace_expert_wrappers(base)


def _expert_factors(wrapper: Any, experts: Any) -> ExpertFactors:
    """Return the factors that peft holds for one parameter. A's rows go expert by expert, and B's rank by rank."""
    if wrapper.parameter_name not in experts.rounded.stacks:
        raise LoadError(
            f"The adapter changes {wrapper.parameter_name} of the experts, which cannot be done once they are rounded. "
            "Set quantize to none."
        )
    a = torch.unflatten(wrapper.lora_A[_NAME].weight, 0, (wrapper.num_experts, -1))
    b = torch.unflatten(wrapper.lora_B[_NAME].weight, 1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    b = b.float() * wrapper.scaling[_NAME]
    if getattr(wrapper, "_did_swap_in_out_features", False) == experts.is_transposed:  # peft before 0.19
        a, b = b.mT, a.mT
    return ExpertFactors(a.to(experts.down_proj).contiguous(), b.to(experts.down_proj).contiguous(), 0)


def _is_plain_lora(layer: Any) -> bool:
    """Return whether the module is peft's LoRA or DoRA on a linear layer, and none of its other variants."""
    if not isinstance(layer, LoraLayer) or "Linear" not in type(layer).__name__ or _NAME not in layer.lora_A:
        return False
    factors = layer.lora_A[_NAME], layer.lora_B[_NAME]
    if any(type(factor) is not torch.nn.Linear or factor.bias is not None for factor in factors):
        return False
    if _NAME in layer.lora_magnitude_vector:
        return type(layer.lora_magnitude_vector[_NAME]) is DoraLinearLayer
    return _NAME not in getattr(layer, "lora_variant", ())


def _place_factors(model: Any, tensors: dict[str, torch.Tensor]) -> set[str]:
    """Copy in the LoRA factors that already have the model's names, and return those names.

    In some families, peft's own loader would rename them a second time.
    """
    factors = {name.replace(".default.", "."): each for name, each in model.named_parameters() if _FACTOR.search(name)}
    placed = {name for name, tensor in tensors.items() if name in factors and factors[name].shape == tensor.shape}
    for name in placed:
        factors[name].data.copy_(tensors[name])
    return placed


def _never_trained(model: Any, unset: set[str], adapter: Adapter) -> set[str]:
    """Return the factors among `unset` that belong to experts which training never adapted. They stay at zero.

    peft takes a target such as `down_proj` to mean the stacked experts too, where training may have met only the dense
    layers of that name. Such a parameter counts as never adapted if the file has no tensor for it in any layer.
    """
    asked = [name.rpartition(".")[2] for name in adapter.config.other_options.get("target_parameters", ())]
    added = defaultdict[str, set[str]](set)
    for name, layer in model.named_modules():
        if (parameter := getattr(layer, "parameter_name", None)) and parameter not in asked:
            added[parameter] |= {f"{_plain(name)}.lora_{letter}.weight" for letter in "AB"}
    return {name for names in added.values() if names <= unset for name in names}


def _in_this_expert_layout(tensors: dict[str, torch.Tensor], model: Any, adapter: Adapter) -> dict[str, torch.Tensor]:
    """Return the tensors, with any LoRA on stacked experts converted to the layout of the installed peft.

    peft 0.19 exchanged the two factors of such a LoRA. Where the experts are square, no shape shows the difference.
    """
    options = adapter.config.model_extra or {}
    if not options.get("target_parameters"):
        return tensors
    older = versions.has_older_expert_layout(options.get("peft_version"), adapter.file.with_name(FILE))
    if not older and Version(peft.__version__).release < (0, 19):
        raise OutdatedError(
            f"{adapter.file} adapts experts in the layout of peft 0.19 and later. Install a newer peft."
        )
    if not older:
        return tensors
    exchanged = {}
    for name, layer in model.named_modules():
        a, b = f"{name}.lora_A.weight", f"{name}.lora_B.weight"
        if getattr(layer, "_did_swap_in_out_features", False) and a in tensors and b in tensors:
            # A's rows go expert by expert, and B's columns rank by rank.
            exchanged[a] = torch.unflatten(tensors[b], 1, (-1, layer.num_experts)).permute(2, 1, 0).flatten(0, 1)
            exchanged[b] = torch.unflatten(tensors[a], 0, (layer.num_experts, -1)).permute(2, 1, 0).flatten(1, 2)
    return tensors | exchanged


def _plain(name: str) -> str:
    return name.removeprefix(_PREFIX).replace(".default", "")


def _peft_config(adapter: Adapter, dry_run: bool, classifies: bool) -> Any:
    """Return peft's config for the adapter. Raise OutdatedError if it has options that this peft does not know."""
    saved, file = adapter.config, adapter.file.with_name(FILE)
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(saved.peft_type)
    known = {field.name for field in dataclasses.fields(kind) if field.init} if kind else set()
    unknown = saved.other_options.keys() - known if kind else {f"peft_type {saved.peft_type}"}
    if saved.ensure_weight_tying and "ensure_weight_tying" not in known and adapter.reason:
        unknown = {*unknown, "ensure_weight_tying"}
    if unknown:
        raise OutdatedError(
            f"{file} sets {some(unknown)}, which peft {peft.__version__} does not know. Install a newer peft, or "
            "upload the result of merge_and_unload(). If it is a remark of your own, remove it."
        )
    # Whole tensors, biases among them, are in the model already.
    values = saved.model_dump(
        exclude_unset=True, exclude={"modules_to_save", "lora_dropout", "runtime_config", "auto_mapping"}
    )
    values |= {"inference_mode": True, "task_type": "CAUSAL_LM", "base_model_name_or_path": None}
    if classifies:
        values["task_type"] = None  # SEQ_CLS would wrap the head, which is in the model already
        if isinstance(saved.target_modules, list) and saved.saves_whole("score"):
            values["target_modules"] = [name for name in saved.target_modules if name != "score"]
    if dry_run or not saved.changes_base:
        values["init_lora_weights"] = True
    try:
        return kind(**{name: value for name, value in values.items() if name in known})
    except (ValueError, TypeError, ImportError) as error:
        raise LoadError(f"{file} has a bad value: {error} Correct it.") from error
