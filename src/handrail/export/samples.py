"""The chats on which an export is checked, and the comparison of their prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handrail.core.errors import ExportError, InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Message
from handrail.data.sample import read_sample
from handrail.export.report import ExportReport
from handrail.export.served import ServedModel

MAX_ROWS = 32
_QUESTIONS = (
    "What is the capital of France?",
    "I'd like to move my booking from 11:15 on 3 May to 2026-06-12. It's for 4 people.",
    'Write a Python function that returns {"ok": true}.\n\n    Keep it short.',
    "Translate into English: ¿Dónde está la estación? 駅はどこですか",
)
_SHOWN_TOKENS = 6


@dataclass(frozen=True, slots=True)
class Sample:
    """A chat that ends before a reply, and the ids of the prompt that Handrail makes of it."""

    messages: tuple[Message, ...]
    ids: tuple[int, ...]

    @property
    def as_json(self) -> list[Json]:
        return [dict(message) for message in self.messages]


def turns(*texts: str, system: str | None = None) -> tuple[Message, ...]:
    """Return a chat in which the user and the assistant take turns."""
    chat = [Message(role="assistant" if at % 2 else "user", content=text) for at, text in enumerate(texts)]
    return (Message(role="system", content=system), *chat) if system else tuple(chat)


def general_samples(served: ServedModel) -> list[Sample]:
    """Return some single questions, a longer chat, and a chat that brings its own system message."""
    chats = [turns(question) for question in _QUESTIONS]
    chats += [turns("Name a colour.", "Blue.", "And another?"), turns("Say hello.", system="You are brief.")]
    return _samples(served, chats if served.prompter.has_chat_template else chats[: len(_QUESTIONS)])


def data_samples(served: ServedModel, data: str, report: ExportReport) -> list[Sample]:
    """Return the prompts of some rows of a data set. Rows with images or tools are passed over."""
    chats = []
    for row in read_sample(data, MAX_ROWS).rows:
        messages = list(row.messages or ())
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if messages and not (row.has_images or row.tools) and all(len(message) == 2 for message in messages):
            chats.append(tuple(messages))
    if not (samples := _samples(served, chats)):
        raise ExportError(
            f"{data} has no row with a prompt of plain text that fits the model. Give rows with messages, or with a "
            "prompt and a completion, or leave out --data."
        )
    systems = {chat[0]["content"] if chat[0]["role"] == "system" else None for chat in chats}
    is_shared = len(systems) == 1 and None not in systems and len(chats[0]) > 1
    if is_shared and not any(each.ids == samples[0].ids for each in _samples(served, [samples[0].messages[1:]])):
        report.warnings.append(
            f"The rows all have the system prompt {systems.pop()!r}, and a chat without one does not get it. Give it "
            "to --system-prompt so that it travels."
        )
    return samples


def _samples(served: ServedModel, chats: Sequence[tuple[Message, ...]]) -> list[Sample]:
    samples = []
    for chat in chats:
        try:
            ids = served.prompt(chat).ids
        except InputError:  # for example, prompt_template has fields that this chat lacks
            continue
        if len(ids) < served.checkpoint.context_length - 1:
            samples.append(Sample(chat, ids))
    return samples


def compare_prompts(
    served: ServedModel,
    samples: Sequence[Sample],
    reader: str,
    encode: Callable[[Sample], Sequence[int]],
    report: ExportReport,
) -> None:
    """Report whether `encode`, which stands for the program that `reader` names, gives each sample Handrail's ids."""
    differences = [found for sample in samples if (found := _difference(served, sample, encode))]
    if differences:
        report.mismatches.append(
            f"{reader} gives {len(differences)} of {len(samples)} chats another prompt than Handrail does. "
            f"{differences[0]} docs/export.md in Handrail's repo lists the causes, and what to do."
        )
    elif samples:
        report.checked.append(f"{reader} gives all {len(samples)} chats the same prompt ids as Handrail.")


def _difference(served: ServedModel, sample: Sample, encode: Callable[[Sample], Sequence[int]]) -> str | None:
    try:
        theirs = tuple(encode(sample))
    except Exception as error:  # a template is the model's own code
        return f"The first fails with {type(error).__name__}: {str(error).rstrip('.')}."
    if theirs == sample.ids:
        return None
    pairs = zip(theirs, sample.ids, strict=False)
    at = next((at for at, (one, other) in enumerate(pairs) if one != other), min(len(theirs), len(sample.ids)))
    name = served.checkpoint.tokenizer.convert_ids_to_tokens
    got, wanted = ([name(token) for token in ids[at : at + _SHOWN_TOKENS]] for ids in (theirs, sample.ids))
    return f"From token {at + 1}, the first has {got} in place of {wanted}."
