"""The conversion of token ids to text: each token's bytes, and a reply's text as its tokens arrive."""

import codecs
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from handrail.core.output import RequestOutput, Token
from handrail.core.output_format import OutputFormat
from handrail.outputs.parsers import StringMatcher, Stripper
from handrail.outputs.response_parser import Part, ResponseParser, Thought

_REMEMBERED = 16384  # tokens to cache; a whole vocabulary would grow to tens of megabytes
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_HIDDEN = tuple(byte for byte in range(256) if byte not in _VISIBLE)
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + at): byte for at, byte in enumerate(_HIDDEN)}


def special_token_ids(tokenizer: Any) -> frozenset[int]:
    """Return the ids of tokens that are flagged as special or named in `all_special_ids`.

    Either list alone misses some: Llama 3 names two of its 256, and a config may name one that is not flagged.
    """
    flagged = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    return frozenset(flagged.union(tokenizer.all_special_ids) - {None})


class Vocabulary:
    """The text and bytes of each of a tokenizer's tokens.

    A token's bytes are those that it adds after other text, so a reply is the concatenation of its tokens' bytes.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.special = special_token_ids(tokenizer)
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
        """Return the `Token` for an id.

        An id that the tokenizer lacks, as with padded embeddings, is special and empty.
        """
        token = self._known.get(id)
        if token is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            utf8 = self.utf8(id)
            special = id in self.special or not utf8
            token = self._known[id] = Token(id, text=utf8.decode(errors="replace"), special=special, utf8=utf8)
        return token

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the tokens, special tokens included."""
        return b"".join(self.token(id).utf8 for id in ids).decode(errors="replace")

    def in_reply(self, id: int, markup: Collection[str]) -> bytes:
        """Return the bytes that a token adds to a reply. A special token adds none unless it is in `markup`."""
        return b"" if id in self.special and self._contents.get(id) not in markup else self.utf8(id)

    def utf8(self, id: int) -> bytes:
        """Return the token's bytes, which may be only part of a character. The result is not cached."""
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
        """Return the token's entry in the vocabulary: a string, bytes for some slow tokenizers, or None if missing."""
        try:
            return self._backend.id_to_token(id) if self._backend else self._tokenizer.convert_ids_to_tokens(id)
        except (IndexError, KeyError):
            return None

    def _decode(self, ids: list[int]) -> str:
        if self._backend:
            return str(self._backend.decode(ids, skip_special_tokens=False))
        return str(self._tokenizer.convert_tokens_to_string(self._tokenizer.convert_ids_to_tokens(ids)))


class IncrementalDetokenizer:
    """Turns one reply's tokens into text, reasoning and tool calls as they arrive.

    It decodes bytes to characters, takes out reasoning and tool calls, and applies stop strings and stripping to what
    is left. It runs on the engine's thread, so a push must cost the same however long the reply is.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_token_ids: Sequence[int],
        *,
        stop: Sequence[str],
        strip: bool,
        output_format: OutputFormat,
        skip_special_tokens: bool = True,
    ) -> None:
        self.stopped, self.stop_string = False, ""
        self._vocabulary = vocabulary
        self._skip_special_tokens = skip_special_tokens
        self._markup = output_format.markup
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parser = ResponseParser(output_format) if output_format.regions else None
        tool_use = output_format.tool_use
        self._one_call = tool_use is not None and not tool_use.parallel and output_format.grammar is None
        # A stop string would end a reply that its grammar calls unfinished.
        self.stop_strings = () if output_format.grammar else stop
        self._stop_matcher = StringMatcher(self.stop_strings)
        self._stripper = Stripper(left=not output_format.continued) if strip and not output_format.exact else None
        if output_format.grammar is None:
            # A prompt given as ids may end inside a character, which the reply then completes.
            self._decoder.decode(b"".join(vocabulary.token(id).utf8 for id in prompt_token_ids[-3:]))

    def push(self, token_id: int, index: int = 0, tokens: tuple[Token, ...] = ()) -> RequestOutput:
        """Return what a token adds to the reply, as an output with the given `index` and `tokens`."""
        token = self._vocabulary.token(token_id)
        if self.stopped or (self._skip_special_tokens and token.special and token.text not in self._markup):
            return RequestOutput(index, tokens)
        text = self._decoder.decode(token.utf8)
        return self._output(self._parser.push(text) if self._parser else (text,), index, tokens)

    def finish(self, cut_off: bool = False) -> RequestOutput:
        """Return the output that was held back. `cut_off` means that the model did not end the reply itself.

        The bytes of an incomplete last character are dropped.
        """
        output = self._output(self._parser.finish(cut_off) if self._parser and not self.stopped else ())
        held_back = self._stripped(self._stop_matcher.flush())
        return replace(output, text=output.text + held_back) if held_back else output

    def _output(self, parts: Iterable[Part], index: int = 0, tokens: tuple[Token, ...] = ()) -> RequestOutput:
        text, reasoning, calls = "", "", []
        for part in parts:
            if isinstance(part, Thought):
                reasoning += part.text
            elif isinstance(part, str):
                before, stop, _ = self._stop_matcher.push(part)
                text, self.stopped, self.stop_string = text + before, stop is not None, stop or ""
            else:
                calls.append(part)
                self.stopped = self._one_call
            if self.stopped:
                break
        return RequestOutput(index, tokens, self._stripped(text), reasoning, tuple(calls))

    def _stripped(self, text: str) -> str:
        return self._stripper.push(text) if self._stripper else text
