"""Says in words how the prompts of training differ from those that callers get."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from handrail.check.training.comparison import Trial
from handrail.check.training.rows import Example
from handrail.check.training.suggestions import MIN_ROWS
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Message, Text
from handrail.core.prompt_template import INPUT
from handrail.core.sequences import common_length
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.data.markup import end_mark
from handrail.outputs.detokenizer import Vocabulary
from handrail.prompts.prompter import Prompter

_SHOWN_TOKENS = 12
_END_OF_TURN = re.compile(r"<\|\w+\|>|<end_of_turn>|</s>")  # another model's token, and no part of a reply


@dataclass
class DataReport:
    """What `check --data` found. `check --json` has it under `data`."""

    path: str
    layout: str
    trainer: str | None
    rows: int  # that were compared
    matching: int  # rows whose question gets the token ids of training
    mismatches: list[str] = field(default_factory=list)
    first_difference: Json | None = None
    fix: Json = field(default_factory=dict)  # the settings that mend it; None stands for one to remove
    unmended: list[str] = field(default_factory=list)  # the mismatches that no setting mends
    warnings: list[str] = field(default_factory=list)
    suggestions: list[str] = field(default_factory=list)
    loss: Json | None = None

    @property
    def fault(self) -> str | None:
        if not self.mismatches:
            return None
        fix = " Make the changes above in handrail.toml, or run `handrail bundle` with the same --data."
        return "Callers would not get the model as it was trained." + (fix if self.fix else "")


def first_difference(examples: Sequence[Example], served: Trial, vocabulary: Vocabulary) -> Json | None:
    """Describe where the first row that does not match parts from its served prompt, with the tokens from there on."""
    if all(served.matches):
        return None
    at = served.matches.index(False)
    example, prompt = examples[at], served.prompts[at]
    ids = () if isinstance(prompt, InputError) else prompt.ids
    start = common_length(example.ids, ids)
    trained = example.ids[start : max(example.reply_start, start + 1)]

    def shown(tokens: Sequence[int]) -> str:
        return vocabulary.decode(tokens[:_SHOWN_TOKENS]) + ("…" if len(tokens) > _SHOWN_TOKENS else "")

    return {
        "row": example.number,
        "token": start,
        "before": ("…" if start > _SHOWN_TOKENS else "") + vocabulary.decode(ids[:start][-_SHOWN_TOKENS:]),
        "trained": shown(trained),
        "served": shown(ids[start:]),
        "trained_ids": list(trained[:_SHOWN_TOKENS]),
        "served_ids": list(ids[start:][:_SHOWN_TOKENS]),
        "error": str(prompt) if isinstance(prompt, InputError) else None,
    }


def lesser_differences(examples: Sequence[Example], served: Trial, prompter: Prompter) -> Iterator[str]:
    """Yield warnings about the callers who get another prompt, although most get that of training."""
    yield from _other_rows(examples, served, prompter.uses_prompt_template(Text("")))
    if prompter.skips_prompt_template(Chat((Message(role="user", content=""),))):
        yield "A chat skips prompt_template, and so gets another prompt than a string does. Set wrap_chats = true."


def doubts_about_fix(examples: Sequence[Example], fix: Trial) -> Iterator[str]:
    yield from _other_rows(examples, fix, bool(fix.changes.get("prompt_template")))
    if len(examples) < MIN_ROWS and (fix.changes.get("system_prompt") or fix.changes.get("prompt_template")):
        yield (
            f"So few rows ({len(examples)}) may share text by chance, and every caller would then get it. Read the "
            "setting, or give more rows."
        )


def _other_rows(examples: Sequence[Example], trial: Trial, has_prompt_template: bool) -> Iterator[str]:
    if others := len(examples) - trial.score:
        yield f"{others:,} of the rows had another prompt than most. Their callers must send what differs themselves."
    if has_prompt_template and any(example.has_more_turns for example in examples):
        yield (
            "Some rows have several turns, and only the first was compared. prompt_template is repeated for each "
            "turn of a chat, so set chat_template instead if your callers send longer chats."
        )


def causes(changes: Json, settings: Settings, example: Example, has_template: bool) -> Iterator[str]:
    """Yield the cause behind each change. `example` is a row that the changes mend.

    `has_template` says whether the model is served with a chat template.
    """
    if changes.get("prompt_template"):
        trained = "no template" if changes["prompt_template"] == f"{{{INPUT}}}" else "a text template of its own"
        served = (
            "another prompt_template" if settings.prompt_template else "the chat template" if has_template else "none"
        )
        if has_template and not settings.prompt_template and example.instruction:
            yield f"Every row has the instruction {brief(example.instruction)}, and callers get none."
        else:
            yield f"Training used {trained}, and callers get {served}."
        if isinstance(example.question, Text) and example.question.fields:
            fields = ", ".join(example.question.fields)
            yield f"That template has several fields, which callers must send as an object: {fields}."
        changes = {name: changes[name] for name in changes.keys() & {"bos_tokens"}}
    if changes.get("chat_template"):
        yield "The trainer used another chat template than the one that callers get."
    elif skipping := sorted(changes.keys() & {"prompt_template", "chat_template", "prompt_format"}):
        yield f"Training used the model's own chat template, and {' and '.join(skipping)} replaces it."
    if "system_prompt" in changes:
        had = f"the system prompt {brief(example.system_prompt)}" if example.system_prompt else "no system prompt"
        get = brief(settings.system_prompt) if settings.system_prompt else "none of yours"
        yield f"Training had {had}, and callers get {get}."
    if (arguments := changes.get("chat_template_kwargs")) is not None:
        names = sorted(arguments.keys() | settings.chat_template_kwargs.keys())
        about = "Thinking is" if any("think" in name or "reason" in name for name in names) else "The template is"
        yield f"{about} set otherwise for callers than it was in training, through {', '.join(names)}."
    if "bos_tokens" in changes:
        yield "Callers' prompts start with another number of BOS tokens than those of training did."


def check_ends(
    report: DataReport, examples: Sequence[Example], settings: Settings, ends: frozenset[int], vocabulary: Vocabulary
) -> None:
    """Add a mismatch if most replies end in nothing that would stop the served model, or in a mark of another."""
    stops = settings.sampling_defaults.get("stop", ())
    tails = [example.ids[example.reply_start :] for example in examples if example.reply]
    texts = [vocabulary.decode(tail) for tail in tails]
    endless = [
        text
        for tail, text in zip(tails, texts, strict=True)
        if ends.isdisjoint(tail) and not any(stop in text for stop in stops)
    ]
    if 2 * len(endless) <= len(tails):
        shown = [vocabulary.decode(list(takewhile(lambda token: token not in ends, tail))) for tail in tails]
        mark = end_mark(shown) if shown else ""
        is_hidden = mark in stops or any(vocabulary.decode([token]) == mark for token in vocabulary.special)
        if _END_OF_TURN.fullmatch(mark) and not is_hidden:
            report.fix["stop"] = [*stops, mark]
            report.mismatches.append(f"The replies end in {brief(mark)}, which is only text, so callers would see it.")
        return
    if mark := end_mark(endless):
        # A special token never shows in a reply's text, so it cannot be a stop string.
        special = [token for token in vocabulary.special if vocabulary.decode([token]) == mark]
        report.fix |= (
            {"eos_token_id": [*(settings.eos_token_id or ()), *special]} if special else {"stop": [*stops, mark]}
        )
        report.mismatches.append(
            f"The replies end in {brief(mark)}, which is no end token, so the model will not stop."
        )
    elif not (settings.candidate_labels or settings.grammar or stops):  # with which its owner has ended replies already
        report.unmended.append(
            "The replies end in no end token (EOS), so the model has not learnt to stop. Train with that token after "
            "each reply. Until then, set stop, grammar or candidate_labels."
        )
