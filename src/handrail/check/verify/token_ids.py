"""Compares the token ids that the served model gets with those that transformers' own tokenizer gives."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile, zip_longest
from typing import Any

import transformers

from handrail.checkpoint import versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.tokenizer_versions import trained_under
from handrail.core import faults
from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message, RawText
from handrail.prompts.prompter import NO_LIMIT
from handrail.service.local import LocalService

# Tokenizers of one vocabulary differ in how they treat runs of spaces, digits, accents, and text after a special token.
_TEXTS = (
    "Order  12345 isn't here; it's 3.5 days late.",
    " def f(x):\n\treturn x  # two\r\n\n",
    "Cafe\u0301 or caf\u00e9, \u6771\u4eac, \u0928\u092e\u0938\u094d\u0924\u0947 \U0001f642",
)
_CHAT = (
    Message(role="user", content=_TEXTS[0]),
    Message(role="assistant", content="It left Oslo on 12 May."),
    Message(role="user", content="Thanks!"),
)


@dataclass(frozen=True, slots=True)
class Tokenized:
    text: str | None  # None stands for the chat
    ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class TokenComparison:
    count: int = 0
    difference: str | None = None
    warnings: tuple[str, ...] = ()


def tokenize_samples(service: LocalService, checkpoint: Checkpoint) -> tuple[Tokenized, ...]:
    """Tokenise some texts, and a chat if the model has a chat template, as the served model does."""
    encode = service.prompter.encode
    samples = [Tokenized(text, encode(RawText(text), NO_LIMIT, False, "prompt").ids) for text in _TEXTS]
    if checkpoint.settings.prompt_template is None and not checkpoint.classifier:
        chat = Chat(_CHAT, system_prompt="")
        with suppress(InputError):  # the model takes no chats
            samples.append(Tokenized(None, encode(chat, NO_LIMIT, False, "prompt").ids))
    return tuple(samples)


def compare_token_ids(checkpoint: Checkpoint, samples: Sequence[Tokenized]) -> TokenComparison:
    """Compare the served token ids with AutoTokenizer's.

    A difference becomes a warning if the model was saved under another major version of transformers. If that was
    version 4 and there is a tokenizer.json, the ids are then compared with that file, and a difference there counts.
    """
    places, trusted = checkpoint.files.places, checkpoint.settings.trust_remote_code
    home = next(place for place in places if str(place) == checkpoint.tokenizer.name_or_path)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(home.path, trust_remote_code=trusted)
    except Exception as error:
        cause = f"plain transformers {versions.VERSION} cannot load the tokenizer. {faults.describe(error)}"
        return TokenComparison(warnings=(f"No token ids were compared, as {cause}",))
    found, trained = _compare(tokenizer, checkpoint, samples), trained_under(places)
    if found.difference is None or trained in (None, 5 if versions.IS_5 else 4):
        return found
    warning = (
        f"AutoTokenizer of transformers {versions.VERSION} splits some texts otherwise than transformers {trained}, "
        f"under which this model was saved, and which Handrail follows. {found.difference}"
    )
    if trained == 5 or "tokenizer.json" not in home:
        return TokenComparison(warnings=(f"{warning} To compare token ids, verify under transformers {trained}.",))
    # Version 4 runs tokenizer.json as it is, and so does this class in version 5.
    as_saved = transformers.PreTrainedTokenizerFast.from_pretrained(home.path)
    found = _compare(as_saved, checkpoint, samples, but_for_bos=True)
    warning += " Token ids were compared with tokenizer.json as it was saved."
    return TokenComparison(found.count, found.difference, (warning, *found.warnings))


def _compare(
    tokenizer: Any, checkpoint: Checkpoint, samples: Sequence[Tokenized], but_for_bos: bool = False
) -> TokenComparison:
    """Compare the samples' ids with the ids that `tokenizer` gives.

    `but_for_bos` leaves a leading BOS out of the comparison, for a tokenizer that ignores `add_bos_token`. So does
    the setting `bos_tokens`.
    """

    def is_bos(token: int) -> bool:
        return bool(token == tokenizer.bos_token_id)

    count, differences, warnings = 0, [], []
    for sample in samples:
        served = sample.ids
        if sample.text is None:
            expected = list(_chat_ids(tokenizer, checkpoint))
        else:
            ids = tuple(tokenizer.encode(sample.text))
            ids = ids[:-1] if ids[-1:] == (tokenizer.eos_token_id,) else ids  # training adds it, and a prompt must not
            expected = [ids]
        if (but_for_bos and sample.text is not None) or checkpoint.settings.bos_tokens is not None:
            served, *expected = (tuple(dropwhile(is_bos, each)) for each in (served, *expected))
        if not expected:
            warnings.append("The token ids of a chat were not compared, as plain transformers fails on its template.")
            continue
        count += len(served)
        if served not in expected:
            differences.append(_describe(tokenizer, sample.text, served, expected[0]))
    return TokenComparison(count, next(iter(differences), None), tuple(warnings))


def _chat_ids(tokenizer: Any, checkpoint: Checkpoint) -> Iterator[tuple[int, ...]]:
    """Yield the chat's ids with its contents as strings, and as the lists of parts that some templates need."""
    settings = checkpoint.settings
    # A template may lie in another folder than the tokenizer, or in a processor's file.
    tokenizer.chat_template = settings.chat_template or checkpoint.tokenizer.chat_template
    as_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in _CHAT]
    for messages in (list(_CHAT), as_parts):
        with suppress(Exception):  # a template may raise anything
            options = {"add_generation_prompt": True, **settings.chat_template_kwargs}
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
            yield tuple(tokenizer.encode(text, add_special_tokens=False))


def _describe(tokenizer: Any, text: str | None, served: Sequence[int], expected: Sequence[int]) -> str:
    start = next(at for at, (ours, theirs) in enumerate(zip_longest(served, expected)) if ours != theirs)
    ours, theirs = (tokenizer.convert_ids_to_tokens(list(ids[start : start + 3])) for ids in (served, expected))
    where = "a chat" if text is None else repr(text)
    return f"From token {start} of {where}, Handrail has {ours} and transformers has {theirs}."
