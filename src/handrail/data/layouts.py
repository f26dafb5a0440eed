"""The layouts of data sets: which columns hold a row's question, and which its answer.

To add a layout, add an entry to `LAYOUTS`. A row has the first layout that its columns fit.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NoReturn

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.validation import brief
from handrail.data.capture_rows import CORRECTION, REQUEST
from handrail.data.chats import chat_in_cell, history_turns, is_chat, role_of
from handrail.data.formatted import split_text
from handrail.data.markup import Markup
from handrail.data.rows import parse_value


class Cells(dict[str, Any]):
    """A row's filled cells, by the folded names of their columns. Asking for another is the row's fault."""

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(name, "is missing or empty in this row. Give it a prompt.")


@dataclass(frozen=True, slots=True)
class Question:
    """What a layout has read from a row."""

    prompt: Any  # a string or a chat
    columns: tuple[str, ...]  # the columns that it was made from, which are not copied to the output
    answer: str | None = None  # the answer, if it was cut off the prompt
    is_formatted: bool = False  # the string has its markup already, so it goes through no template
    extras: Json = field(default_factory=dict)  # cells that the layout keeps elsewhere than in a column, like `tools`
    instruction: str = ""  # see `Row`


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    prompts: tuple[str, ...]  # the names that the question's column may have
    answers: tuple[str, ...] = ()  # the names that the answer's column may have
    # Returns None, like a layout without it, if the prompt's column holds the prompt as a request would.
    read: Callable[[str, Cells, Sequence[Markup]], Question | None] | None = None
    needs_answer: bool = False  # the question's name is too common to go by alone
    unless: tuple[str, ...] = ()  # columns that the question could not do without, and that this layout would leave out
    is_plain_text: bool = False  # trainers join a string prompt and its answer without a chat template

    def fits(self, names: Collection[str]) -> bool:
        """Return whether a row with these folded column names has this layout."""
        has_answer = not self.needs_answer or any(name in names for name in self.answers)
        return has_answer and any(name in names for name in self.prompts) and not any(n in names for n in self.unless)


def _chat(column: str, cells: Cells, _: Sequence[Markup]) -> Question:
    chat = parse_value(cells[column], column) if isinstance(cells[column], str) else cells[column]
    if not isinstance(chat, list):
        raise InputError(column, f"should be a list of turns; got {brief(chat)}.")
    return Question(chat, (column,))


def _with_history(question: Any, columns: tuple[str, ...], cells: Cells) -> Question:
    if not isinstance(question, str):
        raise InputError(columns[0], f"should be text; got {brief(question)}.")
    earlier = history_turns(cells["history"], "history") if "history" in cells else []
    return Question([*earlier, {"role": "user", "content": question}] if earlier else question, (*columns, "history"))


def _question(column: str, cells: Cells, _: Sequence[Markup]) -> Question:
    if is_chat(chat := chat_in_cell(cells[column], column)):
        return Question(chat, (column,))
    return _with_history(cells[column], (column,), cells)


def _input(column: str, cells: Cells, _: Sequence[Markup]) -> Question:
    """Read `input`, which a request may have in place of `inputs`."""
    return Question(cells[column], (column,))


def _prompt_with_history(column: str, cells: Cells, markups: Sequence[Markup]) -> Question | None:
    return _question(column, cells, markups) if isinstance(cells.get("history"), list) else None


def _alpaca(column: str, cells: Cells, _: Sequence[Markup]) -> Question:
    """Join the instruction and its input with a line break, as LLaMA-Factory and ms-swift do."""
    parts = [cells[name] for name in ("instruction", "input", "context") if name in cells] or [cells[column]]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise InputError(column, f"and its input should be text; got {brief(parts)}. Give --template TEXT.")
    question = _with_history("\n".join(map(str, parts)), ("instruction", "input", "context"), cells)
    has_both = "instruction" in cells and "input" in cells and isinstance(question.prompt, str)
    return replace(question, instruction=f"{parts[0]}\n") if has_both else question


def _pair(column: str, cells: Cells, _: Sequence[Markup]) -> Question | None:
    """Read a preference pair whose `chosen` may hold the question too. A prompt that is a chat wins, as in TRL."""
    chosen, rejected = chat_in_cell(cells.get("chosen"), "chosen"), cells.get("rejected")
    if is_chat(chat_in_cell(cells.get("prompt"), "prompt")):
        return None
    if isinstance(chosen, list) and any(role_of(turn) in ("user", "human") for turn in chosen):
        return Question(chosen, (column,))
    if column == "prompt":
        return None
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(chosen, rejected, strict=False)))
        if prompt := shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]:
            return Question(prompt, (column,), chosen[len(prompt) :], is_formatted=True)
    raise InputError("chosen", "and rejected do not start with the same question. Give the row a prompt.")


def _openai_pair(column: str, cells: Cells, _: Sequence[Markup]) -> Question:
    request = parse_value(cells[column], column) if isinstance(cells[column], str) else cells[column]
    if not (isinstance(request, dict) and isinstance(request.get("messages"), list)):
        raise InputError(column, f"should be an object with messages; got {brief(request)}.")
    return Question(request["messages"], (column,), extras=request)


def _text(column: str, cells: Cells, markups: Sequence[Markup]) -> Question:
    if not markups:
        return Question(cells[column], (column,))
    if not (isinstance(cells[column], str) and (found := split_text(cells[column], markups))):
        raise InputError(column, f"lacks the markup of the other rows, which is {brief(markups[0].template)}.")
    return Question(found.prompt, (column,), found.reply.removeprefix(" "), is_formatted=True)


_REPLIES = ("completion", "chosen", "response", "output", "answer", "solution")
_NOT_ALONE = ("context", "passage", "choices", "options")
CAPTURES = Layout("captures", (REQUEST,), (CORRECTION,))
OPENAI_BATCH = Layout("OpenAI Batch", ("body",), ("custom_id",), needs_answer=True)
COMPLETION = Layout("prompt and completion", ("prompt",), ("completion",), needs_answer=True, is_plain_text=True)
TEXT = Layout("text", ("text",), read=_text, is_plain_text=True)
LAYOUTS = (
    CAPTURES,
    Layout("messages", ("messages",), _REPLIES),
    Layout("inputs", ("inputs",), _REPLIES),
    COMPLETION,
    Layout("preference pairs", ("prompt",), ("chosen",), _pair, needs_answer=True, is_plain_text=True),
    Layout("prompt and response", ("prompt",), _REPLIES, _prompt_with_history, needs_answer=True),
    Layout("prompt", ("prompt",), is_plain_text=True),
    OPENAI_BATCH,
    Layout("ShareGPT", ("conversations", "conversation"), ("chosen",), _chat),
    Layout("Alpaca", ("instruction",), _REPLIES, _alpaca),
    Layout("OpenAI preference pairs", ("input",), ("preferred_output",), _openai_pair, needs_answer=True),
    Layout("query and response", ("query",), _REPLIES, _question, unless=(*_NOT_ALONE, "question")),
    Layout("question and answer", ("question", "problem", "input"), _REPLIES, _question, True, _NOT_ALONE),
    Layout("preference pairs", ("chosen",), read=_pair, is_plain_text=True),
    TEXT,
    Layout("input", ("input",), read=_input, unless=_NOT_ALONE),
)


def find_layout(names: Collection[str]) -> Layout | None:
    return next((layout for layout in LAYOUTS if layout.fits(names)), None)
