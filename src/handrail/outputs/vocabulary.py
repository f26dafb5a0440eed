"""What each token adds to a text."""

import re
from collections.abc import Collection
from typing import Any

from handrail.core.output import Token

_REMEMBERED = 4096  # tokens; a whole vocabulary would be tens of megabytes, gathered over days
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_HIDDEN = tuple(byte for byte in range(256) if byte not in _VISIBLE)
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + at): byte for at, byte in enumerate(_HIDDEN)}


def special_ids(tokenizer: Any) -> frozenset[int]:
    """Either list alone misses some: Llama 3 names two of its 256, and a config may name one that is not flagged."""
    flagged = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return frozenset(flagged.union(tokenizer.all_special_ids) - {None})


class Vocabulary:
    """A token's bytes are those that it adds after other text, so a reply is its tokens' bytes joined."""

    def __init__(self, tokenizer: Any) -> None:
        self.special = special_ids(tokenizer)
        self.added: dict[str, int] = {token.content: id for id, token in tokenizer.added_tokens_decoder.items()}
        self._contents = {id: content for content, id in self.added.items()}
        self._tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self.size: int = max(len(tokenizer), max(self._contents, default=0) + 1)
        # Decoders drop the space that starts a text, so each token is decoded behind this one.
        anchor = tokenizer.convert_tokens_to_ids("a")
        self._anchor = [] if anchor is None or anchor in self.special else [anchor]
        self._lead = len(self._decode(self._anchor))
        self._known: dict[int, Token] = {}

    def token(self, id: int) -> Token:
        """An id that the tokenizer lacks, as in padded embeddings, is special and has no text."""
        token = self._known.get(id)
        if token is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            utf8 = self.utf8(id)
            special = id in self.special or not utf8
            token = self._known[id] = Token(id, text=utf8.decode(errors="replace"), special=special, utf8=utf8)
        return token

    def in_reply(self, id: int, markup: Collection[str]) -> bytes:
        """What the token adds to a reply in which the special tokens in `markup` count as text."""
        return b"" if id in self.special and self._contents.get(id) not in markup else self.utf8(id)

    def utf8(self, id: int) -> bytes:
        """The token's bytes, which may be part of a character. Not cached."""
        content = self._contents.get(id)
        # A byte-level decoder would read an added token's accented letters as bytes.
        if content is not None and (id in self.special or not (content.isascii() or "▁" in content)):
            return content.encode()
        name = self._name(id) if 0 <= id < self.size else None
        if name is None:
            return b""
        if isinstance(name, bytes):
            return name
        text = self._decode([*self._anchor, id])[self._lead :]
        if "\ufffd" in text or not text:
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in name):
                return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def _name(self, id: int) -> Any:
        """Text, or bytes for some tokenizers written in Python; None for a gap in the ids."""
        try:
            return self._backend.id_to_token(id) if self._backend else self._tokenizer.convert_ids_to_tokens(id)
        except (IndexError, KeyError):
            return None

    def _decode(self, ids: list[int]) -> str:
        if self._backend:
            return str(self._backend.decode(ids, skip_special_tokens=False))
        return str(self._tokenizer.convert_tokens_to_string(self._tokenizer.convert_ids_to_tokens(ids)))
