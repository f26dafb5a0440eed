"""Text to token ids, from any thread, whatever state the tokenizer was saved in."""

import secrets
import threading
from collections.abc import Mapping
from typing import Any, Protocol

from tokenizers import AddedToken, Tokenizer

from handrail.core.cancellation import check_cancelled
from handrail.prompts.guard import Guard

# Only the batch call releases the GIL. Below this many characters that is not worth a hop to its thread pool.
_LONG = 2048


class Cutter(Protocol):
    def ids(self, text: str) -> list[int]:
        """Control tokens in `text` are meant. Nothing is added around it."""

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """The characters that each of `ids(text)` covers."""


class _Fast:
    """Shares the backend's vocabulary, but none of its state: saved truncation and padding, or another's borrow."""

    def __init__(self, backend: Any, added: Mapping[int, Any]) -> None:
        self._own = Tokenizer(backend.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(backend, stage) is not None:
                setattr(self._own, stage, getattr(backend, stage))
        self._own.add_tokens([token for _, token in sorted(added.items())])
        numbered = {self._own.token_to_id(token.content): id for id, token in added.items()}
        self._renumber = {own: id for own, id in numbered.items() if own != id}

    def own_ids(self, text: str) -> list[int]:
        return list(self._encode(text).ids)

    def renumber(self, ids: list[int]) -> list[int]:
        return [self._renumber.get(id, id) for id in ids] if self._renumber else ids

    def ids(self, text: str) -> list[int]:
        return self.renumber(self.own_ids(text))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        return list(self._encode(text).offsets)

    def _encode(self, text: str) -> Any:
        check_cancelled()
        return self._own.encode(text) if len(text) < _LONG else self._own.encode_batch([text])[0]


class _Slow:
    """A tokenizer written in Python."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()

    def ids(self, text: str, **options: bool) -> list[int]:
        with self._lock:
            check_cancelled()
            return list(self._tokenizer.convert_tokens_to_ids(self._tokenizer.tokenize(text, **options)))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Found by search, as such tokenizers keep none. A token that is not found covers nothing."""
        offsets, at = [], 0
        for id in self.ids(text):
            piece = self._tokenizer.decode([id]).strip()
            start = text.find(piece, at, at + len(piece) + 16)
            offsets.append((at, start + len(piece) if start >= 0 else at))
            at = offsets[-1][1]
        return offsets


class Encoder:
    def __init__(self, tokenizer: Any, controls: Mapping[str, int]) -> None:
        self.guard = Guard(controls)
        self._controls = controls
        self._names = {id: name for name, id in controls.items() if id != tokenizer.unk_token_id}
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._aliases = {name: f"\ufdd0{secrets.token_hex(12)}\ufdd1" for name in controls}
        self.plain: Cutter
        self._aliased: _Fast | _Slow
        if self._backend is None:
            self.plain = self._aliased = _Slow(tokenizer)
        else:
            added = self._backend.get_added_tokens_decoder()
            self.plain = _Fast(self._backend, added)
            self._aliased = _Fast(self._backend, {id: self._alias(token) for id, token in added.items()})

    def _alias(self, token: Any) -> Any:
        if token.content not in self._aliases:
            return token
        return AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

    def guarded(self, hidden: str) -> list[int]:
        """Encode text that has been through the guard: only the control tokens still visible in it count as such."""
        text = self.guard.reveal(hidden)
        meant = self.guard.pattern.findall(hidden)
        if text == hidden or self.guard.pattern.findall(text) == meant:
            ids = self.plain.ids(text)
            # A normaliser can still make a control token of other text, such as its full-width spelling.
            if sum(id in self._names for id in ids) <= len(meant):
                return ids
        if isinstance(self._aliased, _Slow):
            return self._piecewise(self._aliased, hidden)
        # This tokenizer knows control tokens only by secret names, so typed ones are cut like the text around them.
        aliased = self.guard.reveal(self.guard.pattern.sub(lambda found: self._aliases[found[0]], hidden))
        return self._aliased.renumber(self._spell_out(self._aliased.own_ids(aliased)))

    def _piecewise(self, slow: _Slow, hidden: str) -> list[int]:
        ids: list[int] = []
        meant = [*self.guard.pattern.findall(hidden), None]
        for text, control in zip(self.guard.pattern.split(hidden), meant, strict=True):
            ids += slow.ids(self.guard.reveal(text), split_special_tokens=True) if text else []
            ids += [self._controls[control]] if control else []
        return ids

    def _spell_out(self, ids: list[int]) -> list[int]:
        """A Unigram model finds the control tokens in its own vocabulary without being told of them."""
        model = self._backend.model
        spelt: list[int] = []
        for id in ids:
            name = self._names.get(id)
            if name is not None and model.token_to_id(name) == id:
                spelt += [piece.id for letter in name for piece in model.tokenize(letter)]
            else:
                spelt.append(id)
        return spelt
