"""Splits rows that were formatted for training, as in a `text` column, whose markup may differ between rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from handrail.data.markup import Exchange, Markup, markup_of_prompts, markup_of_texts

_MAX_MARKUPS = 4  # Alpaca has two, for rows with an input and without
_CUE_ENDINGS = (":", "：", ">", "]", "#")
_OPENS_REPLY = re.compile(
    r"(?<![a-z])(assistant|model|gpt|bot|chatbot|response|answer|a|output|completion|reply|solution|/inst)[^a-z]"
    r"[^\n]{0,40}\s*(<think>\s*</think>\s*)?\Z",
    re.IGNORECASE,
)


def find_markups(texts: Sequence[str]) -> tuple[Markup, ...]:
    """Return the markups of whole examples, the commonest first."""
    return tuple(map(_without_last_space, _each_markup(texts, markup_of_texts)))


def _without_last_space(markup: Markup) -> Markup:
    """Leave a space before the reply to the model, as training made it a part of the reply's first token."""
    return replace(markup, pieces=(*markup.pieces[:-1], markup.pieces[-1].removesuffix(" ") or markup.pieces[-1]))


def find_prompt_markups(prompts: Sequence[str]) -> tuple[Markup, ...]:
    """Return the markups of prompts without replies, the commonest first.

    Only markup that ends in a cue for the reply counts, such as `Answer:`, because questions may share a greeting.
    """
    markups = _each_markup(prompts, markup_of_prompts)
    return tuple(each for each in markups if each.pieces[-1].rstrip().endswith(_CUE_ENDINGS) or opens_reply(each))


def _each_markup(texts: Sequence[str], find: Callable[[Sequence[str]], Markup | None]) -> tuple[Markup, ...]:
    markups: list[Markup] = []
    while len(markups) < _MAX_MARKUPS and (markup := find(texts) if texts else None) and markup not in markups:
        markups.append(markup)
        texts = [text for text in texts if markup.split(text) is None]
    return tuple(markups)


def split_text(text: str, markups: Sequence[Markup]) -> Exchange | None:
    """Return the first question and answer of a text, by the first of the markups that it has."""
    return next(filter(None, (markup.split(text) for markup in markups)), None)


def opens_reply(markup: Markup) -> bool:
    """Return whether a markup's last mark names a reply. The marks that emails share, such as `Subject:`, do not."""
    return bool(_OPENS_REPLY.search(markup.pieces[-1][-200:]))
