"""Settings that the training rows suggest, and those that would keep the model from writing their replies."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from handrail.check.training.rows import Example
from handrail.check.training.setting_text import as_toml
from handrail.core.engine_request import Constraint
from handrail.core.json_values import Json
from handrail.core.prompt import Text
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.outputs.call_grammar import common_prefix
from handrail.outputs.detokenizer import Vocabulary
from handrail.outputs.grammar import GrammarCompiler
from handrail.protocols.grammars import default_grammar

MIN_ROWS = 10  # fewer replies say too little about those to come
MAX_LABELS, MAX_LABEL_LENGTH = 50, 60
_MIN_INSTRUCTION = 20  # characters
_CHECKED_TOKENS = 32  # of each reply, against a grammar
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def suggestions(examples: Sequence[Example], settings: Settings) -> Iterator[str]:
    if len(examples) < MIN_ROWS:
        return
    replies = [example.reply for example in examples]
    if all(map(str.strip, replies)) and not (settings.grammar or settings.candidate_labels):
        if grammar := _json_grammar(replies):
            yield f"Every reply is a JSON object. To make sure of that, set {as_toml('grammar', grammar)}"
        elif labels := _labels(examples):
            yield (
                f"Every reply is one of {len(labels)} labels. To get a score for each and never another reply, set "
                f"{as_toml('candidate_labels', labels)}"
            )
        elif all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", reply) for reply in replies):
            grammar = {"type": "regex", "value": r"-?[0-9]+(\.[0-9]+)?"}
            yield f"Every reply is a number. To make sure of that, set {as_toml('grammar', grammar)}"
    if instruction := _shared_instruction(examples):
        yield f"Every question starts with {brief(instruction)}. Callers must send that too, as no setting adds it now."


def ruled_out_replies(
    examples: Sequence[Example], settings: Settings, vocabulary: Vocabulary, ends: frozenset[int], vocab_size: int
) -> Iterator[str]:
    """Yield a warning for each setting under which the model could not write many of the replies that it learnt."""
    allows: dict[str, Callable[[Example], bool]] = {}
    if labels := {label.strip() for label in settings.candidate_labels}:
        allows["candidate_labels"] = lambda example: example.reply.strip() in labels
    if stops := settings.sampling_defaults.get("stop"):
        allows["stop"] = lambda example: not any(stop in example.reply.strip() for stop in stops)
    if grammar := default_grammar(settings):
        start = GrammarCompiler(vocabulary.utf8, vocab_size, sorted(ends & set(range(vocab_size)))).compile(grammar)
        allows["grammar"] = lambda example: _follows(start.fork(), _first_tokens(example, vocabulary, ends))
    answered = [example for example in examples if example.reply]
    for name, is_allowed in allows.items():
        if 10 * len(refused := [each.reply for each in answered if not is_allowed(each)]) > len(answered):
            yield f"The setting {name} rules out {len(refused):,} of the training replies, such as {brief(refused[0])}."


def _first_tokens(example: Example, vocabulary: Vocabulary, ends: frozenset[int]) -> list[int]:
    """Return the start of a reply's tokens. A grammar applies only after a thought, so such a reply gives none."""
    tokens = takewhile(lambda token: token not in ends, example.ids[example.reply_start :][:_CHECKED_TOKENS])
    return [] if "</think>" in example.reply else [token for token in tokens if token not in vocabulary.special]


def _follows(constraint: Constraint, tokens: Sequence[int]) -> bool:
    for token in tokens:
        if constraint.finished:  # what is left may be the mark that ends the reply
            break
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return True


def _labels(examples: Sequence[Example]) -> list[str]:
    """Return the replies, if they are few and short and repeat so often that the sample is unlikely to lack one."""
    counts = Counter(_as_written_after_the_prompt(example) for example in examples)
    few = 1 < len(counts) <= MAX_LABELS and min(counts.values()) > 1 and len(examples) >= 3 * len(counts)
    return sorted(counts) if few and max(map(len, counts)) <= MAX_LABEL_LENGTH else []


def _as_written_after_the_prompt(example: Example) -> str:
    """Return the reply with a space that ends the prompt, if training made one token of it and the reply's start."""
    is_merged = example.prompt.endswith(" ") and example.reply_start < len(example.prompt_ids)
    return (" " if is_merged else "") + example.reply.rstrip()


def _json_grammar(replies: Sequence[str]) -> Json | None:
    """Return a schema if the replies are objects with the same keys in one order, or else a grammar for any object."""
    objects = list(map(_parsed, replies))
    if not all(isinstance(each, dict) for each in objects):
        return None
    if not (keys := list(objects[0])) or any(list(each) != keys for each in objects):
        return {"type": "json_object"}
    properties = {key: _schema_of([each[key] for each in objects]) for key in keys}
    return {"type": "json_schema", "value": {"type": "object", "properties": properties, "required": keys}}


def _schema_of(values: Sequence[Any]) -> Json:
    types = sorted({_JSON_TYPES.get(type(value), "null") for value in values})
    return {"type": types[0] if len(types) == 1 else types}


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _shared_instruction(examples: Sequence[Example]) -> str:
    """Return the sentence or line that all the questions start with, if there is one."""
    questions = [example.question.text for example in examples if isinstance(example.question, Text)]
    if len(set(questions)) < MIN_ROWS:
        return ""
    found = re.match(r".*[\n:.]", common_prefix(min(questions), max(questions)), re.DOTALL)
    return found[0] if found and len(found[0]) >= _MIN_INSTRUCTION else ""
