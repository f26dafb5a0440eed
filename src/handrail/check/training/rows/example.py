"""One row as training saw it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Text
from handrail.core.sequences import common_length

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Example:
    """A row's prompt, reply and token ids, with the question that a caller would send in its place."""

    number: int
    question: Text | Chat  # without the system prompt, the markup and the template's variables
    prompt: str  # the text before the reply
    reply: str  # without the mark that ends it
    ids: tuple[int, ...]  # of the prompt and the reply
    prompt_ids: tuple[int, ...]  # of the prompt alone, whose last token may be merged with the reply in `ids`
    system_prompt: str | None = None
    template_arguments: Json = field(default_factory=dict)
    template: str | None = None  # the `prompt_template` that would make `prompt` of `question`, if there is one
    has_images: bool = False
    has_more_turns: bool = False  # its text goes on with another exchange, which is not compared
    instruction: str = ""  # what every row has in its column `instruction`, before the question
    has_empty_thought: bool = False  # the template has put one between the prompt and the reply
    is_approximate: bool = False  # training split this text into tokens in a way that no prompt can

    @property
    def reply_start(self) -> int:
        """The index in `ids` of the reply's first token."""
        return common_length(self.ids, self.prompt_ids)


def commonest(values: Sequence[T]) -> T:
    """Return the value that occurs most often. The values need not be hashable."""
    [(key, _)] = Counter(map(repr, values)).most_common(1)
    return next(value for value in values if repr(value) == key)
