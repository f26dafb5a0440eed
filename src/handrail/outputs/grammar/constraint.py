"""One reply's position in a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from handrail.core.errors import EngineError

_LONGEST_DRAFT = 8
_MOST_SPELLINGS = 32  # of one forced text: its prefixes that are tokens


@dataclass(frozen=True, slots=True)
class Alphabet:
    """A model's tokens. llguidance is given one more as its end token, which stands for all of `end_tokens`."""

    spellings: Sequence[bytes]  # empty for a token that no grammar allows
    end_tokens: list[int]
    tokenizer: LLTokenizer


class GrammarConstraint:
    def __init__(self, alphabet: Alphabet, matcher: LLMatcher) -> None:
        self._alphabet = alphabet
        self._matcher = matcher
        self._mask: NDArray[np.bool_] | None = None

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allowed(self) -> NDArray[np.bool_]:
        if self._mask is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            # On an error llguidance allows the end token, which would pass off a broken reply as finished.
            self._check()
            size = len(self._alphabet.spellings)
            mask = np.unpackbits(bits, count=size + 1, bitorder="little").view(np.bool_)
            mask[self._alphabet.end_tokens] = mask[size]
            mask.flags.writeable = False
            self._mask = mask[:size]
        return self._mask

    def advance(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """Read off the masks: llguidance's own fast-forward changes later masks, and is unbounded in length."""
        draft: list[int] = []
        ahead = self
        try:
            while len(draft) < _LONGEST_DRAFT and (token := ahead._longest_forced()) is not None:
                ahead = ahead if draft else self.fork()
                ahead.advance(token)
                draft.append(token)
        except EngineError:
            pass  # `allowed` raises it again, where it fails this request alone
        return draft

    def fork(self) -> Self:
        return type(self)(self._alphabet, self._matcher.deep_copy())

    def _longest_forced(self) -> int | None:
        """The longest allowed token, if every other is a prefix of it."""
        mask, spellings = self.allowed(), self._alphabet.spellings
        if not 0 < np.count_nonzero(mask) <= _MOST_SPELLINGS or mask[self._alphabet.end_tokens[0]]:
            return None
        tokens: list[int] = sorted(np.flatnonzero(mask).tolist(), key=lambda token: len(spellings[token]))
        chain = all(spellings[longer].startswith(spellings[shorter]) for shorter, longer in pairwise(tokens))
        return tokens[-1] if chain else None

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:200]
            raise EngineError(f"The grammar could not be followed ({reason}). Simplify it.")
