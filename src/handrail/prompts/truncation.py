"""Truncates a prompt to its token limit, in a time that depends on the limit and not on the input's length."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handrail.core.engine_request import ImageInputs
from handrail.core.prompt import Message
from handrail.prompts.images import MARK, LoadedImage, with_last_characters
from handrail.prompts.tokenizer import Encoder

_CHUNK = 1 << 15
_ALWAYS_COUNTED = 1 << 18  # characters


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    text: str  # as the model sees it
    ids: tuple[int, ...]
    estimate: int | None = None  # an estimated token count, in place of `ids`, for a text that is far over the limit
    images: tuple[LoadedImage, ...] = ()  # in order
    image_inputs: ImageInputs | None = None  # set if the model's processor has made `ids`

    @property
    def num_tokens(self) -> int:
        return self.estimate or len(self.ids)


# Truncation measures each candidate with such a function, because the template and the guard add tokens of their own.
TokenizeText = Callable[[str], TokenizedPrompt]
TokenizeChat = Callable[[Sequence[Message]], TokenizedPrompt]


def estimate_if_far_over(encoder: Encoder, text: str, limit: int) -> int | None:
    """Return an estimated token count if a huge text is clearly over `limit`, without tokenising all of it.

    Otherwise return None.
    """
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
    """Return the character offset at which each token starts.

    The byte tokens of a run of unknown characters all report the whole run, so their starts are spread evenly over it.
    """
    starts: list[int] = []
    for (start, stop), sharing in itertools.groupby(encoder.offsets(text)):
        count = len(list(sharing))
        starts += (start + (stop - start) * at // count for at in range(count))
    return starts


def truncate_text(encoder: Encoder, text: str, limit: int, tokenize: TokenizeText) -> TokenizedPrompt:
    """Return the prompt for the longest end of `text` that fits `limit`.

    If not even one token of the text fits, the result is over the limit.
    """
    room = max(1, limit - tokenize("").num_tokens)
    size = 4 * room + 64
    while len(starts := _starts(encoder, tail := text[-size:])) <= room + 8 and size < len(text):
        size *= 2
    # The count in the full prompt can differ from the offsets' count: the tokens of one character share its start, and
    # typed control tokens are spelt out. So the offsets only give the first two guesses, which are nearly always
    # enough, and bisection does the rest.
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
    """Return the prompt for as much of the chat's end as fits `limit`.

    The oldest turns are dropped first, and then the start of the last turn's longest text. System messages and the last
    turn's images always stay, so the result may still be over the limit.
    """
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
    """Truncate a chat that the caller has formatted as one string, in the way that `truncate_chat` would.

    `frame` holds what the template writes before and after a user's text.
    """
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
