"""Parses config.json without transformers, if `models` describes the family and no value is unusual."""

import copy
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

from handrail.checkpoint.quantized import is_understood, with_method
from handrail.models import model_args
from handrail.models.base import SLIDING, WrapperArgs
from handrail.models.rope import RoPE
from handrail.repo.stored import FLOATS

# Options that change no logit but whose types transformers checks, each with an example of its type.
INERT = {"attention_dropout": 0.0, "initializer_range": 0.02, "pretraining_tp": 1, "use_cache": True}
_ASK_FOR_MORE = ("quantization_config", "quantization", "is_encoder_decoder", "thinker_config")
# transformers also checks some options that no `ModelArgs` reads. The ending of a name tells what the option may hold.
_HOLDS_TEXT = re.compile(r"(type|version|path|name|class|implementation|act|activation)$")
_HOLDS_FRACTION = re.compile(
    r"(dropout|pdrop|eps|theta|factor|scale|softcapping|temperature|top_p|penalty|coef|noise)$"
)
_HOLDS_SOMETHING = re.compile(
    r"((image|video|vision|audio)_\w*(id|index|layer)|merge_size|bias|act|pdrop|coef|noise|logits)$"
)


class PlainConfig(SimpleNamespace):
    """A stand-in for transformers' config object, with only the methods and defaults that `CheckpointConfig` reads."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build the config. Raise ValueError if transformers might refuse the values or change them."""
        args, config = model_args(values), cls(**values)
        described, text_args = args.describe(), args.text() if isinstance(args, WrapperArgs) else args
        if text_args is not args and values.get("text_config"):
            config.text_config = cls(**values["text_config"])
        text = config.get_text_config()
        if described.unsupported or not hasattr(text, "model_type"):
            raise ValueError("it is not described in full")
        understood = {"quantization_config"} if is_understood(with_method(values.get("quantization_config"))) else ()
        for part, read in ((config, args), (text, text_args)):
            if not all(name in understood or _is_usual(name, value, read) for name, value in vars(part).items()):
                raise ValueError("a value is unusual")
        scaled = any(each.rope and type(each.rope) is not RoPE for each in described.attentions)
        if scaled and not (text_args.rope_parameters or text_args.rope_scaling):
            raise ValueError("it leaves RoPE's scaling, and so the context length, to the family")
        for name in ("vocab_size", "max_position_embeddings", "tie_word_embeddings"):
            setattr(text, name, getattr(text_args, name))
        config.tie_word_embeddings = described.tie_word_embeddings
        return config

    def get_text_config(self) -> Any:
        return getattr(self, "text_config", self)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: value.to_dict() if isinstance(value, PlainConfig) else copy.deepcopy(value)
            for name, value in vars(self).items()
        }


def _is_usual(name: str, value: Any, args: Any) -> bool:
    """Return whether transformers is sure to accept an option as it is. `args` is the family's parsed `ModelArgs`."""
    if name in _ASK_FOR_MORE:
        return not value
    if name == "text_config":
        return isinstance(value, PlainConfig)
    if name in ("dtype", "torch_dtype"):
        return value in (None, *FLOATS)
    if name in INERT:
        return type(value) is type(INERT[name])
    if name in ("bos_token_id", "eos_token_id", "pad_token_id") and value is not None:
        return all(type(id) is int for id in (value if name == "eos_token_id" and type(value) is list else [value]))
    if name in args.model_fields_set:
        return _is_usual_field(name, value, args)
    if isinstance(value, str):
        return bool(_HOLDS_TEXT.search(name))
    if isinstance(value, float):
        return value.is_integer() or bool(_HOLDS_FRACTION.search(name))
    return value is not None or not _HOLDS_SOMETHING.search(name)


def _is_usual_field(name: str, value: Any, args: Any) -> bool:
    """Return whether a value that the family's `ModelArgs` accepted also suits transformers 5.

    `ModelArgs` is more lenient about types, and about null.
    """
    default, kind = type(args).model_fields[name].default, type(getattr(args, name))
    if value is None and name == "sliding_window":
        return SLIDING not in (args.layer_types or ())
    if value is None:
        return (default is None and name != "per_layer_config") or name.endswith("softcapping")
    if type(value) is float and type(default) is int:
        return False
    return type(value) is kind or (type(value), kind) == (int, float)
