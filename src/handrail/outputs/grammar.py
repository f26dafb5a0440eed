"""Grammars, compiled by llguidance into the constraints that the sampler applies."""

import functools
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from handrail.core.errors import EngineError, InputError
from handrail.core.request import Grammar
from handrail.core.validation import brief
from handrail.outputs.schemas import MAX_OPTIONAL, for_llguidance

_CACHED_GRAMMARS = 16
# With forcing, a mask would allow only one tokenisation of a fixed text, not always the one the model was trained on.
_HEADER = '%llguidance {"no_forcing": true}\n'
# Each property that may come next takes four items in the parser's row. The default limits fail at 500 properties.
_LIMITS = LLParserLimits(max_items_in_row=8 * MAX_OPTIONAL, step_max_items=200 * MAX_OPTIONAL, verbose_errors=False)
_LONGEST_DRAFT = 8
_MOST_SPELLINGS = 32  # if a mask allows more tokens than this, it is not taken to force one text
_OPENING_BRACKET = re.compile(r"[{\[]")
_STRING_OR_BRACKET = re.compile(r'"(?:\\.|[^"\\])*+"?|[{}\[\]]')

_SAFE_LENGTH = 8192  # a grammar of up to this many characters cannot nest deep enough to overflow the stack
MAX_COMPILE_SECONDS = 10
# The trial's stack is half of what a thread gets on Linux, so a grammar that passes has room to spare.
_TRIAL_PROGRAM = """
import sys, threading
from llguidance import LLMatcher, LLTokenizer
source = sys.stdin.buffer.read().decode()
threading.stack_size(4 << 20)
threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()).start()
"""


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def lark_rule(name: str, grammar: Grammar) -> str:
    """Return lines of llguidance's Lark that define `grammar` as the rule `name`, so that grammars can be combined."""
    if grammar.kind == "regex":
        if (len(grammar.value) - len(grammar.value.rstrip("\\"))) % 2:  # llguidance would drop it
            raise InputError(grammar.field, "has a pattern that ends in a lone backslash. Double it, or remove it.")
        return f"{name}: /{regex_to_lark(grammar.value, 'd')}/\n"
    if grammar.kind == "choice":  # as one terminal, since a rule's alternatives are limited in number
        return f"{name}: {name.upper()}\n{name.upper()}: {' | '.join(map(lark_literal, grammar.value))}\n"
    schema = {"type": "object"} if grammar.kind == "json_object" else grammar.value
    return f"{name}: %json {json.dumps(for_llguidance(schema, grammar.field), separators=(',', ':'))}\n"


@dataclass(frozen=True, slots=True)
class TokenizerInfo:
    """A model's vocabulary, prepared for llguidance.

    llguidance takes one EOS token, so it is given an extra token that stands for all of `eos_token_ids`.
    """

    token_bytes: Sequence[bytes]  # empty for a token that no grammar allows
    eos_token_ids: list[int]
    tokenizer: LLTokenizer


class GrammarConstraint:
    """One reply's position in a grammar."""

    def __init__(self, info: TokenizerInfo, matcher: LLMatcher) -> None:
        self._info = info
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
            size = len(self._info.token_bytes)
            mask = np.unpackbits(bits, count=size + 1, bitorder="little").view(np.bool_)
            mask[self._info.eos_token_ids] = mask[size]
            mask.flags.writeable = False
            self._mask = mask[:size]
        return self._mask

    def advance(self, token: int) -> None:
        self._mask = None
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """Return a draft of the tokens that the grammar forces next, which may be empty.

        They are read from the masks, because llguidance's own fast-forward changes later masks and has no length limit.
        """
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
        return type(self)(self._info, self._matcher.deep_copy())

    def after(self, text: str) -> Self | None:
        """Return a copy that has read `text`, or None if the grammar does not allow it here."""
        tokenizer, ahead = self._info.tokenizer, self.fork()
        tokens = tokenizer.greedy_tokenize(text)
        spelt = tokenizer.decode_bytes(tokens) == text.encode()
        return ahead if spelt and ahead._matcher.consume_tokens(tokens) else None

    def _longest_forced(self) -> int | None:
        """Return the longest allowed token if every other allowed token is a prefix of it, and otherwise None."""
        mask, token_bytes = self.allowed(), self._info.token_bytes
        if not 0 < np.count_nonzero(mask) <= _MOST_SPELLINGS or mask[self._info.eos_token_ids[0]]:
            return None
        tokens: list[int] = sorted(np.flatnonzero(mask).tolist(), key=lambda token: len(token_bytes[token]))
        chain = all(token_bytes[longer].startswith(token_bytes[shorter]) for shorter, longer in pairwise(tokens))
        return tokens[-1] if chain else None

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:200]
            raise EngineError(f"The grammar could not be followed ({reason}). Simplify it.")


class GrammarCompiler:
    """Compiles and caches grammars for one model, on the caller's thread. llguidance releases the GIL meanwhile."""

    def __init__(self, token_bytes: Callable[[int], bytes], vocab_size: int, eos_token_ids: Collection[int]) -> None:
        """Set up the compiler, which builds nothing until first used.

        `token_bytes` gives a token's bytes in a reply.
        """
        self._token_bytes = token_bytes
        self._vocab_size = vocab_size
        self._eos_token_ids = frozenset(eos_token_ids)
        self._lock = threading.Lock()
        self._tokenizer_info: TokenizerInfo | None = None
        self._compile_cached = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def compile(self, grammar: Grammar) -> GrammarConstraint:
        """Return a new constraint for the start of a reply. Raise InputError for a grammar that no reply can follow."""
        if not self._eos_token_ids:
            raise InputError(grammar.field, "needs a model with an end token. Set eos_token_id in its config.json.")
        source = grammar.value if grammar.kind == "lark" else lark_rule("start", grammar)
        start = self._compile_cached(_HEADER + source, grammar.field)
        with self._lock:  # other threads may have been given the same matcher
            start = start.fork()
        return _after_prefix(start, grammar) if grammar.prefix.strip() else start

    def tokenizer_info(self) -> TokenizerInfo:
        """Return the vocabulary for llguidance.

        The first call builds it, holding the GIL for 5 microseconds a token.
        """
        with self._lock:
            self._tokenizer_info = self._tokenizer_info or self._build_tokenizer_info()
            return self._tokenizer_info

    def _compile(self, source: str, field: str) -> GrammarConstraint:
        info = self.tokenizer_info()
        if len(source) > _SAFE_LENGTH:
            _try_in_subprocess(source, field)
        matcher = LLMatcher(info.tokenizer, source, log_level=0, limits=_LIMITS)
        start = GrammarConstraint(info, matcher)
        try:
            if start.allowed().any():
                return start
        except EngineError:
            pass
        raise InputError(field, _explain(matcher.get_error()))

    def _build_tokenizer_info(self) -> TokenizerInfo:
        size = self._vocab_size
        spelt = (b"" if token in self._eos_token_ids else self._token_bytes(token) for token in range(size))
        # 0xFF, which UTF-8 never uses, is llguidance's mark for a special token.
        token_bytes = [b"" if b"\xff" in utf8 else utf8 for utf8 in spelt]
        tokens = SimpleNamespace(
            tokens=[*token_bytes, b"<end>"], eos_token_id=size, bos_token_id=None, special_token_ids=[size]
        )
        return TokenizerInfo(token_bytes, sorted(self._eos_token_ids), LLTokenizer(TokenizerWrapper(tokens)))


def _after_prefix(start: GrammarConstraint, grammar: Grammar) -> GrammarConstraint:
    """Return the constraint advanced past `grammar.prefix`, the start of the answer that the caller wrote.

    Text that only introduces the answer is skipped. Raise InputError if the prefix opens JSON that the grammar forbids.
    """
    unfinished = unfinished_json(grammar.prefix)
    for text in filter(None, dict.fromkeys((grammar.prefix, grammar.prefix.lstrip(), unfinished))):
        if ahead := start.after(text):
            return ahead
    if unfinished:
        problem = f"allows no answer that starts with {brief(unfinished)}, as the final assistant turn does."
        raise InputError(grammar.field, f"{problem} Correct that turn, or remove it.")
    return start


def unfinished_json(text: str) -> str:
    """Return the text from its first bracket that is never closed, or "" if all are closed."""
    opened: list[int] = []
    at = 0
    while found := (_STRING_OR_BRACKET if opened else _OPENING_BRACKET).search(text, at):
        at = found.end()
        if found[0] in ("{", "["):
            opened.append(found.start())
        elif found[0] in ("}", "]"):
            opened.pop()
    return text[opened[0] :] if opened else ""


def _explain(error: str) -> str:
    """Turn llguidance's error into a message for the caller, without the lines of Lark that they never wrote."""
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


def _try_in_subprocess(source: str, field: str) -> None:
    """Compile a grammar in a subprocess, and raise InputError if that crashes or takes too long.

    llguidance recurses over a grammar, and a stack overflow (2,500 chained $refs will do) ends the whole process. Any
    other fault is left for the real compilation to report.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", _TRIAL_PROGRAM]
    try:
        ended = subprocess.run(
            command, input=source.encode(), capture_output=True, timeout=MAX_COMPILE_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            field, f"has a grammar that takes over {MAX_COMPILE_SECONDS} s to compile. Simplify it."
        ) from None
    except OSError as error:
        raise EngineError(f"A large grammar is tried in a new process, and none could be started: {error}.") from None
    if ended.returncode:
        raise InputError(field, "has a grammar too deep or too large to compile. Use fewer $refs or properties.")
