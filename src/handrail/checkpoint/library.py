"""The calls to transformers that reading a checkpoint needs when `PlainConfig` or `PlainTokenizer` will not do.

Each function imports transformers itself, because that takes seconds and `fused` usually starts without it.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from handrail.checkpoint import versions
from handrail.core.errors import LoadError


def config_classes() -> Any:
    """Return the table from each model_type to the class of its config."""
    import transformers

    return transformers.CONFIG_MAPPING


def quantization_methods() -> Collection[str]:
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

    return list(AUTO_QUANTIZATION_CONFIG_MAPPING)


def activations() -> Collection[str]:
    from transformers.activations import ACT2CLS

    return list(ACT2CLS)


def is_masked_lm(model_type: str) -> bool:
    from transformers.models.auto import modeling_auto

    return model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def auto_tokenizer(folder: Path, config: Any, trusted: bool) -> Any:
    """Load a tokenizer with the class that its files or the model's family name."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusted)


def fast_tokenizer(folder: Path) -> Any:
    """Load a tokenizer that runs tokenizer.json as it is."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


def repo_class(reference: str, folder: Path) -> Any:
    """Import a class from the repo's own code. This runs that code, so call it only with the operator's consent."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        return get_class_from_dynamic_module(reference, str(folder))
    except Exception as error:
        raise LoadError(
            f"The repo's own code ({reference}) failed under transformers {versions.VERSION}: {error!r}. Install "
            "what it imports, in the versions that it was written for."
        ) from error
