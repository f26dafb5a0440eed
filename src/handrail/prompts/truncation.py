"""Cuts a prompt to fit its limit, at a cost that follows the limit rather than the input."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handrail.core.prompt import Message
from handrail.prompts.images import MARK, LoadedImage, with_last_characters
from handrail.prompts.tokenizer import Encoder

_CHUNK = 1 << 15
_ALWAYS_COUNTED = 1 << 18  # characters


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    text: str  # as the model sees it
    ids: tuple[int, ...]
    estimate: int | None = None  # in place of the ids, for a text far over the limit
    images: tuple[LoadedImage, ...] = ()  # in order

    @property
    def num_tokens(self) -> int:
        return self.estimate or len(self.ids)


# Truncation tries what it might keep through one of these, since a template and the guard add tokens of their own.
TokenizeText = Callable[[str], TokenizedPrompt]
TokenizeChat = Callable[[Sequence[Message]], TokenizedPrompt]


def estimate_if_far_over(encoder: Encoder, text: str, limit: int) -> int | None:
    if len(text) <= max(_ALWAYS_COUNTED, 2 * limit):
        return None
    count = 0
    for chunks, start in enumerate(range(0, len(text), _CHUNK), 1):
        count += len(encoder.encode(text[start : start + _CHUNK]))
        seen = min(len(text), start + _CHUNK)
        # A cut between chunks can add a few tokens that the whole text would not have.
        if count - 16 * chunks > limit and seen >= _ALWAYS_COUNTED:
            return count * len(text) // seen
    return None


def _starts(encoder: Encoder, text: str) -> list[int]:
    """Where each token starts. The byte tokens of a run of unknown characters all claim the whole run: spread them."""
    starts: list[int] = []
    for (start, stop), sharing in itertools.groupby(encoder.offsets(text)):
        count = len(list(sharing))
        starts += (start + (stop - start) * at // count for at in range(count))
    return starts


def truncate_text(encoder: Encoder, text: str, limit: int, tokenize: TokenizeText) -> TokenizedPrompt:
    """The longest end of `text` that fits. The result is over the limit if not even one token of it does."""
    room = max(1, limit - tokenize("").num_tokens)
    size = 4 * room + 64
    while len(starts := _starts(encoder, tail := text[-size:])) <= room + 8 and size < len(text):
        size *= 2
    # The count in place can differ: tokens of one character share its start, and typed control tokens are spelt out.
    # So the offsets only give the first two guesses, which are nearly always enough, and bisection does the rest.
    best: TokenizedPrompt | None = None
    fits, over = 0, min(room, len(starts)) + 1
    kept = over - 1
    for guess in itertools.count():
        prompt = tokenize(tail[starts[-kept] :] if starts else tail)
        if prompt.num_tokens <= limit:
            fits, best = kept, prompt
        else:
            over = kept
        if over - fits <= 1 or prompt.num_tokens == limit:
            break
        kept = (fits + over) // 2 if guess else max(1, kept - (prompt.num_tokens - limit))
    return best or prompt


def truncate_chat(encoder: Encoder, messages: Sequence[Message], limit: int, tokenize: TokenizeChat) -> TokenizedPrompt:
    """Drop the oldest turns, then the start of the last turn's longest text. Its images and system messages stay."""
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
    systems = [at for at, message in enumerate(messages) if message["role"] == "system"]

    def last_turns(count: int) -> list[Message]:
        start = starts[-count]
        return [*(messages[at] for at in systems if at < start), *messages[start:]]

    best = tokenize(last_turns(1))
    if best.num_tokens > limit:
        return _truncate_last_turn(encoder, last_turns(1), limit, tokenize) or best
    fits, over = 1, len(starts) + 1
    while over - fits > 1:
        trial = min(2 * fits, (fits + over) // 2)
        prompt = tokenize(last_turns(trial))
        if prompt.num_tokens <= limit:
            fits, best = trial, prompt
        else:
            over = trial
    return best


def truncate_formatted(
    encoder: Encoder, text: str, frame: tuple[str, str], limit: int, tokenize: TokenizeText
) -> TokenizedPrompt:
    """Cut a chat that the caller has formatted as `truncate_chat` would. `frame` is what surrounds a user's text."""
    opening, closing = frame
    head, *turns = text.split(opening)
    cut = turns[-1].rfind(closing) if closing and closing in turns[-1] else len(turns[-1])
    turns[-1], tail = turns[-1][:cut], turns[-1][cut:]

    def tokenize_turns(kept: Sequence[Message]) -> TokenizedPrompt:
        return tokenize(head + "".join(opening + turn["content"] for turn in kept) + tail)

    return truncate_chat(encoder, [Message(role="user", content=turn) for turn in turns], limit, tokenize_turns)


def _truncate_last_turn(
    encoder: Encoder, turn: list[Message], limit: int, tokenize: TokenizeChat
) -> TokenizedPrompt | None:
    texts = [at for at, message in enumerate(turn) if message["role"] in ("user", "tool")]
    if not texts:
        return None
    at = max(texts, key=lambda at: len(MARK.sub("", turn[at]["content"])))
    content = turn[at]["content"]

    def with_text(text: str) -> TokenizedPrompt:
        return tokenize([*turn[:at], turn[at] | {"content": with_last_characters(content, len(text))}, *turn[at + 1 :]])

    return truncate_text(encoder, MARK.sub("", content), limit, with_text)
