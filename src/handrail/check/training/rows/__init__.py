"""Rebuilds what training saw of each row: its prompt, its reply and its token ids."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handrail.check.training.rows.chats import chat_example, with_inputs_as_questions
from handrail.check.training.rows.encoder import TrainingEncoder
from handrail.check.training.rows.example import Example, commonest
from handrail.check.training.rows.texts import text_examples, text_row
from handrail.check.training.trainers import Trainer
from handrail.check.training.trainers.markups import ChatMarkup
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.settings import Settings
from handrail.data.sample import SampleRow

__all__ = ["Example", "Rebuilt", "commonest", "rebuild"]


@dataclass(frozen=True, slots=True)
class Rebuilt:
    examples: list[Example]
    warnings: list[str]
    chat_template: str | None  # training's, if that is not the model's own
    thinking_options: list[Json]
    is_guess: bool = False  # code of the user's made the prompts, and the chat template stands in for it


def rebuild(tokenizer: Any, settings: Settings, trainer: Trainer, rows: Sequence[SampleRow]) -> Rebuilt:
    """Do to the rows what the trainer did. Raise InputError if no row shows that."""
    warnings = list(trainer.warnings)
    if isinstance(trainer.template, ChatMarkup) and any(map(_uses_tools, rows)):
        trainer = replace(trainer, template=None)
        warnings.append(
            f"{trainer.name} writes tools in its own way, which is taken to be the model's chat template's."
        )
    replies = [row.messages[-1]["content"] for row in rows if row.messages]
    encoder = TrainingEncoder(tokenizer, settings, trainer, replies)
    texts = [each for row in rows if (each := text_row(encoder, row))]
    if 2 * len(texts) > len(rows):
        examples, is_guess = text_examples(encoder, texts, settings.prompt_template), False
        problem = "They have another format than the rest. A caller must format such a prompt, and use /generate."
        warnings += _bos_doubts(encoder, rows)
    else:
        examples, problem = _chat_examples(encoder, rows)
        examples = with_inputs_as_questions(encoder, rows, _with_thinking_off(encoder, rows, examples) or examples)
        is_guess = not trainer.formats_columns and all(map(_is_plain_columns, rows))
    if not examples:
        raise InputError("--data", f"has no row that shows what training saw. {problem}")
    if len(examples) < len(rows):
        warnings.append(f"{len(rows) - len(examples):,} of the rows were left out. {problem}")
    if any(each.is_approximate for each in examples):
        warnings.append(
            f"{trainer.name} tokenised the parts of each prompt apart, and so split some whitespace otherwise than a "
            "whole prompt can be. That difference is not counted."
        )
    if all(row.tools for row in rows):
        warnings.append("Every row has tools, so callers must send them too.")
    if is_guess:
        warnings.append(
            "These columns do not show how the prompt was put together, so the model's chat template is assumed. If "
            "your code formatted them, save its result with dataset.to_json and give that file."
        )
    return Rebuilt(examples, warnings, encoder.chat_template, encoder.thinking_options, is_guess)


def _with_thinking_off(encoder: TrainingEncoder, rows: Sequence[SampleRow], examples: list[Example]) -> list[Example]:
    """Return the examples with thinking off, if that is just what training saw. Otherwise return none.

    A template such as Qwen3's writes an empty thought before each reply that has none. If no row has one, the model has
    never seen a thought in training.
    """
    if not (encoder.thinking_off and all(each.has_empty_thought for each in examples)):
        return []
    if any(each.template_arguments for each in examples):
        return []
    others, _ = _chat_examples(encoder, [replace(row, template_arguments=encoder.thinking_off) for row in rows])
    return others if [each.ids for each in others] == [each.ids for each in examples] else []


def _chat_examples(encoder: TrainingEncoder, rows: Sequence[SampleRow]) -> tuple[list[Example], str]:
    """Return the examples, and what is wrong with the first row that gave none."""
    examples, problem = [], ""
    for row in rows:
        try:
            examples.append(chat_example(encoder, row))
        except InputError as error:
            problem = problem or f"Row {row.number:,} {error.problem}"
    return examples, problem


def _bos_doubts(encoder: TrainingEncoder, rows: Sequence[SampleRow]) -> Iterator[str]:
    """Yield a warning if the texts have a BOS of their own, and nothing tells whether the trainer added another."""
    trainer, start = encoder.trainer, encoder.decode(encoder.prefix_ids)
    cells = (str(cell) for cell in rows[0].fields.values())
    if start and trainer.doubles_bos is None and any(cell.startswith(start) for cell in cells):
        yield (
            f"The texts start with {start}, and the tokenizer adds that too unless the trainer stops it, as TRL does "
            f"from version 1.21 on. Training is taken to have had {'both' if trainer.is_taken_to_double_bos else 'one'}"
            ". To be sure, give rows with the column input_ids."
        )


def _uses_tools(row: SampleRow) -> bool:
    return bool(row.tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in row.messages or ())


def _is_plain_columns(row: SampleRow) -> bool:
    """Return whether the row's reply has a column of its own, and so is not a turn of a chat."""
    cells = (str(value) for value in row.fields.values() if isinstance(value, str | int | float))
    return row.messages[-1]["content"] in cells if row.messages else False
