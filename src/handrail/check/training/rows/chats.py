"""Rows that are chats, to which the trainer applied a chat template."""

import re
from collections.abc import Sequence
from dataclasses import replace

from handrail.check.training.rows.encoder import QUESTION, REPLY, SEAM, TrainingEncoder, render
from handrail.check.training.rows.example import Example
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Message, Text, Tool, ToolUse
from handrail.core.prompt_template import INPUT
from handrail.data.sample import SampleRow
from handrail.outputs.call_grammar import common_prefix

_EMPTY_THOUGHT = re.compile(r"<think>\s*</think>")


def chat_example(encoder: TrainingEncoder, row: SampleRow) -> Example:
    """Return the row's last exchange, with the turns before it. Raise InputError if the row cannot be rendered."""
    if not row.messages:
        raise InputError("row", "is no chat, and has no text, prompt or input_ids.")
    trainer, turns = encoder.trainer, list(row.messages)
    if turns[0]["role"] != "system" and trainer.system_prompt:
        turns.insert(0, Message(role="system", content=trainer.system_prompt))
    while len(turns) > 2 and turns[-1]["role"] != "assistant" and any(it["role"] == "assistant" for it in turns):
        turns.pop()  # nothing is learnt from turns after the last reply
    answer = turns.pop() if turns[-1]["role"] == "assistant" else None
    system = turns[0]["content"] if turns and turns[0]["role"] == "system" else None
    if not (asked := turns[system is not None :]):
        raise InputError("row", "has no question.")
    arguments, question = trainer.template_arguments | row.template_arguments, _question(asked, row.tools)
    if (template := encoder.templates.for_prompt(question)) is None:
        raise InputError("row", "is a chat, and the model has no chat template. Set chat_template to training's.")

    def rendered(*last: Message) -> str:
        return render(template, [*turns, *last], row.tools, arguments)

    prompt = rendered()
    text = rendered(answer) if answer else prompt
    if not text.startswith(prompt):  # the template opens a reply otherwise than it shows a whole one
        prompt = common_prefix(text, rendered(Message(role="assistant", content=REPLY)).rpartition(REPLY)[0])
    ids, prompt_ids, is_approximate = encoder.encode_row(text, prompt), encoder.encode(prompt), False
    text, prompt = text.replace(SEAM, ""), prompt.replace(SEAM, "")
    if encoder.encode(prompt) != prompt_ids:  # the seams change the tokens, as SentencePiece adds a space at each
        spaced = encoder.text_of(prompt_ids)
        as_served = (encoder.encode(spaced), encoder.prefix_ids + encoder.encode(encoder.without_bos(spaced)))
        if isinstance(question, Text) and prompt_ids in as_served:
            text, prompt = spaced + text[len(prompt) :], spaced
        else:
            ids, prompt_ids, is_approximate = encoder.encode_row(text, prompt), encoder.encode(prompt), True
    return Example(
        row.number,
        question,
        prompt,
        answer["content"] if answer else "",
        ids,
        prompt_ids,
        system,
        arguments,
        _as_template(encoder, prompt, question.text) if isinstance(question, Text) else None,
        row.has_images,
        has_empty_thought=bool(_EMPTY_THOUGHT.match(text, len(prompt))),
        is_approximate=is_approximate,
    )


def with_inputs_as_questions(
    encoder: TrainingEncoder, rows: Sequence[SampleRow], examples: Sequence[Example]
) -> list[Example]:
    """Return the examples with only their column `input` as the question, if their `instruction` is always the same."""
    cells = {row.number: {name.strip().lower(): value for name, value in row.fields.items()} for row in rows}
    if len(cells) < 2 or len({str(each.get("instruction")) for each in cells.values()}) > 1:
        return list(examples)

    def shortened(example: Example) -> Example:
        text, question = cells[example.number].get("input"), example.question
        if not (text and isinstance(text, str) and isinstance(question, Text) and question.text.endswith(f"\n{text}")):
            return example
        template, instruction = _as_template(encoder, example.prompt, text), question.text.removesuffix(f"\n{text}")
        return replace(example, question=Text(text), template=template, instruction=instruction)

    return list(map(shortened, examples))


def _as_template(encoder: TrainingEncoder, prompt: str, question: str) -> str | None:
    """Return the `prompt_template` that makes this prompt of this question, or None."""
    before, found, after = prompt.rpartition(question.strip() or QUESTION)
    return encoder.without_bos(f"{before}{{{INPUT}}}{after}") if found else None


def _question(turns: Sequence[Message], tools: list[Json] | None) -> Text | Chat:
    if not tools and [turn["role"] for turn in turns] == ["user"]:
        return Text(turns[0]["content"])
    try:
        functions = [tool.get("function", tool) for tool in tools or ()]
        offered = tuple(Tool(each["name"], each.get("description"), each.get("parameters")) for each in functions)
    except (AttributeError, KeyError, TypeError):
        raise InputError("row", "has tools that are not a list of functions, each with a name.") from None
    return Chat(tuple(turns), ToolUse(offered) if offered else None)
