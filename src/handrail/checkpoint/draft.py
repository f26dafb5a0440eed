"""Checks that a model can draft tokens for another, and gives the settings that the draft model runs with."""

from typing import Any

from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.core.validation import brief

# The most tokens in a draft model's own KV cache. A longer sequence goes on without drafts.
DRAFT_CACHE_TOKENS = 16_384
_SHARED = {"threads", "disk_cache_bytes", "compile", "prefix_cache", "prefix_cache_tokens", "fallback"}


def draft_settings(target: Settings, context_length: int) -> Settings:
    """Return the settings of a draft model, given those of the model that it drafts for.

    The draft's own settings file and the target's sampling defaults are left out, because each request's params are
    used as they are.
    """
    shared = target.model_dump(include=_SHARED)
    cache_tokens = min(context_length, target.cache_tokens or DRAFT_CACHE_TOKENS, DRAFT_CACHE_TOKENS)
    return Settings(**shared, max_batch_size=min(target.max_batch_size, 16), cache_tokens=cache_tokens)


def check_same_vocabulary(name: str, draft: Any, target: Any) -> None:
    """Raise LoadError unless the draft's and the target's tokenizers give each id the same text.

    Added tokens may differ, as fine-tunes add and rename them. Such a token can only get a draft rejected.
    """
    added = draft.added_tokens_decoder.keys() | target.added_tokens_decoder.keys()
    ours, theirs = ({number: text for text, number in each.get_vocab().items()} for each in (draft, target))
    if differing := [number for number in {*ours, *theirs} - added if ours.get(number) != theirs.get(number)]:
        first = min(differing)
        raise LoadError(
            f"draft_model is {name}, whose vocabulary is not the model's: {len(differing):,} tokens differ, such as "
            f"{first}, which is {brief(ours.get(first))} there and {brief(theirs.get(first))} here. Name a smaller "
            'model of the same family, or "self".'
        )
