"""Renders and tokenises as a trainer does, without the repairs and the escaping that callers' prompts get."""

from collections.abc import Sequence
from typing import Any

from handrail.check.training.trainers import Trainer
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Message
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.outputs.detokenizer import Vocabulary
from handrail.prompts.template_set import TemplateSet
from handrail.prompts.templates import ChatTemplate

# Words that stand for a turn's text when a template is rendered to find what it writes around that text.
SYSTEM, QUESTION, REPLY = "Zqsystem", "Zquser", "Zqanswer"
SEAM = "\ufdd0"  # stands between two texts that the trainer tokenises apart; Unicode reserves it for such uses


class TrainingEncoder:
    """One trainer with one model's tokenizer. The rows' `replies` show whether they have thoughts."""

    def __init__(self, tokenizer: Any, settings: Settings, trainer: Trainer, replies: Sequence[str]) -> None:
        self.trainer, self.bos, self.eos = trainer, tokenizer.bos_token or "", tokenizer.eos_token or ""
        vocabulary = Vocabulary(tokenizer)

        def templates(source: str | None) -> TemplateSet:
            return TemplateSet(tokenizer, Settings(chat_template=source, prompt_format="raw"), vocabulary, None)

        self.saved = templates(None)  # the model's own
        self.decode, self.prefix_ids = vocabulary.decode, self.saved.tokenizer.prefix_ids
        tokens = {"bos": self.bos, "eos": self.eos, "prefix": self.decode(self.prefix_ids)}
        # The setting counts as training's template only for a model that has none of its own.
        fallback = None if tokenizer.chat_template else settings.chat_template
        self.chat_template = trainer.chat_template(tokens, replies) or fallback
        seam = SEAM if trainer.splits_markup else ""
        apart = {name: seam + text + seam for name, text in tokens.items()} | {"prefix": tokens["prefix"] + SEAM}
        source = trainer.chat_template(apart, replies, seam) or fallback
        self.templates = templates(source) if source else self.saved
        self.tokenizer_adds_eos = _adds_eos(tokenizer)
        # The template's variables that turn thinking off, and each way to set them. Most templates have none.
        template = self.saved.for_strings or self.templates.for_strings
        efforts = template.effort_arguments("none") if template else {}
        self.thinking_off: Json = {name: value for name, value in efforts.items() if value is False}
        self.thinking_options = [{}, *filter(None, (self.thinking_off, dict.fromkeys(self.thinking_off, True)))]

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(token for part in text.split(SEAM) if part for token in self.saved.tokenizer.plain.encode(part))

    def encode_row(self, text: str, prompt: str | None) -> tuple[int, ...]:
        """Return the ids of a row's whole text. `prompt` is its start up to the reply, if that is known."""
        if prompt and self.trainer.splits_reply:
            return self.encode(prompt) + self.encode(text[len(prompt) :])
        return self.encode(text)

    def text_of(self, ids: tuple[int, ...]) -> str:
        """Return the text that was tokenised into `ids`, without the space that SentencePiece puts before a text."""
        start = len(self.prefix_ids) if ids[: len(self.prefix_ids)] == self.prefix_ids else 0
        text = self.decode(ids[start:])
        is_added = text.startswith(" ") and self.encode(text[1:])[:1] == ids[start : start + 1]
        return self.decode(ids[:start]) + (text[1:] if is_added else text)

    def without_bos(self, text: str) -> str:
        while self.bos and not self.saved.turn_opener and text.startswith(self.bos):
            text = text.removeprefix(self.bos)
        return text


def render(template: ChatTemplate, turns: Sequence[Message], tools: list[Json] | None, arguments: Json) -> str:
    """Render a chat as transformers would. A chat that does not end with a reply gets the generation prompt."""
    messages = [template.message_format.apply(turn) for turn in turns]
    try:
        return template.renderer.render(messages, tools, turns[-1]["role"] != "assistant", arguments)
    except Exception as error:  # a template may raise anything
        raise InputError("row", f"is refused by the chat template: {brief(str(error))}.") from None


def _adds_eos(tokenizer: Any) -> bool:
    """Return whether the tokenizer ends every text with its EOS token, as it does with `add_eos_token`."""
    if tokenizer.init_kwargs.get("add_eos_token"):
        return True
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return False
    encoding = backend.encode("a")
    real = [token for token, is_real in zip(encoding.ids, encoding.attention_mask, strict=True) if is_real]
    return real[-1:] == [tokenizer.eos_token_id]
