"""Thread-safe tokenising, with a guard that keeps a caller's text from becoming a control token."""

import itertools
import re
import secrets
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tokenizers import AddedToken, Tokenizer

from handrail.core.cancellation import check_cancelled
from handrail.outputs.detokenizer import Vocabulary, special_token_ids
from handrail.prompts.templates import ChatTemplate

_TAG = re.compile(r"<.*\w.*>|\[.*\w.*\]")
# Only `encode_batch` releases the GIL. Below this many characters, that is not worth the hop to its thread pool.
_LONG = 2048


def control_tokens(tokenizer: Any, templates: Sequence[ChatTemplate]) -> dict[str, int]:
    """Return the ids of the control tokens by their text.

    Control tokens are the special tokens, and the added tokens that a template uses as markup. Any other added token is
    ordinary vocabulary.
    """
    special = special_token_ids(tokenizer)
    rendered = "\n".join(sample for template in templates for sample in template.samples())
    sources = "\n".join(template.source for template in templates)

    def is_markup(text: str) -> bool:
        if _TAG.fullmatch(text.strip()):
            return text in sources or text in rendered
        return bool(re.search(r"[^\w\s▁]", text) and re.search(r"[^\W_]", text)) and text in rendered

    return {
        token.content: id
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip() and (id in special or is_markup(token.content))
    }


def _trie(words: Iterable[str]) -> str:
    """Return a regular expression, shaped as a trie, that matches the longest of `words`.

    A plain alternation would try a thousand reserved tokens at each `<`.
    """
    ordered = sorted(words)
    groups = itertools.groupby(filter(None, ordered), key=lambda word: word[0])
    branches = [re.escape(first) + _trie(word[1:] for word in group) for first, group in groups]
    if not branches:
        return "" if ordered else "(?!)"
    if not ordered[0]:
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


class Guard:
    """Keeps control tokens that a caller typed apart from those that the template wrote.

    Before the template sees a caller's text, the first character of each control token in it is swapped for a stand-in.
    Whatever still reads as a control token after rendering is therefore the template's own.
    """

    def __init__(self, controls: Collection[str]) -> None:
        self.pattern = re.compile(_trie(controls))
        self._starts = frozenset(control[:end] for control in controls for end in range(1, len(control)))
        self._longest = max(map(len, controls), default=0)
        # Digits survive a template's filters (tojson, trim, upper), and no caller ever sees these.
        self._secret = f"{secrets.randbelow(10**20):020}"
        self._stand_in = re.compile(self._secret + r"([0-9]{7})")

    def escape(self, text: str, keep: Collection[str] = ()) -> str:
        """Escape every control token but those in `keep`."""
        text = self._escape_whole_tokens(text, keep)
        # Half a token at the end could be completed by whatever the template puts next.
        end = len(text.rstrip())
        for at in reversed(range(max(0, end - self._longest), end)):
            if text[at:end] in self._starts:
                text = text[:at] + self._swap(text[at]) + text[at + 1 :]
        return text

    def escape_json(self, value: Any) -> Any:
        """Escape control tokens in every string of a JSON value, keys included."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, Mapping):
            return {self.escape_json(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_json(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        return self._stand_in.sub(lambda found: chr(int(found[1])), text)

    def _escape_whole_tokens(self, text: str, keep: Collection[str]) -> str:
        def swap(found: re.Match[str]) -> str:
            token = found[0]
            return token if token in keep else self._swap(token[0]) + self._escape_whole_tokens(token[1:], keep)

        return self.pattern.sub(swap, text)

    def _swap(self, letter: str) -> str:
        return f"{self._secret}{ord(letter):07}"


class Encoder(Protocol):
    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, with control tokens encoded as such and no BOS or EOS added."""

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the range of characters that each token of `encode(text)` covers."""


class _FastEncoder:
    """Encodes with a private copy of a Rust tokenizer, which shares only its model, normalizer and pre-tokenizer.

    The copy ignores any saved truncation or padding, and cannot fail because another thread has borrowed the original.
    """

    def __init__(self, backend: Any, added: Mapping[int, Any]) -> None:
        self._own = Tokenizer(backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(backend, stage) is not None:
                setattr(self._own, stage, getattr(backend, stage))
        self._own.add_tokens([token for _, token in sorted(added.items())])
        numbered = {self._own.token_to_id(token.content): id for id, token in added.items()}
        self._renumber = {own: id for own, id in numbered.items() if own != id}

    def encode_own(self, text: str) -> list[int]:
        return list(self._encoding(text).ids)

    def renumber(self, ids: list[int]) -> list[int]:
        return [self._renumber.get(id, id) for id in ids] if self._renumber else ids

    def encode(self, text: str) -> list[int]:
        return self.renumber(self.encode_own(text))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return list(self._encoding(text).offsets)

    def _encoding(self, text: str) -> Any:
        check_cancelled()
        return self._own.encode(text) if len(text) < _LONG else self._own.encode_batch([text])[0]


class _SlowEncoder:
    """Encodes with a slow (Python) tokenizer, one thread at a time."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()

    def encode(self, text: str, **options: bool) -> list[int]:
        with self._lock:
            check_cancelled()
            return list(self._tokenizer.convert_tokens_to_ids(self._tokenizer.tokenize(text, **options)))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return each token's range of characters, found by searching the text, as slow tokenizers keep no offsets.

        A token that is not found gets an empty range.
        """
        offsets, at = [], 0
        for id in self.encode(text):
            piece = self._tokenizer.decode([id]).strip()
            start = text.find(piece, at, at + len(piece) + 16)
            offsets.append((at, start + len(piece) if start >= 0 else at))
            at = offsets[-1][1]
        return offsets


class GuardedTokenizer:
    """A tokenizer that tells a template's control tokens from those that a caller typed.

    `plain` encodes trusted text, and `encode_escaped` encodes a prompt whose caller's text has been through `guard`.
    """

    def __init__(self, tokenizer: Any, controls: Mapping[str, int]) -> None:
        self.guard = Guard(controls)
        self._controls = controls
        self._names = {id: name for name, id in controls.items() if id != tokenizer.unk_token_id}
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._aliases = {name: f"\ufdd0{secrets.token_hex(12)}\ufdd1" for name in controls}
        self.plain: Encoder
        self._aliased: _FastEncoder | _SlowEncoder
        if self._backend is None:
            self.plain = self._aliased = _SlowEncoder(tokenizer)
        else:
            added = self._backend.get_added_tokens_decoder()
            self.plain = _FastEncoder(self._backend, added)
            self._aliased = _FastEncoder(self._backend, {id: self._alias(token) for id, token in added.items()})
        self.prefix_ids = self._find_prefix(tokenizer)

    def _find_prefix(self, tokenizer: Any) -> tuple[int, ...]:
        """Return the ids that the tokenizer puts before a text, such as a BOS.

        Those that it puts after a text are not used, because an EOS left over from training would end the prompt.
        """
        bare = self.plain.encode("a")
        if self._backend is None:
            full = tokenizer.encode("a")
        else:
            encoding = self._backend.encode("a")
            full = [id for id, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]
        return tuple(full[: full.index(bare[0])]) if bare and bare[0] in full else ()

    def _alias(self, token: Any) -> Any:
        if token.content not in self._aliases:
            return token
        return AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

    def encode_escaped(self, escaped: str) -> list[int]:
        """Return the token ids of an escaped prompt, in which escaped control tokens are encoded as ordinary text."""
        text = self.guard.unescape(escaped)
        meant = self.guard.pattern.findall(escaped)
        if text == escaped or self.guard.pattern.findall(text) == meant:
            ids = self.plain.encode(text)
            # A normaliser can still make a control token of other text, such as its full-width spelling.
            if sum(id in self._names for id in ids) <= len(meant):
                return ids
        if isinstance(self._aliased, _SlowEncoder):
            return self._piecewise(self._aliased, escaped)
        # The aliased encoder knows control tokens only by secret names, so it splits typed ones like any other text.
        aliased = self.guard.unescape(self.guard.pattern.sub(lambda found: self._aliases[found[0]], escaped))
        return self._aliased.renumber(self._spell_out(self._aliased.encode_own(aliased)))

    def _piecewise(self, slow: _SlowEncoder, escaped: str) -> list[int]:
        ids: list[int] = []
        meant = [*self.guard.pattern.findall(escaped), None]
        for text, control in zip(self.guard.pattern.split(escaped), meant, strict=True):
            ids += slow.encode(self.guard.unescape(text), split_special_tokens=True) if text else []
            ids += [self._controls[control]] if control else []
        return ids

    def _spell_out(self, ids: list[int]) -> list[int]:
        """Replace each control token that was made from ordinary text with the tokens of its single characters.

        A Unigram model finds control tokens in its own vocabulary, even when they are not registered as added tokens.
        """
        model = self._backend.model
        spelt: list[int] = []
        for id in ids:
            name = self._names.get(id)
            if name is not None and model.token_to_id(name) == id:
                spelt += [piece.id for letter in name for piece in model.tokenize(letter)]
            else:
                spelt.append(id)
        return spelt


@dataclass(frozen=True, slots=True)
class TokenOffset:
    """Where a token lies in a prompt. `start` and `stop` count bytes of UTF-8."""

    id: int
    text: str
    start: int
    stop: int


def token_offsets(vocabulary: Vocabulary, ids: Sequence[int], text: str) -> tuple[TokenOffset, ...]:
    """Return where each token lies in `text`.

    Offsets count bytes, so that the tokens of a split character each get their share of it.
    """
    data, stop, offsets = text.encode(), 0, []
    for id in ids:
        start, stop = _find_token(data, stop, vocabulary.token(id).utf8)
        offsets.append(TokenOffset(id, data[start:stop].decode(errors="replace"), start, stop))
    return tuple(offsets)


def _find_token(data: bytes, at: int, utf8: bytes) -> tuple[int, int]:
    # SentencePiece adds a space that the text lacks.
    for spelling in (utf8, utf8.removeprefix(b" ")):
        if data.startswith(spelling, at):
            return at, at + len(spelling)
    # A control token may swallow spaces, and a normaliser may have respelt the text: look a little ahead.
    start = data.find(utf8.strip(), at, at + len(utf8) + 64)
    return (at, at) if start < 0 else (start, start + len(utf8.strip()))
