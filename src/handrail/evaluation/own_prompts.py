"""Finds the prompt that rows bring around their questions, and takes it off, as a caller sends only the question."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice

from handrail.core.json_values import Json
from handrail.data.chats import is_chat, role_of
from handrail.data.formatted import find_prompt_markups, split_text
from handrail.data.layouts import COMPLETION
from handrail.data.markup import Markup
from handrail.data.rows import Row, prompt_key
from handrail.data.source import Source
from handrail.evaluation.text import as_text

_MARKUP_ROWS = 500  # markup is learnt from this many rows


@dataclass(frozen=True, slots=True)
class OwnPrompts:
    """The system prompts and the markups that the rows share, the commonest first. It is false if there are none."""

    system_prompts: tuple[str, ...] = ()
    markups: tuple[Markup, ...] = ()
    instruction: str = ""  # what every row has in its column `instruction`, before its `input`

    def __bool__(self) -> bool:
        return bool(self.system_prompts or self.markups or self.instruction)

    def as_caller(self, row: Row, fields: tuple[str, ...]) -> Row:
        """Return the row as a caller would send it, to a model whose `prompt_template` has these fields."""
        payload = _split_system(row.payload)[0] if self.system_prompts else row.payload
        if self.instruction and isinstance(text := payload.get("inputs"), str):
            return replace(row, payload=payload | {"inputs": text.removeprefix(self.instruction)}, instruction="")
        if parts := self._parts(row):
            return replace(row, payload=payload | {"inputs": _question(parts, fields)}, is_formatted=False)
        return replace(row, payload=payload)

    def as_trained(self, row: Row, source: Source) -> Row:
        """Return the row with its own prompt."""
        # Trainers put no template around a prompt and its completion, and `prompt_template` would repeat the markup.
        skips_templates = source.layout == COMPLETION.name or bool(source.mapping.fields)
        if skips_templates and self._parts(row) and _split_system(row.payload)[1] is None:
            return replace(row, is_formatted=True)
        return row

    def _parts(self, row: Row) -> dict[str, str] | None:
        """Return the parts of a row's prompt that its markup encloses, or None if it has no markup."""
        prompt = row.payload.get("inputs")
        found = split_text(prompt, self.markups) if isinstance(prompt, str) else None
        return found.fields if found and not found.reply else None


def find_own_prompts(source: Source, callers_format: bool, limit: int | None = None) -> OwnPrompts:
    """Return what the rows bring that callers would not. With `callers_format`, markup is the callers' own.

    System prompts that mostly differ from row to row hold data that no setting could supply, so callers send them too.
    With `limit`, they are counted in only that many rows.
    """
    systems = Counter(
        system for row in islice(source.rows_as_written(), limit) if (system := _split_system(row.payload)[1])
    )
    shared = tuple(system for system, _ in systems.most_common()) if len(systems) <= max(1, systems.total() / 2) else ()
    mapping = source.mapping
    if callers_format or mapping.classifies or mapping.template or mapping.prompt is not None:
        return OwnPrompts(shared)
    rows = [(row.payload.get("inputs"), row.instruction) for row in islice(source.rows_as_written(), _MARKUP_ROWS)]
    instructions = {instruction for prompt, instruction in rows if prompt}
    if len(rows) > 1 and len(instructions) == 1 and any(instructions):
        return OwnPrompts(shared, instruction=instructions.pop())
    prompts = (prompt for prompt, _ in rows)
    return OwnPrompts(shared, mapping.markups or find_prompt_markups([p for p in prompts if isinstance(p, str)]))


def _split_system(payload: Json) -> tuple[Json, str | None]:
    """Return the payload without its system prompt, and that prompt, or None if it has none."""
    key, system = prompt_key(payload), None
    if isinstance(parameters := payload.get("parameters"), dict) and isinstance(parameters.get("system_prompt"), str):
        parameters = dict(parameters)
        payload, system = payload | {"parameters": parameters}, parameters.pop("system_prompt")
    chat = payload.get(key)
    if isinstance(chat, list) and is_chat(chat) and len(chat) > 1 and role_of(chat[0]) in ("system", "developer"):
        payload, system = payload | {key: chat[1:]}, as_text(chat[0].get("content", chat[0].get("value")))
    return payload, system


def _question(parts: dict[str, str], fields: tuple[str, ...]) -> str | dict[str, str]:
    """Return the parts as the fields of a template that has several, by name or else in order, or as one text."""
    if len(fields) < max(2, len(parts)):
        return "\n".join(filter(None, parts.values()))
    if parts.keys() == set(fields):
        return parts
    return dict.fromkeys(fields, "") | dict(zip(fields, parts.values(), strict=False))
