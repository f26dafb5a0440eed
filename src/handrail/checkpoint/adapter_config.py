"""Reads adapter_config.json without peft, whose import takes seconds that a plain LoRA need not pay."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from handrail.checkpoint.other_kinds import refuse_head
from handrail.core.errors import LoadError
from handrail.core.validation import first_problem
from handrail.repo.folder import Folder

FILE = "adapter_config.json"
# Options that change nothing once training is over, or only together with a switch that is judged by itself.
_INERT = frozenset({
    "auto_mapping", "inference_mode", "peft_version", "lora_dropout", "fan_in_fan_out", "bias", "megatron_core",
    "qalora_group_size", "runtime_config", "loftq_config", "eva_config", "corda_config", "lora_ga_config",
    "astra_config",
})  # fmt: skip
# Options that adapt embeddings or stacked experts, and leave the LoRA of linear layers as it is.
_BESIDE_LINEAR_LAYERS = frozenset({"trainable_token_indices", "target_parameters"})
# The values of init_lora_weights that leave the base's weights as they are.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# These change the base by a function of its weights alone, which peft repeats at each load. All others change it by
# data or random numbers that were not saved, or are not known here.
_REPEATABLE_STARTS = ("pissa", "olora", "loftq")
# These act on a whole prompt or pick their own weights, which a step-by-step engine would get silently wrong.
_UNSERVABLE = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "MULTITASK_PROMPT_TUNING", "CPT", "CARTRIDGE", "XLORA")


class AdapterConfig(BaseModel):
    """An adapter's config. The options that Handrail follows have peft's defaults; the rest are in `model_extra`."""

    model_config = ConfigDict(frozen=True, extra="allow")

    peft_type: Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True)] = ""
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = Field(8, ge=0)
    lora_alpha: float = Field(8, allow_inf_nan=False)
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    init_lora_weights: bool | str = True

    @property
    def other_options(self) -> dict[str, Any]:
        """The options in `model_extra` that are switched on and may change the model's answers."""
        return {name: value for name, value in (self.model_extra or {}).items() if value and name not in _INERT}

    @property
    def changes_base(self) -> bool:
        """Whether the adapter's initialisation changed the base's weights, as PiSSA's does."""
        return str(self.init_lora_weights).lower() not in _PLAIN_STARTS

    @property
    def needs_peft(self) -> str | None:
        """The reason why the adapter is more than a plain LoRA or DoRA, or None if its config shows none."""
        if self.peft_type != "LORA":
            return f"it is of the kind {self.peft_type}"
        if self.changes_base:
            return f"it was started by {self.init_lora_weights}, which changes the base"
        return f"it sets {', '.join(self.other_options)}" if self.other_options else None

    @property
    def is_lora_on_linear_layers(self) -> bool:
        """Whether each adapted linear layer gets a plain LoRA or DoRA, whatever the adapter does to other layers."""
        return self.peft_type == "LORA" and self.other_options.keys() <= _BESIDE_LINEAR_LAYERS | {"layer_replication"}

    @property
    def is_plain_in_towers(self) -> bool:
        """Whether all that goes beyond a plain LoRA or DoRA is for the text model's embeddings or experts."""
        return self.peft_type == "LORA" and not self.changes_base and self.other_options.keys() <= _BESIDE_LINEAR_LAYERS

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves_whole(self, module: str) -> bool:
        """Return whether `modules_to_save` names the module or tensor, or a module that holds it."""
        return any(re.match(rf"(.*\.)?{name}($|\.)", module) for name in self.modules_to_save)

    def respelled(self, saved_as: Mapping[str, str]) -> Self:
        """Return the config with its module names and patterns extended to the names that the loaded model uses.

        `saved_as` maps each of the model's modules to the name that it had in training.
        """
        renamed = {module: saved for module, saved in saved_as.items() if module != saved}
        if not renamed:
            return self
        values = self.model_dump(exclude_unset=True)
        for option in ("target_modules", "exclude_modules", "feedforward_modules", "modules_to_save"):
            if (choice := values.get(option)) and choice != "all-linear":
                lost = [m for m, saved in renamed.items() if _names(choice, saved) and not _names(choice, m)]
                kept = [m for m in saved_as if _names(choice, m)] if isinstance(choice, str) else choice
                values[option] = [*kept, *lost] if lost else choice
        for option, default in (("rank_pattern", self.r), ("alpha_pattern", self.lora_alpha)):
            if patterns := values.get(option):
                found = {m: _by_pattern(patterns, saved, default) for m, saved in renamed.items()}
                lost = [m for m, value in found.items() if value not in (default, _by_pattern(patterns, m, default))]
                values[option] = {re.escape(module): found[module] for module in lost} | patterns
        modules = {saved: module for module, saved in renamed.items()}
        if isinstance(tokens := values.get("trainable_token_indices"), dict):
            values["trainable_token_indices"] = {modules.get(name, name): ids for name, ids in tokens.items()}
        if parameters := values.get("target_parameters"):
            parts = (name.rpartition(".") for name in parameters)
            values["target_parameters"] = [modules.get(module, module) + dot + leaf for module, dot, leaf in parts]
        return self.model_validate(values)

    def targets(self, module: str) -> bool | None:
        """Return whether peft would adapt the module, or None if the config leaves that to peft's own tables."""
        if not self.target_modules or self.target_modules == "all-linear":
            return None
        if _names(self.exclude_modules, module) or self.saves_whole(module) or not _names(self.target_modules, module):
            return False
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not layers or isinstance(self.target_modules, str) or module in self.target_modules:
            return True
        number = re.search(r"\.(\d+)\.", module)
        return number is not None and int(number[1]) in layers


def _names(choice: list[str] | str | None, module: str) -> bool:
    """Return whether an option such as `target_modules`, which is a pattern or a list of endings, names the module."""
    if isinstance(choice, str):
        return re.fullmatch(choice, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in choice or ())


def _by_pattern(patterns: Mapping[str, float], module: str, default: float) -> float:
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)


def read_adapter_config(folder: Folder) -> AdapterConfig:
    """Read the folder's adapter_config.json. Raise LoadError if it is faulty or its kind cannot be served."""
    file = f"{folder}/{FILE}"
    if FILE not in folder:
        raise LoadError(f"{folder} has an adapter's weights but no {FILE}. Upload the one that was saved with them.")
    try:
        config = AdapterConfig.model_validate({k: v for k, v in folder.json(FILE).items() if v is not None})
        choices = [each for each in (config.target_modules, config.exclude_modules) if isinstance(each, str)]
        for pattern in (*choices, *config.rank_pattern, *config.alpha_pattern, *config.modules_to_save):
            re.compile(pattern)
    except ValidationError as error:
        raise LoadError(f"{file} has a bad value: {': '.join(first_problem(error))} Correct it.") from None
    except re.error as error:
        raise LoadError(f"{file} has a bad value: the pattern {error.pattern!r} ({error}). Correct it.") from None
    if not config.peft_type:
        raise LoadError(f"{file} has no peft_type. Upload the one that peft saved with the adapter.")
    if config.peft_type == "LORA" and "lora_alpha" not in config.model_fields_set:
        raise LoadError(f"{file} has no lora_alpha, which sets the adapter's strength. Add the value used in training.")
    if config.task_type not in (None, "CAUSAL_LM", "SEQ_CLS"):
        refuse_head(folder, f"an adapter with task_type {config.task_type}")
        raise LoadError(f"{file} has task_type {config.task_type}. Handrail serves causal language models.")
    if config.changes_base and str(config.init_lora_weights).lower() not in _REPEATABLE_STARTS:
        raise LoadError(
            f"{file} has init_lora_weights {config.init_lora_weights!r}. Training with it changes the base's weights "
            "in a way that a load cannot repeat, so the adapter would give other answers than it was trained to. "
            "Convert it to a plain LoRA with peft's save_pretrained(folder, "
            "path_initial_model_for_weight_conversion=...), or save the trained model's merge_and_unload(). If its "
            "base is the changed one that training saved, set init_lora_weights to true."
        )
    activated = "alora_invocation_tokens" in config.other_options
    if config.peft_type in _UNSERVABLE or activated:
        raise LoadError(
            f"{file} describes {'an activated LoRA' if activated else config.peft_type}, which Handrail cannot "
            "serve. Train an adapter that changes the weights, such as LoRA."
        )
    return config
