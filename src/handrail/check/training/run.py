"""The steps of `check --data` for one model and one data set."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from handrail.check.training.comparison import Comparison, have_own_system_prompts, with_own_system_prompts
from handrail.check.training.findings import (
    DataReport,
    causes,
    check_ends,
    doubts_about_fix,
    first_difference,
    lesser_differences,
)
from handrail.check.training.loss import ScoredRow, mean_loss, rows_to_score
from handrail.check.training.rows import rebuild
from handrail.check.training.suggestions import ruled_out_replies, suggestions
from handrail.check.training.traffic import serve_traffic
from handrail.check.training.trainers import read_trainer
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Text
from handrail.core.request import Request
from handrail.core.validation import brief
from handrail.data.layouts import CAPTURES
from handrail.data.sample import SampleRow, read_sample
from handrail.outputs.detokenizer import Vocabulary
from handrail.prompts.prompter import Prompter
from handrail.prompts.truncation import TokenizedPrompt
from handrail.service.assembly import start
from handrail.service.interface import Service

SAMPLE_ROWS = 200
MAX_CHARACTERS = 1_000_000  # in the sample, which has fewer rows if they are long
LEAST_GAIN = 0.02  # the share of the base's loss that an adapter must remove, as rounding alone can move it a little


@dataclass(frozen=True, slots=True)
class TrainingData:
    """The rows that a model was trained on, and the trainer's config if the model's folder lacks it."""

    path: str
    trainer_config: Path | None = None


class TrainingCheck:
    """Reads a sample of the rows at once, so that a bad file is refused before any weights load."""

    def __init__(self, checkpoint: Checkpoint, data: TrainingData, adapter_id: str | None = None) -> None:
        if checkpoint.classifier:
            raise InputError("--data", "compares prompts, and this model is a classifier. Use `handrail eval`.")
        self._path, self._adapter_id, self._context_length = data.path, adapter_id, checkpoint.context_length
        self._vocab_size = checkpoint.vocab_size
        named = checkpoint.adapters.get(adapter_id or "")
        if adapter_id and not named:
            served = ", ".join(checkpoint.adapters) or "none"
            raise InputError("--adapter-id", f"{brief(adapter_id)} is not in the setting adapters, which has {served}.")
        version, folder = (named, named.folder) if named else (checkpoint, checkpoint.files.folder)
        self._tokenizer, self._settings, self._ends = version.tokenizer, version.settings, version.eos_token_ids
        self._trainer = read_trainer(folder, data.path, data.trainer_config)
        self._sample = read_sample(data.path, SAMPLE_ROWS, self._trainer.convert)
        self._rows = rows = _within_budget(self._sample.rows)
        if self._sample.layout == CAPTURES.name:
            self._rebuilt = serve_traffic(self._tokenizer, self._settings, rows, self._context_length)
        else:
            self._rebuilt = rebuild(self._tokenizer, self._settings, self._trainer, rows)
        self._scored: list[ScoredRow] = []

    @property
    def lengths(self) -> list[int]:
        """The tokens of each sampled row, prompt and reply together, up to the model's context."""
        return [min(len(example.ids), self._context_length) for example in self._rebuilt.examples]

    @property
    def has_images(self) -> bool:
        return any(example.has_images for example in self._rebuilt.examples)

    def compare(self, hooked: Service | None = None, skips_hooks: bool = False) -> DataReport:
        """Compare the rows with what callers get. Their questions first pass the `preprocess` hook of `hooked`."""
        tokenizer, settings, rebuilt = self._tokenizer, self._settings, self._rebuilt
        examples, warnings = rebuilt.examples, list(rebuilt.warnings)
        if self._sample.skipped:
            warnings.append(f"{self._sample.skipped:,} of the sampled rows cannot be read, and were left out.")
        if self._sample.layout == CAPTURES.name:
            warnings += ["The handler's hooks were left out."] if skips_hooks or (hooked and hooked.hook_names) else []
            return DataReport(self._path, CAPTURES.name, None, len(self._rows), len(examples), warnings=warnings)
        if skips_hooks:
            warnings.append("The handler's hooks were left out of the comparison, as the model was not loaded.")
        if hooked and hooked.custom:
            warnings.append("The handler's own __call__ was left out of the comparison, and may change the prompt.")
        if have_own_system_prompts(examples):
            warnings.append("The rows have different system prompts, so each caller must send its own.")
            examples = with_own_system_prompts(examples)
        if hooked:
            examples = [replace(each, question=self._preprocessed(hooked, each.question)) for each in examples]

        comparison, prompter = Comparison(tokenizer, settings, examples), Prompter(tokenizer, settings)
        served, vocabulary = comparison.trial({}), Vocabulary(tokenizer)
        report = DataReport(self._path, self._sample.layout, self._trainer.name, len(examples), served.score)
        report.warnings, report.first_difference = warnings, first_difference(examples, served, vocabulary)
        if served.is_good:
            report.warnings += lesser_differences(examples, served, prompter)
        elif rebuilt.is_guess and settings.prompt_template:
            report.warnings.append("So prompt_template could not be checked.")
        elif fix := comparison.find_fix(rebuilt.chat_template, rebuilt.thinking_options):
            report.fix = fix.changes
            report.mismatches += causes(
                fix.changes, settings, examples[fix.matches.index(True)], prompter.has_chat_template
            )
            report.warnings += doubts_about_fix(examples, fix)
        else:
            report.unmended.append("Training saw other token ids than a caller gets, and no setting mends that.")
        ends = self._ends | Prompter(tokenizer, settings.model_copy(update=report.fix)).eos_token_ids
        check_ends(report, examples, settings, ends, vocabulary)
        report.mismatches += report.unmended
        report.warnings += ruled_out_replies(examples, settings, vocabulary, ends, self._vocab_size)
        report.suggestions += suggestions(examples, settings)
        prompts = [prompt.ids if isinstance(prompt, TokenizedPrompt) else () for prompt in served.prompts]
        self._scored = rows_to_score(examples, prompts, ends, self._context_length)
        return report

    def measure_loss(self, report: DataReport, service: Service) -> None:
        """Add the loss after training's prompts and after the callers' to a report that `compare` returned."""
        if not (rows := self._scored):
            return
        trained = served = mean_loss(service, [(row.trained_prompt, row.reply) for row in rows], self._adapter_id)
        if any(row.served_prompt != row.trained_prompt for row in rows):
            served = mean_loss(service, [(row.served_prompt, row.reply) for row in rows], self._adapter_id)
        report.loss = {"rows": len(rows), "trained": trained, "served": served, "base": None}
        if report.mismatches and served < (1 - LEAST_GAIN) * trained:
            report.warnings.append(
                "The loss is lower after the callers' prompts, so training may have formatted these rows in a way "
                "that they do not show. Give the rows as the trainer got them."
            )

    def measure_base_loss(self, report: DataReport, checkpoint: Checkpoint) -> None:
        """If the model is an adapter, load its base alone, and warn if that has no higher loss."""
        if not (report.loss and (checkpoint.adapter or self._adapter_id)):
            return
        settings = checkpoint.settings.model_copy(update={"draft_model": None})
        with closing(start(replace(checkpoint, settings=settings, adapter=None, adapters={}, draft=None))) as base:
            report.loss["base"] = mean_loss(base, [(row.trained_prompt, row.reply) for row in self._scored])
        if report.loss["trained"] > (1 - LEAST_GAIN) * report.loss["base"]:
            report.warnings.append(
                "The adapter does not lower the loss on these rows. It may be untrained, or belong to another base "
                "or other data."
            )

    def _preprocessed(self, hooked: Service, question: Text | Chat) -> Any:
        """Return the question as the hook leaves it, or unchanged if there is no hook or the hook refuses it."""
        with suppress(InputError):
            if started := hooked.start_preprocess([Request(question, adapter_id=self._adapter_id)]):
                return started.result().requests[0].prompt
        return question


def _within_budget(rows: Sequence[SampleRow]) -> Sequence[SampleRow]:
    """Return rows from all over the sample with about `MAX_CHARACTERS` in all, as each is tokenised several times."""
    size = sum(len(str(row.messages or row.fields)) for row in rows)
    return rows[:: max(1, min(size // MAX_CHARACTERS, len(rows) // 4))]
