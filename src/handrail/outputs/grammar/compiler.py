"""Compiles grammars for one model, on the caller's thread. llguidance releases the GIL while it works."""

import re
import threading
from collections.abc import Callable, Collection
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from handrail.core.errors import EngineError, InputError
from handrail.core.request import Grammar
from handrail.outputs.grammar.constraint import Alphabet, GrammarConstraint
from handrail.outputs.grammar.lark import rule
from handrail.outputs.grammar.schemas import MAX_OPTIONAL
from handrail.outputs.grammar.trial import try_apart

_KEPT = 16
# With forcing, a mask would hold one spelling of a fixed text, and not always the one that the model was trained on.
_HEADER = '%llguidance {"no_forcing": true}\n'
# A property that may come next is four items of the parser's row. The defaults end a reply at 500 of them.
_LIMITS = LLParserLimits(max_items_in_row=8 * MAX_OPTIONAL, step_max_items=200 * MAX_OPTIONAL, verbose_errors=False)


class Compiler:
    def __init__(self, spell: Callable[[int], bytes], vocab_size: int, end_tokens: Collection[int]) -> None:
        """`spell` gives the bytes that a token adds to a reply. Nothing is built until the first grammar."""
        self._spell = spell
        self._size = vocab_size
        self._end_tokens = frozenset(end_tokens)
        self._lock = threading.Lock()
        self._alphabet: Alphabet | None = None
        self._recent: dict[str, GrammarConstraint] = {}

    def compile(self, grammar: Grammar) -> GrammarConstraint:
        """A constraint at the grammar's start. Raises InputError for a grammar that no reply could follow."""
        if not self._end_tokens:
            raise InputError(grammar.field, "needs a model with an end token. Set eos_token_id in its config.json.")
        source = grammar.value if grammar.kind == "lark" else rule("start", grammar)
        alphabet = self.alphabet()
        with self._lock:
            start = self._recent.pop(source, None)
            if start is not None:
                self._recent[source] = start
                return start.fork()
        start = _start(alphabet, source, grammar.field)
        with self._lock:
            self._recent[source] = start
            if len(self._recent) > _KEPT:
                del self._recent[next(iter(self._recent))]
            return start.fork()

    def alphabet(self) -> Alphabet:
        """Built once. That, unlike compiling, holds the GIL: for about 5 microseconds a token."""
        with self._lock:
            self._alphabet = self._alphabet or self._build_alphabet()
            return self._alphabet

    def _build_alphabet(self) -> Alphabet:
        spelt = (b"" if token in self._end_tokens else self._spell(token) for token in range(self._size))
        # 0xFF, which UTF-8 never uses, is llguidance's mark for a special token.
        spellings = [b"" if b"\xff" in utf8 else utf8 for utf8 in spelt]
        tokens = SimpleNamespace(
            tokens=[*spellings, b"<end>"], eos_token_id=self._size, bos_token_id=None, special_token_ids=[self._size]
        )
        return Alphabet(spellings, sorted(self._end_tokens), LLTokenizer(TokenizerWrapper(tokens)))


def _start(alphabet: Alphabet, source: str, field: str) -> GrammarConstraint:
    try_apart(_HEADER + source, field)
    matcher = LLMatcher(alphabet.tokenizer, _HEADER + source, log_level=0, limits=_LIMITS)
    start = GrammarConstraint(alphabet, matcher)
    try:
        if start.allowed().any():
            return start
    except EngineError:
        pass
    raise InputError(field, _explain(matcher.get_error()))


def _explain(error: str) -> str:
    """llguidance's message, without the lines of Lark that the caller never wrote."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d+ )?\||\s*\^+$", line)]
    reason = re.sub(r"at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(filter(None, lines)))
    if unsupported := re.search(r"Unimplemented keys: \[(.*?)\]", reason):
        return f"has a schema that uses {unsupported[1]}, which cannot be enforced. Remove it, and check that yourself."
    if "coerce_one_of" in reason:
        return "has a schema whose oneOf has options that may overlap, which cannot be enforced. Use anyOf."
    if not reason or "NoExtension" in reason:
        return "has a schema or pattern that nothing satisfies. Loosen it."
    reason = reason if len(reason) <= 300 else f"{reason[:120]} ... {reason[-170:]}"
    return f"has a schema or pattern that cannot be used: {reason.rstrip('.')}. Correct or simplify it."
