"""Chooses the transformers class for a config, removes the towers that text never reaches, and lists its tensors."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn, Self

import torch
import transformers

from handrail.checkpoint import versions
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import ATTENTION, TOWER, Layout
from handrail.checkpoint.library import repo_class
from handrail.checkpoint.other_kinds import refuse_own_head
from handrail.core.errors import LoadError, OutdatedError
from handrail.models import facts_of


def class_and_config(config: CheckpointConfig, trusted: bool) -> tuple[Any, Any]:
    """Return the transformers class that runs a model, with any towers removed, and a new config object for it.

    A text model in a multimodal wrapper is run by the wrapper's class, as it was in training, because wrappers differ
    from their text models in logit scales, masks and positions.
    """
    hf_config, reference = config.for_transformers(), config.own_class(trusted)
    if config.num_scores:
        if reference:
            refuse_own_head(hf_config.name_or_path)
        return _classifier_class(hf_config), hf_config
    return repo_class(reference, hf_config.name_or_path) if reference else _generating_class(hf_config), hf_config


def _generating_class(config: Any) -> Any:
    """Return the class that writes text for a config object of transformers. Raise LoadError if there is none."""
    listed = (table[type(config)] for table in _generating_tables() if type(config) in table)
    named: list[Any] = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    writing = (kind for kind in named if getattr(kind, "config_class", None) is type(config) and kind.can_generate())
    for kind in chain(listed, writing):
        return _without_towers(kind) if any(map(TOWER.search, config.sub_configs)) else kind
    raise LoadError(
        f"config.json has model_type {config.model_type!r}, which is no causal language model in transformers "
        f"{versions.VERSION}. Handrail serves causal language models. Hugging Face's default handler serves the "
        "tasks of transformers' pipelines."
    )


def wrapper_class(config: Any) -> Any:
    """Return the class of a multimodal model, with its towers. Raise LoadError if it has none that reads images."""
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise LoadError(f"transformers {versions.VERSION} has no image-text-to-text class for {config.model_type}.")
    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]


def _classifier_class(config: Any) -> Any:
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise OutdatedError(
            f"transformers {versions.VERSION} has no ...ForSequenceClassification class for {config.model_type}. "
            "Install the version that the model was trained with."
        )
    kind = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
    kind = _unpooled(kind, transformers.MODEL_MAPPING[type(config)])
    return _without_towers(kind) if any(map(TOWER.search, config.sub_configs)) else kind


@functools.cache
def _unpooled(kind: Any, decoder: Any) -> Any:
    """Return a subclass of the classifier `kind` that gives logits at every position.

    A language model does the same, so the runners can run both alike.
    """

    def build(model: Any, config: Any, *arguments: Any, **options: Any) -> None:
        config.num_labels = config.num_scores
        kind.__init__(model, config, *arguments, **options)
        if not isinstance(getattr(model, "score", None), torch.nn.Linear):
            refuse_own_head(config.name_or_path)
        if getattr(config, "score_bias", False):
            model.score = torch.nn.Linear(model.score.in_features, config.num_scores)

    @functools.wraps(decoder.forward)  # the runners read the signature to learn which arguments to pass
    def forward(model: Any, **inputs: Any) -> Any:
        output = model.base_model(**inputs | {"return_dict": True})
        return transformers.utils.ModelOutput(logits=model.score(output[0]), **output)

    methods = {"__init__": build, "forward": forward, "get_output_embeddings": lambda model: model.score}
    return type(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def empty_model(config: CheckpointConfig, trusted: bool) -> Any:
    """Build the model on the meta device, where its tensors have shapes and no values."""
    kind, hf_config = class_and_config(config, trusted)
    try:
        with torch.device("meta"):
            return kind._from_config(hf_config, attn_implementation="eager")
    except LoadError:
        raise
    except ImportError as error:
        cause = " ".join(str(error).split())[:300]
        raise LoadError(f"{kind.__name__} needs a package that is not installed. {cause}") from error
    except Exception as error:
        raise OutdatedError(
            f"transformers {versions.VERSION} cannot build a {kind.__name__} from config.json ({error!r}). If the "
            "file is as training saved it, install the version of transformers that saved it."
        ) from error


def layout_of_model(model: Any) -> Layout:
    """Return the names and shapes of a transformers model's tensors."""
    names = {module: name for name, module in model.named_modules()}
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    transposed = {name for module, name in names.items() if type(module).__name__ == "Conv1D"}
    parts = [module for module in names if isinstance(module, transformers.PreTrainedModel)]
    return Layout(
        shapes={name: tuple(tensor.shape) for name, tensor in model.state_dict().items()},
        embeddings=f"{names[first]}.weight" if first in names else "",
        output=f"{names[last]}.weight" if last in names else "",
        tied=getattr(first, "weight", None) is getattr(last, "weight", False),
        linears=frozenset(transposed | {name for module, name in names.items() if isinstance(module, torch.nn.Linear)}),
        prefix=model.base_model_prefix,
        attention=tuple(kind for kind in ATTENTION if all(_supports(part, kind) for part in parts)),
        transposed=frozenset(f"{name}.weight" for name in transposed),
        towers=getattr(model, "towers", ()),
        ignored=tuple(pattern for part in parts for pattern in part._keys_to_ignore_on_load_unexpected or ()),
        renamer=_renamer_of(model),
    )


def _generating_tables() -> list[Any]:
    """Return transformers' tables from a config's class to a model that writes text, in order of preference."""
    tasks = ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MULTIMODAL_LM")
    return [table for task in tasks if (table := getattr(transformers, f"MODEL_FOR_{task}_MAPPING", None)) is not None]


def _renamer_of(model: Any) -> Callable[[str], tuple[str, str]]:
    """Return a function that gives a saved tensor's name after transformers' renamings, and after its conversions.

    Version 4.51 has neither.
    """
    if not versions.IS_5:
        return lambda name: (name, name)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    conversions = [rule for rule in rules if not isinstance(rule, WeightRenaming)]
    return functools.cache(
        lambda name: (rename_source_key(name, renamings, [])[0], rename_source_key(name, renamings, conversions)[0])
    )


def _supports(model: Any, attention: str) -> bool:
    """Return whether a model computes correctly with an implementation of attention, such as "sdpa"."""
    if attention == "flash_attention_2":
        return any(getattr(model, flag, False) for flag in ("_supports_flash_attn", "_supports_flash_attn_2"))
    # SDPA would silently leave out the cap on the scores.
    capped = any(versions.per_layer(model.config.get_text_config(), "attn_logit_softcapping"))
    return attention == "eager" or (model._supports_sdpa and not capped)


class Absent(torch.nn.Module):
    """A placeholder for a removed tower. Calling it raises, so that no answer is made without a needed tower."""

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("this family needs its image or audio layers for text too")

    @classmethod
    def _from_config(cls, config: Any, **_: Any) -> Self:
        return cls()


@functools.cache
def _without_towers(kind: Any) -> Any:
    """Return a subclass of the model class `kind` that removes its image and audio towers as it is built."""

    def build(model: Any, config: Any, *arguments: Any, **options: Any) -> None:
        towers = [tower for name in filter(TOWER.search, config.sub_configs) if (tower := getattr(config, name, None))]
        for tower in towers:
            tower._attn_implementation = "eager"  # the kernel chosen for text may be one that a tower refuses
        with _timm_not_needed(towers):
            kind.__init__(model, config, *arguments, **options)
        model.towers = tuple(_remove_towers(model, config, towers))
        if tied := getattr(model, "all_tied_weights_keys", None):
            gone = tuple(f"{tower}." for tower in model.towers)
            model.all_tied_weights_keys = {name: to for name, to in tied.items() if not name.startswith(gone)}

    # transformers finds a class's renamings by its name, and trusts them only within its own modules.
    return type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})


def _remove_towers(module: Any, config: Any, towers: list[Any]) -> Iterator[str]:
    """Replace the towers in `module` with `Absent`, and yield their names.

    Weights are not loaded yet, so the towers have cost no memory.
    """
    for name, _ in list(module.named_parameters(recurse=False)):
        if TOWER.search(name):
            delattr(module, name)
            module.register_buffer(name, torch.empty(0), persistent=False)
            yield name
    for name, child in list(module.named_children()):
        own_config = getattr(child, "config", None)
        if name in facts_of(config.model_type).reached_by_text or own_config is config.get_text_config() is not config:
            continue
        if TOWER.search(name) or isinstance(child, Absent) or any(own_config is tower for tower in towers):
            setattr(module, name, Absent())
            yield name
        elif not isinstance(child, torch.nn.ModuleList):
            yield from (f"{name}.{inner}" for inner in _remove_towers(child, config, towers))


@contextmanager
def _timm_not_needed(towers: list[Any]) -> Iterator[None]:
    """Make transformers build `Absent` in place of each tower that needs timm, so that timm need not be installed."""
    names = transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES
    kinds = [(tower, tower.__class__) for tower in towers if names.get(tower.model_type) == "TimmWrapperModel"]
    for tower, kind in kinds:
        tower.__class__ = _absent_config(kind)
    try:
        yield
    finally:
        for tower, kind in kinds:
            tower.__class__ = kind


@functools.cache
def _absent_config(kind: Any) -> Any:
    """Return a subclass of the config class `kind`, for which AutoModel builds `Absent`."""
    config = type("AbsentConfig", (kind,), {"__module__": __name__})
    transformers.AutoModel.register(config, type("Absent", (Absent,), {"config_class": config}))
    return config
