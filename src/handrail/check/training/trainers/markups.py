"""The chat templates that trainers have built in. Their files name one, and the saved tokenizer may have another."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from handrail.core.prompt_template import fill
from handrail.core.validation import brief


@dataclass(frozen=True, slots=True)
class ChatMarkup:
    """The text around a chat's turns. markups.toml explains the fields."""

    user: str
    system: str
    end: str
    start: str = ""
    last_end: str | None = None
    system_in_turn: bool = False
    empty_thought: str = ""

    @property
    def thought_opener(self) -> str:
        return "".join(self.empty_thought.partition(">")[:2])

    def as_jinja(self, tokens: Mapping[str, str], thought_in_prompt: bool, seam: str = "") -> str:
        """Return the markup as a chat template. `tokens` has the text of {bos}, {eos} and {prefix}.

        `seam` is written after the system prompt and after each reply.
        """

        def write(markup: str, text: str = "") -> str:
            """Return a Jinja expression for `markup`, with the expression `text` in the place of {text}."""
            before, _, after = fill(markup, tokens).partition("{text}")
            quoted = [part and json.dumps(part, ensure_ascii=False) for part in (before, after)]
            return " + ".join(filter(None, (quoted[0], text, quoted[1]))) or '""'

        question = '(system if loop.first else "") + turn.content' if self.system_in_turn else "turn.content"
        end, system = write(self.end + seam), self.system + ("" if self.system_in_turn else seam)
        end = end if self.last_end is None else f"{write(self.last_end)} if loop.last else {end}"
        thought, has_none = write(self.empty_thought), f"{write(self.thought_opener)} not in turn.content"
        lines = (
            '{%- set has_system = messages[0].role == "system" -%}',
            f'{{%- set system = {write(system, "messages[0].content")} if has_system else "" -%}}',
            self.start and f"{{{{- {write(self.start)} -}}}}",
            "" if self.system_in_turn else "{{- system -}}",
            "{%- for turn in (messages[1:] if has_system else messages) -%}",
            '  {%- if turn.role == "user" -%}',
            f"    {{{{- {write(self.user, question)} -}}}}",
            '  {%- elif turn.role == "assistant" and not loop.first -%}',
            self.empty_thought and f"    {{{{- {thought} if loop.last and {has_none} -}}}}",
            f"    {{{{- turn.content + ({end}) -}}}}",
            "  {%- else -%}",
            '    {{- raise_exception("This template has no place for that turn.") -}}',
            "  {%- endif -%}",
            "{%- endfor -%}",
            f"{{{{- {thought} if add_generation_prompt -}}}}" if self.empty_thought and thought_in_prompt else "",
        )
        return "\n".join(filter(None, lines))


@dataclass(frozen=True, slots=True)
class NamedTemplate:
    markup: ChatMarkup | None = None  # None stands for the model's own template
    default_system: str | None = None
    warnings: tuple[str, ...] = ()


def named_template(trainer: str, name: str | None) -> NamedTemplate:
    """Return the template that `trainer` has under this name."""
    if name is None:
        return NamedTemplate()
    table = tomllib.loads(files(__package__).joinpath("markups.toml").read_text(encoding="utf-8"))
    if (entry := next((each for names, each in table[trainer].items() if name in names.split()), None)) is None:
        unknown = f"Handrail does not know {trainer}'s template {brief(name)}"
        return NamedTemplate(warnings=(f"{unknown}, and takes it to be the same as the model's chat template.",))
    system, markup = entry.pop("default_system", None), entry.pop("markup", None)
    return NamedTemplate(markup and ChatMarkup(**table["markups"][markup] | entry), system)
