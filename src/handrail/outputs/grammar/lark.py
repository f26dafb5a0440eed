"""Each kind of grammar as an expression in llguidance's Lark, so that they can be combined."""

import json

from llguidance import regex_to_lark

from handrail.core.errors import InputError
from handrail.core.request import Grammar
from handrail.outputs.grammar.schemas import for_llguidance


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def rule(name: str, grammar: Grammar) -> str:
    """Lines that define the rule `name`."""
    if grammar.kind == "regex":
        if (len(grammar.value) - len(grammar.value.rstrip("\\"))) % 2:  # llguidance would drop it
            raise InputError(grammar.field, "has a pattern that ends in a lone backslash. Double it, or remove it.")
        return f"{name}: /{regex_to_lark(grammar.value, 'd')}/\n"
    if grammar.kind == "choice":  # as one terminal, since a rule's alternatives are limited in number
        return f"{name}: {name.upper()}\n{name.upper()}: {' | '.join(map(literal, grammar.value))}\n"
    schema = {"type": "object"} if grammar.kind == "json_object" else grammar.value
    return f"{name}: %json {json.dumps(for_llguidance(schema, grammar.field), separators=(',', ':'))}\n"
