"""A request's output format: the grammar that its reply must follow, and how that is parsed. The two have to agree."""

import json
from dataclasses import dataclass, replace
from typing import Literal

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Tool, ToolUse
from handrail.core.request import Grammar, OutputFormat, Request, ToolCallFormat
from handrail.outputs.grammar import lark_literal, lark_rule
from handrail.outputs.parsers import THINK_END, THINK_START
from handrail.outputs.tool_parser import FORMATS, HERMES

# Tokens that the model writes to give its reply a structure. Some tokenizers flag them special.
_REASONING_MARKUP = frozenset({THINK_START, THINK_END})
_TOOL_MARKUP = frozenset({*(format.marker for format in FORMATS), HERMES.end.strip()})
MARKUP = _REASONING_MARKUP | _TOOL_MARKUP

# A schema with none of these asks for no arguments.
_ARGUMENT_KEYWORDS = (
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
    "enum",
    "const",
)


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """What a model's template shows of its replies."""

    tool_call_format: ToolCallFormat = HERMES
    reasoning: bool = False
    parallel_tool_calls: bool = False  # a model that never learnt to make several calls repeats its first without end


def markup_tokens(output_format: OutputFormat) -> frozenset[str]:
    """The special tokens that count as text in a reply. A grammar counts on all of them doing so."""
    if output_format.grammar:
        return MARKUP
    markup = _REASONING_MARKUP if output_format.reasoning else frozenset()
    return markup | _TOOL_MARKUP if output_format.tool_use else markup


def resolve_output_format(request: Request, prompt_text: str, config: ParserConfig) -> OutputFormat:
    use = request.prompt.tool_use if isinstance(request.prompt, Chat) else None
    use = use if use and use.choice != "none" else None
    reasoning: Literal["possible", "opened"] | None = None
    if request.split_reasoning:
        reasoning = "opened" if _opens_reasoning(request, prompt_text) else "possible"
    answer = request.grammar
    if answer is None and not (use and use.choice == "required"):
        return OutputFormat(reasoning=reasoning, tool_use=use)
    if answer and use and (use.choice == "required" or not config.tool_call_format.start):
        why = "a required tool call" if use.choice == "required" else "tools on this model, whose calls are bare JSON"
        raise InputError(answer.field, f"cannot be combined with {why}. Send one of them.")
    if reasoning == "possible" and (not config.reasoning or prompt_text.rstrip().endswith(THINK_END)):
        reasoning = None
    use = replace(use, parallel=False) if use and not config.parallel_tool_calls else use
    exact = answer is not None and _is_exact(answer)
    # After a template, a SentencePiece model starts every word with a space. It may, where that is stripped again.
    source = _lark_source(answer, use, config.tool_call_format, reasoning, spaced=request.strip and not exact)
    grammar = Grammar("lark", source, answer.field if answer else "tools")
    return OutputFormat(grammar, exact, reasoning, use, tool_call_format=config.tool_call_format if use else None)


def _opens_reasoning(request: Request, prompt_text: str) -> bool:
    if isinstance(request.prompt, Chat) and request.prompt.is_continued:
        begun = request.prompt.messages[-1]["content"]
        if begun.lstrip().startswith(THINK_START):
            return THINK_END not in begun
    return prompt_text[-100:].rstrip().endswith(THINK_START)


def _is_exact(grammar: Grammar) -> bool:
    return grammar.kind == "regex" or (grammar.kind == "choice" and any(one != one.strip() for one in grammar.value))


def _lark_source(
    answer: Grammar | None, use: ToolUse | None, calls: ToolCallFormat, reasoning: str | None, spaced: bool
) -> str:
    bodies = {"answer": lark_rule("answer", answer) if answer else "", "calls": _call_rules(use, calls) if use else ""}
    body = f"({' | '.join(name for name, lines in bodies.items() if lines)})"
    plain = f'" "? {body}' if spaced else body
    thought = f"thought /\\n{{1,2}}/? {body}"
    start = {None: plain, "opened": thought, "possible": f'{plain} | "{THINK_START}" {thought}'}[reasoning]
    lazy = f'thought[lazy]: /(?s:.*)/ "{THINK_END}"\n' if reasoning else ""
    return f"start: {start}\n{lazy}{''.join(bodies.values())}"


def _call_rules(use: ToolUse, format: ToolCallFormat) -> str:
    """Lines that define the rule `calls`. A tool chosen by name is called once."""
    tools = [tool for tool in use.tools if use.only in (None, tool.name)]
    more = f"({lark_literal(format.link)} call)*" if use.parallel and use.only is None else ""
    options = (f'{lark_literal(_call_head(tool, format))} arguments_{at} "}}"' for at, tool in enumerate(tools))
    lines = f"calls: {lark_literal(format.start)} call {more} {lark_literal(format.end)}\ncall: {' | '.join(options)}\n"
    # Each schema is compiled on its own, so that its $refs keep their meaning.
    return lines + "".join(_arguments_rule(f"arguments_{at}", tool) for at, tool in enumerate(tools))


def _call_head(tool: Tool, format: ToolCallFormat) -> str:
    return f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{format.arguments_key}": '


def _arguments_rule(name: str, tool: Tool) -> str:
    schema = {**(tool.parameters or {}), "type": "object"}
    if not any(schema.get(keyword) not in (None, False, [], {}) for keyword in _ARGUMENT_KEYWORDS):
        return f'{name}: "{{}}"\n'
    return lark_rule(name, Grammar("json_schema", schema, "tools"))
