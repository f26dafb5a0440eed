"""ms-swift, which saves its arguments as args.json."""

from dataclasses import replace
from functools import partial

from pydantic import BaseModel

from handrail.check.training.trainers.base import Trainer
from handrail.check.training.trainers.markups import ChatMarkup, NamedTemplate, named_template
from handrail.core.json_values import Json

NAME = "ms-swift"
_BARE = ChatMarkup(start="{prefix}", user="{text}", system="", end="{eos}")


class _Arguments(BaseModel):
    template: str | None = None
    template_backend: str | None = None
    use_chat_template: bool | None = None
    system: str | None = None
    add_non_thinking_prefix: bool | None = None
    loss_scale: str | None = None
    columns: dict[str, str] | None = None


def read(values: Json) -> Trainer:
    arguments = _Arguments.model_validate(values)
    named = named_template(NAME, arguments.template)
    markup, system = named.markup, named.default_system if arguments.system is None else arguments.system
    if arguments.use_chat_template is False:
        markup, system, named = _BARE, "", NamedTemplate()
    elif arguments.template_backend == "jinja":
        markup = None
    elif markup and arguments.add_non_thinking_prefix is False:
        markup = replace(markup, empty_thought="")
    return Trainer(
        NAME,
        convert=partial(_converted, arguments.columns or {}),
        formats_columns=True,
        template=markup,
        system_prompt=system,
        learns_empty_thought="ignore_empty_think" not in (arguments.loss_scale or ""),
        appends_eos=True,
        splits_reply=markup is not None,
        warnings=named.warnings,
    )


def _converted(columns: dict[str, str], row: Json) -> Json:
    """Rename the row's columns. Unlike TRL, ms-swift makes a chat of a prompt and a completion that are strings."""
    row = {columns.get(name, name): value for name, value in row.items()}
    if isinstance(row.get("prompt"), str):
        return {{"prompt": "query", "completion": "response"}.get(name, name): value for name, value in row.items()}
    return row
