"""The model's config: `read_config` reads, checks and repairs config.json, and returns a `CheckpointConfig`."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from handrail.checkpoint import library, versions
from handrail.checkpoint.config_parser import parse_plain, parse_with
from handrail.checkpoint.other_kinds import refuse_other_architectures
from handrail.checkpoint.plain_config import PlainConfig
from handrail.checkpoint.quantized import is_understood, with_method
from handrail.checkpoint.rope import CONTEXT_NAMES, with_rope_of
from handrail.core.errors import LoadError, OutdatedError, suggest
from handrail.models import facts_of, is_described
from handrail.repo.folder import Folder

UNKNOWN_CONTEXT = 2048


@dataclass(frozen=True)
class CheckpointConfig:
    """A model's config, which nothing changes. Each correction returns a new one, and each value read is a copy.

    It keeps the object that parsed config.json, and not a dict. A config class of transformers, or of the repo's own
    code, has aliases, computed values and a choice of attention that its dict leaves out.
    """

    _parsed: Any  # transformers' config, or a `PlainConfig` if the file could be read without importing transformers

    @property
    def model_type(self) -> str:
        return str(self._parsed.model_type)

    @property
    def text_model_type(self) -> str:
        """Return the family of the text model, which differs from `model_type` in a multimodal wrapper."""
        return str(self._text.model_type)

    @property
    def architectures(self) -> tuple[str, ...]:
        return tuple(map(str, self._option("architectures") or ()))

    @property
    def auto_map(self) -> Mapping[str, str]:
        """Return the classes in the repo's own code, by the name of the Auto class that would load each."""
        return self._option("auto_map") or {}

    @property
    def vocab_size(self) -> int:
        return int(self._text.vocab_size)

    @property
    def has_vision_tower(self) -> bool:
        return bool(getattr(self._parsed, "vision_config", None))

    @property
    def is_wrapper(self) -> bool:
        """Return whether the installed transformers builds the text model inside a multimodal model."""
        return versions.is_wrapper(self._parsed)

    @property
    def wrapper_is_tied(self) -> bool:
        return versions.wrapper_is_tied(self._parsed)

    @property
    def rope(self) -> Mapping[str, Any]:
        """Return the RoPE options of the layers with full attention, which include `rope_type` and `rope_theta`."""
        return copy.deepcopy(versions.rope_of(self._text))

    @property
    def position_options(self) -> Mapping[str, Any]:
        """Return all that decides how RoPE turns a position, in a form in which two configs can be compared."""
        options = {"partial_rotary_factor": 1.0, **self.rope}
        sliding = (self.text_option("rope_parameters") or {}).get("sliding_attention") or {}
        options["rope_local_base_freq"] = sliding.get("rope_theta") or self.text_option("rope_local_base_freq")
        if options["rope_type"] in ("dynamic", "longrope"):  # these start to scale at a length that the config gives
            for name in ("max_position_embeddings", "original_max_position_embeddings"):
                options.setdefault(name, self.text_option(name))
        return options

    @property
    def saved_eos_tokens(self) -> tuple[object, object]:
        """Return the unchecked `eos_token_id` of the whole model and of its text model. Either may be a list."""
        return self._option("eos_token_id"), self.text_option("eos_token_id")

    @property
    def quantization(self) -> Mapping[str, Any]:
        """Return how the weights were quantised before they were saved. It is empty if they were not."""
        return with_method(self._option("quantization_config"))

    @property
    def num_scores(self) -> int:
        """Return the number of outputs of a classifier's head. It is 0 for a model that writes text."""
        return self._option("num_scores") or 0

    @property
    def score_bias(self) -> bool:
        return bool(self._option("score_bias"))

    @property
    def is_value_head(self) -> bool:
        """Return whether the classifier's head is the value head of a reward model that TRL trained."""
        return bool(self._option("is_value_head"))

    def own_class(self, trusted: bool) -> str | None:
        """Return the reference to the model's class in the repo's own code, or None if no such code is to be run."""
        classes = self.auto_map if trusted else {}
        return classes.get("AutoModelForImageTextToText") or classes.get("AutoModelForCausalLM")

    def text_option(self, name: str) -> Any:
        """Return an option of the text model that only some families have, or None if this model lacks it."""
        return copy.deepcopy(getattr(self._text, name, None))

    def per_layer(self, name: str) -> list[Any]:
        """Return an option's value in each layer of the text model, with None where a layer lacks it."""
        return copy.deepcopy(versions.per_layer(self._text, name))

    def token_id(self, name: str) -> Any:
        """Return an option such as `bos_token_id`. If the file lacks it, transformers gives the family's default."""
        if hasattr(self._text, name):
            return self.text_option(name)
        return getattr(self.for_transformers().get_text_config(), name, None)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._parsed.to_dict())

    def for_transformers(self) -> Any:
        """Return a new config object of transformers, which the caller and transformers are free to change."""
        if not isinstance(self._parsed, PlainConfig):
            return copy.deepcopy(self._parsed)
        kind = library.config_classes()[self.model_type]
        return parse_with(kind, self.to_dict(), f"{self._parsed.name_or_path}/config.json", [])

    def with_vocab_size(self, vocab_size: int) -> Self:
        return self._with({}, text={"vocab_size": vocab_size})

    def untied(self) -> Self:
        """Return the config of a model whose output layer does not share the embeddings' matrix."""
        return self._with({"tie_word_embeddings": False}, text={"tie_word_embeddings": False})

    def as_classifier(self, num_scores: int) -> Self:
        return self.untied()._with({"num_scores": num_scores})

    def with_value_head(self, bias: bool) -> Self:
        """Return a classifier's config with its head marked as TRL's value head, which may have a bias."""
        return self._with({"is_value_head": True, "score_bias": bias})

    def with_quantization(self, options: Mapping[str, Any]) -> Self:
        """Return a config whose `quantization_config` has these options added or replaced."""
        return self._with({"quantization_config": self._option("quantization_config") | copy.deepcopy(options)})

    def without_quantization(self) -> Self:
        parsed = copy.deepcopy(self._parsed)
        del parsed.quantization_config
        return type(self)(parsed)

    @property
    def _text(self) -> Any:
        return self._parsed.get_text_config()

    def _option(self, name: str) -> Any:
        return copy.deepcopy(getattr(self._parsed, name, None))

    def _with(self, options: Mapping[str, Any], text: Mapping[str, Any] | None = None) -> Self:
        """Return a copy with `options` set on the whole model's config, and `text` on the text model's."""
        parsed = copy.deepcopy(self._parsed)
        for part, changes in ((parsed, options), (parsed.get_text_config(), text or {})):
            for name, value in changes.items():
                setattr(part, name, value)
        return type(self)(parsed)


def read_config(folder: Folder, adapter: Folder | None, trusted: bool, notes: list[str]) -> CheckpointConfig:
    """Read, check and repair the config.json in `folder`, which holds the full weights.

    If `adapter` has a config.json too, the RoPE options come from there, as it was trained with them.
    """
    file = f"{folder}/config.json"
    if "config.json" not in folder:
        raise LoadError(f"{folder} has weights but no config.json. Upload the one that was saved with them.")
    saved = {name: value for name, value in folder.json("config.json").items() if not _says_nothing(name, value)}
    code = saved.get("auto_map") if isinstance(saved.get("auto_map"), dict) else {}
    if not (code and trusted and "AutoConfig" in code):
        saved = facts_of(saved.get("model_type")).auto_config(saved, versions.has_family)
    family = saved.get("model_type")
    known = isinstance(family, str) and (_is_described_and_installed(family) or family in library.config_classes())
    if code and trusted:
        folder.fetch(*(name for name in folder.files if name.endswith(".py")))
    elif code and not known:
        raise OutdatedError(
            f"{file} needs the repo's own Python code. Read that code, and if you trust it, set trust_remote_code "
            "where the model runs (HANDRAIL_TRUST_REMOTE_CODE=true)."
        )
    elif code:
        notes.append(f"The repo's own code is not run without trust_remote_code. Using transformers' {family}.")
    if not family:
        raise LoadError(f"{file} has no model_type. Upload the config.json that was saved with the weights.")
    own_config = code.get("AutoConfig") if code and trusted else None
    if not known and not own_config:
        raise OutdatedError(
            f"{file} has model_type {family!r}, which transformers {versions.VERSION} does not know. Install a "
            f"version that does (it was saved by {saved.get('transformers_version', 'an unknown one')})."
        )

    def parse(values: Mapping[str, Any], file: str, notes: list[str]) -> Any:
        may_be_plain = _is_described_and_installed(family) and not (code and trusted)
        if may_be_plain and (plain := parse_plain(values, file, notes)):
            return plain
        kind = library.repo_class(own_config, folder.path) if own_config else library.config_classes()[family]
        return parse_with(kind, values, file, notes)

    parsed = parse(saved, file, notes)
    refuse_other_architectures(folder, saved, parsed.model_type, getattr(parsed, "is_encoder_decoder", False))
    if adapter and (changed := with_rope_of(saved, adapter.json("config.json"))) != saved:
        before, parsed = parsed, parse(changed, f"{adapter}/config.json", [])
        if CheckpointConfig(before).rope != CheckpointConfig(parsed).rope:
            notes.append(f"The RoPE options are those of {adapter}/config.json, which differ from the base's.")
    parsed.name_or_path = str(folder.path)
    config = CheckpointConfig(parsed)
    _check_format(config, saved, file)
    if not isinstance(parsed, PlainConfig):
        _check_activation(saved, file)
    return config


def without_stale_quantization(
    config: CheckpointConfig, tensor_names: Iterable[str], notes: list[str]
) -> CheckpointConfig:
    """Return the config without its quantization_config if that names bitsandbytes and no tensor is quantised.

    A QLoRA that was merged into 16 bits can keep its base's quantization_config.
    """
    claimed = config.quantization.get("quant_method") == "bitsandbytes"
    if not claimed or any(name.endswith((".absmax", ".SCB")) for name in tensor_names):
        return config
    notes.append("config.json says that the weights are quantised, but none is. They are served as they are.")
    return config.without_quantization()


def context_length(config: CheckpointConfig, dynamic: bool, notes: list[str]) -> int:
    """Return the most tokens that a sequence can have, with any scaling of RoPE applied.

    `dynamic` says whether the runner may be one that follows dynamic RoPE past the unscaled length.
    """
    lengths = [value for value in map(config.text_option, CONTEXT_NAMES) if isinstance(value, int) and value > 0]
    if not lengths:
        notes.append(f"config.json gives no context length, so it is {UNKNOWN_CONTEXT:,}. Add max_position_embeddings.")
        return UNKNOWN_CONTEXT
    rope = config.rope
    scalings = ("yarn", "linear", "dynamic") if dynamic else ("yarn", "linear")
    # The documented way to turn these scalings on leaves max_position_embeddings at the length before scaling.
    if rope["rope_type"] in scalings and not facts_of(config.text_model_type).context_is_scaled:
        original = rope.get("original_max_position_embeddings") or lengths[0]
        return max(lengths[0], int(original * (rope.get("factor") or 1)))
    return lengths[0]


def _is_described_and_installed(family: str) -> bool:
    return is_described(family) and versions.has_family(family)


def _says_nothing(name: str, value: object) -> bool:
    """Return whether a value is left over from the arguments that training loaded the model with.

    Such a value can break a load, and changes no logit.
    """
    unset = (name, value) in (("quantization_config", None), ("torch_dtype", "auto"), ("dtype", "auto"))
    return unset or name == "return_dict"


def _check_format(config: CheckpointConfig, saved: Mapping[str, Any], file: str) -> None:
    """Raise an error for a quantised format that transformers lacks and would load as if it were plain weights."""
    if not (saved.get("quantization_config") or saved.get("quantization")) or is_understood(config.quantization):
        return
    method = config.quantization.get("quant_method") or ("MLX" if "quantization" in saved else None)
    if method != "bitsandbytes" and str(method) not in library.quantization_methods():
        raise OutdatedError(
            f"{file} names a quantised format ({method}) that transformers {versions.VERSION} cannot load. Upload "
            "the weights from before they were quantised."
        )


def _check_activation(saved: Mapping[str, Any], file: str) -> None:
    """Raise LoadError if hidden_act names an activation that transformers does not know."""
    if (name := saved.get("hidden_act", "silu")) == "silu" or not is_described(saved["model_type"]):
        return  # a family without a description is built empty before it is loaded, which shows this fault
    if str(name) not in (known := library.activations()):
        raise LoadError(f"{file} has a bad value: hidden_act is {name!r}. Correct it.{suggest(str(name), known)}")
