"""Whether a tokenizer belongs to a model, and which tokens end a reply."""

from collections.abc import Mapping
from typing import Any

from handrail.core.errors import LoadError
from handrail.core.validation import brief
from handrail.loading.files import some


def check_vocabulary(tokenizer: Any, rows: int, notes: list[str]) -> None:
    """A pad token without a row is common and harmless. Any other token that a prompt can hold needs one."""
    beyond = [str(token) for number, token in tokenizer.added_tokens_decoder.items() if number >= rows]
    templates = str(tokenizer.chat_template or "")
    needed = [token for token in beyond if token in templates or token in (tokenizer.bos_token, tokenizer.eos_token)]
    if tokenizer.vocab_size - len(beyond) > rows:
        raise LoadError(
            f"The tokenizer of {tokenizer.name_or_path} has {len(tokenizer):,} tokens, and the model has embeddings "
            f"for {rows:,}. Upload the tokenizer that the model was trained with."
        )
    if needed:
        raise LoadError(
            f"The tokenizer of {tokenizer.name_or_path} adds {some(needed)}, for which the model has no embeddings. "
            "Save the model after resize_token_embeddings: for an adapter, with save_embedding_layers=True."
        )
    if beyond:
        notes.append(f"The model has no embeddings for the added tokens {some(beyond)}.")
    if len(tokenizer) < rows * 0.9:  # padding for speed adds a few per cent at most
        notes.append(
            f"The tokenizer has only {len(tokenizer):,} tokens for {rows:,} embeddings. Check that it is this model's."
        )


def end_tokens(tokenizer: Any, config: Any, generation: Mapping[str, Any], rows: int) -> frozenset[int]:
    sources = {
        "the tokenizer": [tokenizer.eos_token_id],
        "config.json": [getattr(each, "eos_token_id", None) for each in (config, config.get_text_config())],
        "generation_config.json": [generation.get("eos_token_id")],
    }
    found = {
        _token_id(each, tokenizer, source)
        for source, values in sources.items()
        for value in values
        for each in (value if isinstance(value, list | tuple) else [value])
        if each is not None
    }
    return frozenset(token for token in found if 0 <= token < rows)


def _token_id(value: Any, tokenizer: Any, source: str) -> int:
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, str) and value in tokenizer.get_added_vocab():
        return int(tokenizer.convert_tokens_to_ids(value))
    raise LoadError(f"{source} has a bad value: eos_token_id holds {brief(value)}, which is no token's id. Correct it.")
