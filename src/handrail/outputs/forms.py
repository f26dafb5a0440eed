"""The form of a reply: the grammar that it must follow, and how it is to be read. The two have to agree."""

from dataclasses import dataclass, replace
from typing import Literal

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, ToolUse
from handrail.core.request import Grammar, OutputFormat, Request, ToolCallFormat
from handrail.outputs.grammar.lark import rule
from handrail.outputs.reasoning import CLOSE, OPEN
from handrail.outputs.tools import FORMATS, HERMES
from handrail.outputs.tools.rules import call_rules

# Tokens that the model writes to give its reply a structure. Some tokenizers flag them special.
THINK_MARKUP = frozenset({OPEN, CLOSE})
CALL_MARKUP = frozenset({*(format.marker for format in FORMATS), HERMES.end.strip()})
MARKUP = THINK_MARKUP | CALL_MARKUP


@dataclass(frozen=True, slots=True)
class Habits:
    """What a model's template shows of its replies."""

    calls: ToolCallFormat = HERMES
    thinks: bool = False
    parallel: bool = False  # a model that never learnt to make several calls repeats its first without end


def markup_of(form: OutputFormat) -> frozenset[str]:
    """The special tokens that count as text in a reply. A grammar counts on all of them doing so."""
    if form.grammar:
        return MARKUP
    return frozenset().union(THINK_MARKUP if form.reasoning else (), CALL_MARKUP if form.tool_use else ())


def form_of(query: Request, prompt_text: str, habits: Habits) -> OutputFormat:
    use = query.prompt.tool_use if isinstance(query.prompt, Chat) else None
    use = use if use and use.choice != "none" else None
    reasoning: Literal["possible", "opened"] | None = None
    if query.split_reasoning:
        reasoning = "opened" if _opens_reasoning(query, prompt_text) else "possible"
    answer = query.grammar
    if answer is None and not (use and use.choice == "required"):
        return OutputFormat(None, False, reasoning, use)
    if answer and use and (use.choice == "required" or not habits.calls.start):
        why = "a required tool call" if use.choice == "required" else "tools on this model, whose calls are bare JSON"
        raise InputError(answer.field, f"cannot be combined with {why}. Send one of them.")
    if reasoning == "possible" and (not habits.thinks or prompt_text.rstrip().endswith(CLOSE)):
        reasoning = None
    use = replace(use, parallel=False) if use and not habits.parallel else use
    exact = answer is not None and _is_exact(answer)
    # After a template, a SentencePiece model starts every word with a space. It may, where that is stripped again.
    source = _source(answer, use, habits.calls, reasoning, spaced=query.strip and not exact)
    grammar = Grammar("lark", source, answer.field if answer else "tools")
    return OutputFormat(grammar, exact, reasoning, use, habits.calls if use else None)


def _opens_reasoning(query: Request, prompt_text: str) -> bool:
    if isinstance(query.prompt, Chat) and query.prompt.is_continued:
        begun = query.prompt.messages[-1]["content"]
        if begun.lstrip().startswith(OPEN):
            return CLOSE not in begun
    return prompt_text[-100:].rstrip().endswith(OPEN)


def _is_exact(grammar: Grammar) -> bool:
    return grammar.kind == "regex" or (grammar.kind == "choice" and any(one != one.strip() for one in grammar.value))


def _source(
    answer: Grammar | None, use: ToolUse | None, calls: ToolCallFormat, reasoning: str | None, spaced: bool
) -> str:
    bodies = {"answer": rule("answer", answer) if answer else "", "calls": call_rules(use, calls) if use else ""}
    body = f"({' | '.join(name for name, lines in bodies.items() if lines)})"
    plain = f'" "? {body}' if spaced else body
    thought = f"thought /\\n{{1,2}}/? {body}"
    start = {None: plain, "opened": thought, "possible": f'{plain} | "{OPEN}" {thought}'}[reasoning]
    lazy = f'thought[lazy]: /(?s:.*)/ "{CLOSE}"\n' if reasoning else ""
    return f"start: {start}\n{lazy}{''.join(bodies.values())}"
