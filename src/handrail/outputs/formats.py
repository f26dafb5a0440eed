"""A request's output format: the grammar that its reply must follow, and the matching way to parse that reply."""

import re
from dataclasses import replace

from handrail.core.errors import InputError
from handrail.core.output_format import OutputFormat, Region
from handrail.core.prompt import Chat, ToolUse
from handrail.core.request import Grammar, Request
from handrail.outputs.call_grammar import call_rules, lark_opening
from handrail.outputs.grammar import lark_literal, lark_rule
from handrail.outputs.parser_config import ParserConfig
from handrail.outputs.regions import spelling
from handrail.outputs.response_parser import ResponseParser


def resolve_output_format(request: Request, prompt_text: str, config: ParserConfig) -> OutputFormat:
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    use = chat.tool_use if chat and chat.tool_use and chat.tool_use.choice != "none" else None
    begun = _assistant_prefill(request)
    regions = config.regions if request.split_reasoning else ()
    opened = _opened_thought(regions, begun, prompt_text)
    format = OutputFormat(
        # If the template trimmed the turn, the caller already has the space that the model is about to write.
        continued=bool(begun) and not opened and prompt_text.endswith(begun[-1]),
        regions=regions,
        opened=opened,
        tool_use=use,
    )
    if _needs_grammar(request):
        closed = begun or any(_ends_with(prompt_text, region.close) for region in config.thoughts)
        thought = opened or (config.thoughts[0] if regions and config.thoughts and not closed else None)
        answer_start = config.answer_start if regions and not (chat and chat.is_continued) else ""
        format = _with_grammar(format, request, config, thought, answer_start)
        return _after_prefill(format, begun, config) if begun and request.grammar and not opened else format
    if use:
        return replace(format, regions=(*config.calls, *regions), markup=config.markup)
    return replace(format, markup=config.chat_markup if regions else config.thought_markup)


def answer_in(text: str, request: Request, prompt_text: str, regions: tuple[Region, ...], cut_off: bool) -> str:
    """Return the part of a reply's text that a chat route gives as the answer, which leaves out any thought.

    `regions` are those of a chat without tools. `cut_off` says that the token limit ended the reply.
    """
    if request.split_reasoning or _needs_grammar(request):
        return text
    opened = _opened_thought(regions, _assistant_prefill(request), prompt_text)
    parser = ResponseParser(OutputFormat(regions=regions, opened=opened))
    answer = "".join(part for part in (*parser.push(text), *parser.finish(cut_off)) if isinstance(part, str))
    return answer.strip() if answer != text else text


def _needs_grammar(request: Request) -> bool:
    use = request.prompt.tool_use if isinstance(request.prompt, Chat) else None
    return request.grammar is not None or (use is not None and use.choice == "required")


def _assistant_prefill(request: Request) -> str:
    """Return the text of the final assistant turn that the reply continues, or "" if there is none."""
    chat = request.prompt
    return chat.messages[-1]["content"] if isinstance(chat, Chat) and chat.is_continued else ""


def _opened_thought(regions: tuple[Region, ...], begun: str, prompt_text: str) -> Region | None:
    for region in (region for region in regions if region.kind == "reasoning"):
        open, close = spelling(region.open).strip(), spelling(region.close).strip()
        if open and begun.lstrip().startswith(open):
            return region if close not in begun else None
        # Without a mark that opens it, a thought starts every reply.
        if _ends_with(prompt_text, region.open) or not (region.open or begun or _ends_with(prompt_text, region.close)):
            return region
    return None


def _ends_with(text: str, pattern: str) -> bool:
    mark = spelling(pattern).strip()
    return bool(mark) and text[-200:].rstrip().endswith(mark)


def _with_grammar(
    format: OutputFormat, request: Request, config: ParserConfig, thought: Region | None, answer_start: str
) -> OutputFormat:
    answer, use = request.grammar, format.tool_use
    exact = answer is not None and _is_exact(answer)
    thought = thought if thought and spelling(thought.close) and (format.opened or spelling(thought.open)) else None
    marks = [region for region in format.regions if region.kind == "mark"] if answer_start else []
    rules, calls = _call_format(use, answer, config) if use else ("", ())
    rules += lark_rule("answer", answer) if answer else ""
    bodies = [f"{lark_literal(answer_start)} answer" if answer else "", "calls" if use else ""]
    body = f"({' | '.join(filter(None, bodies))})"
    # After a template, a SentencePiece model starts its first word with a space. Allow that if it will be stripped.
    start = f'" "? {body}' if request.strip and not exact and not format.continued else body
    # A model that was trained without thoughts answers at once, even if the prompt has opened one.
    openings = _answer_openings(answer, use, config) if format.opened and not _assistant_prefill(request) else ()
    if thought:
        rules += _thought_rule(spelling(thought.close), openings)
        # In formats where each part of a reply is its own message, a mark may come between the thought and the answer.
        between = " | ".join(filter(None, (lark_literal(spelling(mark.open)) for mark in marks)))
        rest = f"thought {between and f'({between})?'} /\\n{{1,2}}/? {body}"
        opening = lark_opening(config.thought_lead + spelling(thought.open))
        start = rest if format.opened else f"{start} | {opening} {rest}"
        if openings:
            start += f" | /[ \\n]{{1,2}}/? {body}"
    return replace(
        format,
        grammar=Grammar("lark", f"start: {start}\n{rules}", answer.field if answer else "tools"),
        exact=exact,
        regions=(*calls, *([thought] if thought else ()), *marks),
        opened=format.opened and thought,
        answer_openings=openings,
        markup=config.markup,  # the grammar treats all of these tokens as text
    )


def _answer_openings(answer: Grammar | None, use: ToolUse | None, config: ParserConfig) -> tuple[str, ...]:
    """Return the texts with which an answer or a call starts, or none if a thought might start the same way."""
    openings = [config.call_spelling.start.strip()] if use else []
    if answer:
        kind = answer.value.get("type", "object") if answer.kind == "json_schema" else answer.kind
        openings.append("{" if kind in ("object", "json_object") else "[" if kind == "array" else "")
    return tuple(openings) if all(openings) else ()


def _thought_rule(close: str, answer_openings: tuple[str, ...]) -> str:
    """Return Lark for any text up to the mark that closes a thought, unless that text starts as an answer does."""
    text = f"/(?s:.*)/ {lark_literal(close)}"
    if answer_openings:
        text = f"({text}) & ~(/\\s*/ ({' | '.join(map(lark_literal, answer_openings))}) /(?s:.*)/)"
    return f"thought[lazy]: THOUGHT\nTHOUGHT: {text}\n"


def _after_prefill(format: OutputFormat, begun: str, config: ParserConfig) -> OutputFormat:
    """Set the grammar's prefix to the answer that the caller's final assistant turn began, after any thought in it."""
    for close in filter(None, (spelling(region.close) for region in config.thoughts)):
        _, found, after = begun.partition(close)
        begun = after.lstrip("\n") if found else begun
    # If the template trimmed the turn, the model writes the whitespace again, and it is stripped from the reply.
    prefix = begun if format.continued or format.exact else begun.rstrip()
    return replace(format, grammar=format.grammar and replace(format.grammar, prefix=prefix))


def _call_format(use: ToolUse, answer: Grammar | None, config: ParserConfig) -> tuple[str, tuple[Region, ...]]:
    """Return the Lark rules for tool calls, and the regions that parse the calls which those rules allow."""
    rules, spelt = call_rules(use, config.call_spelling)
    if answer and (use.choice == "required" or not re.match(r'[^"]*\w', spelt.start)):
        why = "a required tool call" if use.choice == "required" else "tools, as this model's calls have no mark"
        raise InputError(answer.field, f"cannot be combined with {why}. Send one of them.")
    if isinstance(spelt.arguments, str):
        return rules, (spelt.region(use.tools),)
    # With an answer's grammar, leave out the call formats that have no mark, since an answer could look like one.
    return rules, tuple(region for region in config.calls if not (answer and region.leading))


def _is_exact(grammar: Grammar) -> bool:
    return grammar.kind == "regex" or (grammar.kind == "choice" and any(one != one.strip() for one in grammar.value))
