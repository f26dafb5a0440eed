"""Finds the fixed text around the questions in rows that were formatted for training, as in a `text` column.

Text counts as markup only if the rows share it and it looks like markup, because questions often share words too. A
mark is one piece that looks so: a tag such as `<|user|>` or `[INST]`, a heading such as `### Input:`, or a label such
as `Question:`.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from handrail.core.prompt_template import INPUT
from handrail.outputs.call_grammar import common_prefix

_TAG = r"<<?[^\s<>]{1,40}>>?"
_ROLE = r"(?:system|developer|user|human|assistant|model|gpt|bot)"
_MARK = re.compile(
    rf"{_TAG}(?:{_ROLE}(?=[\n< ])(?:<\|channel\|>\w+)?(?:<\|(?:end_header_id|end_of_role|im_sep|message)\|>)?)?"
    r"|\[/?[A-Z_]{2,20}\]"
    r"|#{1,4} ?[^\W\d][\w ]{0,30}(?:[:：]|$)|^#{3}$"
    r"|^[^\W\d][\w ]{0,24}[:：]"
    r"|(?<= )(?:[A-Z]{1,12}|Answer|Response|Assistant|Output):| ?[-=]>:?(?= |$)",
    re.MULTILINE,
)
# The words in a mark that opens the reply. The second kind counts only where the rows have none of the first.
_REPLY_WORDS = (
    re.compile(r"(?<![a-z/])(assistant|model|gpt|bot|chatbot|response)(?![a-z])|/INST", re.IGNORECASE),
    re.compile(r"(?<![\w/])(answer|a|output|completion|reply|solution|reasoning|summary|label)\b", re.IGNORECASE),
)
# The words in a mark that opens a part of the question.
_QUESTION_WORDS = re.compile(
    r"\b(user|human|question|q|query|instructions?|input|context|passage|text|document|schema|options|choices|body"
    r"|hypothesis|frage|kontext|pregunta|contexto|contexte)\b|问题|質問",
    re.IGNORECASE,
)
_USER_TAG = re.compile(r"[<\[].*(?<![a-z/])(user|human)(?![a-z]).*", re.IGNORECASE)
_EMPTY_THOUGHT = re.compile(r"(<think>\s*</think>\s*)?")
_SHARED = 0.9  # the share of rows that must have a mark for it to be markup
_SENTENCE = 15  # shared text of this many characters is an instruction, and not words that questions happen to share


class Exchange(NamedTuple):
    """The first question and answer of a formatted text."""

    prompt: str  # all that comes before the reply
    fields: dict[str, str]  # the parts of the prompt that differ between rows
    reply: str


@dataclass(frozen=True, slots=True)
class Markup:
    """The text that formatted rows share. `pieces` stand before, between and after the `fields`."""

    pieces: tuple[str, ...]
    fields: tuple[str, ...] = (INPUT,)
    end: str = ""  # what closes a reply, such as `</s>`
    rivals: tuple[str, ...] = field(default=(), compare=False)  # the marks that might open the reply, if several might

    @property
    def doubt(self) -> str:
        """Why it is not clear where the reply starts, worded to follow the name of a data set."""
        marks = " or at ".join(map(repr, self.rivals[:4]))
        return f"has texts whose reply might start at {marks}. Give the rows with the columns prompt and completion"

    @property
    def template(self) -> str:
        """The markup as a value of the setting `prompt_template`."""
        return self.pieces[0] + "".join(f"{{{a}}}{b}" for a, b in zip(self.fields, self.pieces[1:], strict=True))

    def split(self, text: str) -> Exchange | None:
        """Split a prompt, or a prompt with its reply. Return None if the text does not have this markup."""
        if not text.startswith(self.pieces[0]):
            return None
        at, values = len(self.pieces[0]), {}
        for name, piece in zip(self.fields, self.pieces[1:], strict=True):
            if (stop := text.find(piece, at) if piece else len(text)) < 0:
                return None
            values[name], at = text[at:stop], stop + len(piece)
        return Exchange(text[:at], values, text[at:].partition(self.end)[0] if self.end else text[at:])


def markup_of_texts(texts: Sequence[str]) -> Markup | None:
    """Find the markup of whole examples, each a prompt and its reply. Return None if no mark opens the replies."""
    texts = _without_odd_starts(_largest_group(texts))
    if len(set(texts)) < 2:
        return None
    start, end = len(_opening(texts)), end_mark(texts)
    marks = _shared_marks([text[start:].rpartition(end)[0] if end else text[start:] for text in texts])
    if not marks:
        return None
    opener, *others = _reply_openers(marks, texts[0][:start])
    parts = [text[start:].partition(opener) for text in texts if opener in text[start:]]
    gap = _shared_start([_leading_space(reply) for _, _, reply in parts])
    gap += _shared_start([_empty_thought(reply[len(gap) :]) for _, _, reply in parts])
    markup = markup_of_prompts([texts[0][:start] + question + opener + gap for question, _, _ in parts])
    return replace(markup, end=end, rivals=(opener, *others) if others else ())


def markup_of_prompts(prompts: Sequence[str]) -> Markup:
    """Find the markup of prompts that end where their replies begin. Bare questions have only empty pieces."""
    prompts = _without_odd_starts(_largest_group(prompts))
    prompts = _without_odd_starts(prompts, step=-1)
    if len(set(prompts)) < 2:
        return Markup(("", ""))
    opening = _opening(prompts)
    closing = _closing([prompt[len(opening) :] for prompt in prompts])
    middles = [prompt[len(opening) : len(prompt) - len(closing)] for prompt in prompts]
    pieces = (opening, *_separators(middles), closing)
    return Markup(pieces, _field_names(pieces[:-1]))


def end_mark(replies: Sequence[str]) -> str:
    """Return the mark that nearly all of these texts end with, or an empty string."""
    endings = (re.search(rf"({_TAG}|\[/?[A-Z_]{{2,20}}\]|###|\bEND)\s*\Z", reply[-100:]) for reply in replies)
    [(mark, count)] = Counter(found[1] if found else "" for found in endings).most_common(1)
    return mark if count >= _SHARED * len(replies) else ""


def _largest_group(texts: Sequence[str]) -> Sequence[str]:
    """Return the texts that start in the commonest way. Alpaca, for one, opens otherwise if a row has an input."""
    heads = [text[: found.end()] if (found := _MARK.search(text)) else "" for text in texts]
    [(head, count)] = Counter(heads).most_common(1)
    if not head or 3 * count < len(texts):
        return texts
    return [text for text, each in zip(texts, heads, strict=True) if each == head]


def _reply_openers(marks: Sequence[str], opening: str) -> list[str]:
    """Return the marks that might open the reply. There is only one if their words or their kinds settle it."""
    strong, weak = _REPLY_WORDS
    tags = [mark for mark in marks if mark[0] in "<["]
    if role := next(filter(strong.search, tags), None):
        return [role]
    # If the parts have headings, a label such as `Output:` is inside one of them.
    headings = [mark for mark in marks if mark[0] == "#"]
    if not ("#" in opening or any(words.search(mark) for words in _REPLY_WORDS for mark in headings)):
        headings = []
    parts = headings or [mark for mark in marks if mark not in tags]
    if reply := next(filter(strong.search, parts), None):
        return [reply]
    return [mark for mark in parts if not _QUESTION_WORDS.search(mark)] or [next(filter(weak.search, tags), marks[-1])]


def _without_odd_starts(texts: Sequence[str], step: int = 1) -> Sequence[str]:
    """Leave out the few damaged texts that lack the marks with which the others start, or with `step=-1` end.

    Texts that merely have other words there stay, or words that most rows share would pass for markup.
    """
    ordered, count = sorted(text[::step] for text in texts), math.ceil(_SHARED * len(texts))
    start = max(map(common_prefix, ordered, ordered[count - 1 :]), key=len, default="")
    gained = start[len(_shared_start(ordered)) :][::step] if ordered else ""
    kept = [text for text in texts if text[::step].startswith(start)]
    return kept if len(set(kept)) > 1 and len(_MARK.sub("", gained).strip()) < _SENTENCE else texts


def _opening(texts: Sequence[str]) -> str:
    """Return the start that the texts share, up to its last mark, line break, colon or sentence.

    In a chat's markup it ends where the user's turn begins, since callers write all of that turn.
    """
    shared = _shared_start(texts)
    marks = list(_MARK.finditer(shared))
    stops = [mark.end() for mark in marks if _USER_TAG.fullmatch(mark[0])]
    stop = max(stops or [0, *(found.end() for found in (*marks, *re.finditer(r"\n|: ", shared)))])
    if not stops and (sentence := re.match(rf".{{{_SENTENCE},}}[.!?](?= )", shared[stop:])):
        stop += sentence.end()
    return shared[:stop] + _leading_space(shared[stop:])


def _closing(texts: Sequence[str]) -> str:
    """Return the end that the texts share, from its first mark, line break or sentence on."""
    text = texts[0]
    start = len(text) - len(_shared_start([each[::-1] for each in texts]))
    sentence = re.compile(rf" [A-Z][^\n<\[#]{{{_SENTENCE},}}[.!?]")
    firsts = [
        found.start() for pattern in (_MARK, re.compile("\n"), sentence) if (found := pattern.search(text, start))
    ]
    return text[start + len(text[start : min(firsts, default=len(text))].rstrip()) :]


def _separators(middles: Sequence[str]) -> list[str]:
    """Return the runs of shared marks that stand between the fields, with the whitespace around them."""
    if not (marks := _shared_marks(middles)):
        return []
    mark = "|".join(map(re.escape, marks))
    # The lookbehind starts a run only at the first of several spaces, which keeps the search linear.
    run = re.compile(rf"(?:(?<!\s)\s+)?(?:(?:{mark})\s*)+")
    [(runs, count)] = Counter(tuple(run.findall(middle)) for middle in middles).most_common(1)
    return list(runs) if 2 * count > len(middles) and len(set(runs)) == len(runs) else []


def _shared_marks(texts: Sequence[str]) -> list[str]:
    """Return the marks that nearly all texts have, in the order in which they first appear."""
    found = [dict.fromkeys(_MARK.findall(f"\0{text}")) for text in texts]  # a field's start is no line's start
    counts = Counter(mark for marks in found for mark in marks)
    shared = {mark for mark, count in counts.items() if count >= _SHARED * len(texts)}
    return [mark for mark in max(found, key=lambda marks: len(shared.intersection(marks))) if mark in shared]


def _field_names(openings: Iterable[str]) -> tuple[str, ...]:
    """Name each field after the mark before it, as in `### Context:`. A lone field, or a user's turn, is `input`."""
    names: list[str] = []
    for opening in openings:
        mark = ["", *_MARK.findall(opening)][-1]
        words = re.findall(_ROLE, mark) or re.findall(r"[^\W\d_]+", mark.lower())
        name = INPUT if _USER_TAG.fullmatch(mark) else "_".join(words) or "text"
        names.append(f"{name}_{len(names) + 1}" if name in names else name)
    return (INPUT,) if len(names) == 1 else tuple(names)


def _shared_start(texts: Sequence[str]) -> str:
    return common_prefix(min(texts), max(texts))


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _empty_thought(text: str) -> str:
    return found[0] if (found := _EMPTY_THOUGHT.match(text)) else ""
