"""Encodes each example's question as a caller would send it, and finds the settings that give training's token ids.

The rows suggest a few sets of changes. Each is tried on the real `Prompter`, and the best is then cut down to the
changes that it needs. So a fix is never a guess: it has been seen to give the ids of training.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from handrail.check.training.rows import Example, commonest
from handrail.core.errors import HandrailError, InputError
from handrail.core.json_values import Json
from handrail.core.settings import Settings
from handrail.outputs.detokenizer import Vocabulary
from handrail.prompts.prompter import NO_LIMIT, Prompter
from handrail.prompts.truncation import TokenizedPrompt

# The settings that shape a prompt, at the values with which they leave it to the model's own files.
_NEUTRAL: Json = {
    "prompt_template": None,
    "chat_template": None,
    "prompt_format": "auto",
    "chat_template_kwargs": {},
    "system_prompt": "",
    "bos_tokens": None,
}


@dataclass(frozen=True, slots=True)
class Trial:
    """The prompts that callers would get after some changes to the settings."""

    changes: Json  # None stands for a setting that is removed
    prompts: list[TokenizedPrompt | InputError]  # one for each example
    matches: list[bool]

    @property
    def score(self) -> int:
        return sum(self.matches)

    @property
    def is_good(self) -> bool:
        """Whether most callers get the prompt of training. A data set may mix in rows of other tasks."""
        return 2 * self.score > len(self.matches)


class Comparison:
    """Compares examples with what one tokenizer and its settings make of their questions."""

    def __init__(self, tokenizer: Any, settings: Settings, examples: Sequence[Example]) -> None:
        self._tokenizer, self._settings, self._examples = tokenizer, settings, examples
        self._vocabulary = Vocabulary(tokenizer)

    def trial(self, changes: Json) -> Trial:
        prompter = Prompter(self._tokenizer, self._settings.model_copy(update=changes))
        prompts = [_encode(prompter, example) for example in self._examples]
        return Trial(changes, prompts, list(map(self._matches, self._examples, prompts)))

    def find_fix(self, chat_template: str | None, thinking_options: Sequence[Json]) -> Trial | None:
        """Return the fewest changes that give most callers the prompt of training, or None if no settings do.

        `chat_template` is the one that training used, if that is not the model's own.
        """
        best: Trial | None = None
        for values in self._candidates(chat_template, thinking_options):
            changes = {name: value for name, value in values.items() if not self._is_set_to(name, value)}
            with suppress(HandrailError):  # such as for a model that cannot do without its prompt_template
                trial = self._with_bos_of_training(self.trial(changes))
                # A later candidate is less general, as a fixed text is than a chat template. It must be clearly better.
                if trial.is_good and (best is None or trial.score > 1.1 * best.score):
                    best = trial
            if best and all(best.matches):
                break
        return best and self._without_needless_changes(best)

    def _candidates(self, chat_template: str | None, thinking_options: Sequence[Json]) -> Iterator[Json]:
        system_prompt = commonest([example.system_prompt for example in self._examples])
        arguments = commonest([example.template_arguments for example in self._examples])
        for source in dict.fromkeys((None, chat_template)):
            as_chat = _NEUTRAL | {"chat_template": source, "system_prompt": system_prompt or ""}
            yield from (as_chat | {"chat_template_kwargs": arguments | switches} for switches in thinking_options)
        templates = [example.template for example in self._examples]
        template = commonest(templates)
        if template and templates.count(template) > 1:  # what only one row has may be that row's own text
            # A space before the reply is usually a part of the reply's first token.
            for text in dict.fromkeys((template.rstrip(" "), template.removesuffix(" "), template)):
                yield _NEUTRAL | {"prompt_template": text}
                if bos := self._tokenizer.bos_token:  # SentencePiece adds no space after a BOS that is in the text
                    yield _NEUTRAL | {"prompt_template": bos + text}

    def _with_bos_of_training(self, trial: Trial) -> Trial:
        """Return the trial with `bos_tokens` set, if its prompts start with another number of them than training's."""
        pairs = zip(self._examples, trial.prompts, strict=True)
        counts = [self._count_bos(a.ids) - self._count_bos(b.ids) for a, b in pairs if isinstance(b, TokenizedPrompt)]
        if not counts or not commonest(counts):
            return trial
        return max((self.trial(trial.changes | {"bos_tokens": count}) for count in self._bos_counts()), key=_score)

    def _bos_counts(self) -> range:
        """Return the values of `bos_tokens` that could fit. One BOS at the start may be the mark that opens a turn."""
        count = commonest([self._count_bos(example.ids) for example in self._examples])
        return range(min(max(0, count - 1), 2), min(count, 2) + 1)

    def _count_bos(self, ids: Sequence[int]) -> int:
        return len(list(takewhile(lambda token: token == self._tokenizer.bos_token_id, ids)))

    def _without_needless_changes(self, best: Trial) -> Trial:
        for name in list(best.changes):
            with suppress(HandrailError):
                trial = self.trial({other: value for other, value in best.changes.items() if other != name})
                best = trial if trial.score >= best.score else best
        return best

    def _is_set_to(self, name: str, value: Any) -> bool:
        current = getattr(self._settings, name)
        return bool(current == value or (name == "system_prompt" and not current and not value))

    def _matches(self, example: Example, served: TokenizedPrompt | InputError) -> bool:
        """Return whether the served prompt starts training's sequence, and leaves nothing of training's prompt out.

        A prompt's last token may have been merged with the reply's first in training. Spaces that end the prompt must
        then be left to the model. For any other merge, no prompt can do better than the same text.
        """
        if isinstance(served, InputError):
            return False
        if example.ids[: len(served.ids)] != served.ids:
            return served.ids == example.prompt_ids and not example.prompt.endswith(" ")
        return not self._vocabulary.decode(example.ids[len(served.ids) : example.reply_start]).strip(" ")


def have_own_system_prompts(examples: Sequence[Example]) -> bool:
    """Return whether the system prompts are data that differs between callers, even if most rows have the same."""
    prompts = [example.system_prompt for example in examples]
    return 2 * prompts.count(commonest(prompts)) <= len(prompts) or len(set(prompts)) > max(3, len(prompts) // 10)


def with_own_system_prompts(examples: Sequence[Example]) -> list[Example]:
    """Return the examples as asked by callers who send each row's own system prompt."""
    return [
        replace(each, question=replace(each.question, system_prompt=each.system_prompt), system_prompt=None)
        for each in examples
    ]


def _encode(prompter: Prompter, example: Example) -> TokenizedPrompt | InputError:
    try:
        return prompter.encode(example.question, NO_LIMIT, False, "inputs")
    except InputError as error:
        return error


def _score(trial: Trial) -> int:
    return trial.score
