"""What is known about the way in which a trainer turned rows into token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from handrail.check.training.trainers.markups import ChatMarkup
from handrail.core.json_values import Json


@dataclass(frozen=True, slots=True)
class Trainer:
    """The defaults describe a script that applies the model's chat template to chats, and the tokenizer to texts."""

    name: str | None = None
    # Rewrites a row's columns as the trainer's config says, into one of the layouts that `data` knows.
    convert: Callable[[Json], Json] | None = None
    formats_columns: bool = False  # it makes a prompt of any layout itself, so no code of the user's did that

    # For rows that are chats.
    template: ChatMarkup | str | None = None  # a string is Jinja, and None stands for the model's saved template
    template_arguments: Json = field(default_factory=dict)
    system_prompt: str | None = None  # for the rows that have none
    learns_empty_thought: bool = True  # it learns when to leave a thought empty, if only some rows have one

    # For rows that are texts.
    appends_eos: bool | None = None  # None if it is not known
    adds_bos: bool = True  # it lets the tokenizer add its BOS
    doubles_bos: bool | None = None  # it does so even for a text that starts with one; None if that is not known

    splits_reply: bool = False  # it tokenises the prompt and the reply apart, so no token spans both
    splits_markup: bool = False  # it does so with each part of `template`, such as the system prompt
    warnings: tuple[str, ...] = ()

    @property
    def is_taken_to_double_bos(self) -> bool:
        """A script that just calls the tokenizer does so, and today's trainers take care not to."""
        return self.name is None if self.doubles_bos is None else self.doubles_bos

    def chat_template(self, tokens: Mapping[str, str], replies: Sequence[str], seam: str = "") -> str | None:
        """Return training's template as Jinja, or None if it is the saved one. `ChatMarkup` explains the rest."""
        if not isinstance(markup := self.template, ChatMarkup):
            return markup
        thoughts = sum(markup.thought_opener in reply for reply in replies)
        is_off = not thoughts or (not self.learns_empty_thought and 2 * thoughts <= len(replies))
        return markup.as_jinja(tokens, is_off, seam)
