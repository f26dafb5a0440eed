"""The one version of a model that is exported: its weights, prompts, end tokens and sampling defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.places import ModelFiles
from handrail.core.errors import ExportError, suggest
from handrail.core.prompt import Chat, Message, Text
from handrail.core.sampling import SamplingParams
from handrail.outputs.detokenizer import Vocabulary
from handrail.prompts.prompter import NO_LIMIT, Prompter
from handrail.prompts.template_set import TemplateSet
from handrail.prompts.truncation import TokenizedPrompt


@dataclass(frozen=True)
class ServedModel:
    """A model or one of its named adapters, as a caller gets it who sends only messages."""

    checkpoint: Checkpoint  # a named adapter is its own adapter here
    prompter: Prompter
    templates: TemplateSet
    end_tokens: tuple[int, ...]  # the tokenizer's own comes first
    params: SamplingParams

    @classmethod
    def of(cls, checkpoint: Checkpoint, adapter_id: str | None = None) -> Self:
        if checkpoint.classifier:
            raise ExportError(f"{checkpoint.name} is a classifier. Only a model that writes text can be exported.")
        if adapter_id is not None:
            checkpoint = _with_adapter(checkpoint, adapter_id)
        tokenizer, settings = checkpoint.tokenizer, checkpoint.settings
        templates = TemplateSet(tokenizer, settings, Vocabulary(tokenizer), None)
        ends = (token for token in checkpoint.eos_token_ids | templates.eos_token_ids if token < checkpoint.vocab_size)
        ordered = sorted(ends, key=lambda token: (token != tokenizer.eos_token_id, token))
        params = SamplingParams().resolve(settings.sampling_defaults, settings.clamp, "handler")
        return cls(checkpoint, Prompter(tokenizer, settings), templates, tuple(ordered), params)

    def prompt(self, messages: Sequence[Message]) -> TokenizedPrompt:
        """Return the prompt for a chat. A model without a chat template gets the text of the last message."""
        prompt = Chat(tuple(messages)) if self.prompter.has_chat_template else Text(messages[-1]["content"])
        return self.prompter.encode(prompt, NO_LIMIT, False, "messages")

    @property
    def max_new_tokens(self) -> int | None:
        """Return the limit on a reply, if a setting gives one."""
        return self.checkpoint.settings.sampling_defaults.get("max_new_tokens")


def _with_adapter(checkpoint: Checkpoint, name: str) -> Checkpoint:
    if (named := checkpoint.adapters.get(name)) is None:
        known = f"It has {', '.join(checkpoint.adapters)}." if checkpoint.adapters else "Name it in --adapters."
        raise ExportError(f"{checkpoint.name} has no adapter {name}. {known}{suggest(name, checkpoint.adapters)}")
    return replace(
        checkpoint,
        files=ModelFiles(named.folder, checkpoint.files.base, named.adapter.config),
        adapter=named.adapter,
        drafts=named.drafts,
        adapters={},
        settings=named.settings,
        tokenizer=named.tokenizer,
        eos_token_ids=named.eos_token_ids,
    )
