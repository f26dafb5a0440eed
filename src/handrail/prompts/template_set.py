"""The templates of one model under its settings, and the facts that are read from them when the model loads."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from handrail.core.errors import LoadError, SettingsError
from handrail.core.prompt import Chat, Prompt
from handrail.core.prompt_template import INPUT, field_names, text_field
from handrail.core.settings import Settings
from handrail.core.validation import brief
from handrail.outputs.detokenizer import Vocabulary
from handrail.outputs.parser_config import ParserConfig
from handrail.outputs.regions import CALL_ENDS
from handrail.prompts.images import IMAGE_FIELDS, ImageFormat
from handrail.prompts.templates import (
    ChatTemplate,
    JinjaRenderer,
    LiteralRenderer,
    UnusableTemplateError,
    reserved_kwargs,
    template_sources,
)
from handrail.prompts.tokenizer import GuardedTokenizer, control_tokens


class TemplateSet:
    """Says which template each kind of prompt gets, which tokens end a reply, and how a reply is parsed."""

    def __init__(
        self, tokenizer: Any, settings: Settings, vocabulary: Vocabulary, image_format: ImageFormat | None
    ) -> None:
        self._settings = settings
        self.reserved_kwargs = reserved_kwargs(tokenizer)
        self.why_none = "this model has no chat template"

        if taken := sorted(self.reserved_kwargs.intersection(settings.chat_template_kwargs)):
            raise SettingsError(f"Setting chat_template_kwargs may not set {brief(taken[0])}. Remove it.")

        own, for_tools = self._load_templates(tokenizer)
        literal = None
        if settings.prompt_template is not None:
            literal = ChatTemplate(LiteralRenderer(settings.prompt_template, tokenizer.eos_token or "\n"))
        templates = [template for template in (own, for_tools, literal) if template]
        self.for_strings = literal or own
        # If prompt_template writes the same first turn as the model's own template, chats use the model's own, which
        # also knows system messages and later turns.
        alike = own and literal and len({each.first_turn(tokenizer.bos_token or "") for each in (own, literal)}) == 1
        self.for_chats = literal or own if settings.wrap_chats and not alike else own or literal
        self.chats_differ = bool(literal and self.for_chats is own and not alike)
        self._tool_template = for_tools or own or literal

        controls = control_tokens(tokenizer, templates)
        # Maps each template to the one that a chat with images gets instead, which writes the images' placeholders.
        self.with_images: dict[ChatTemplate, ChatTemplate] = {}
        if image_format:
            shown = self._load_image_template(tokenizer, own, image_format)
            if shown and own:
                self.with_images[own] = shown
            if shown and for_tools:
                self.with_images[for_tools] = for_tools if for_tools.shows_images(image_format) else shown
            controls |= control_tokens(tokenizer, [shown] if shown else []) | dict(image_format.controls)
        self.tokenizer = GuardedTokenizer(tokenizer, controls)
        self.warnings = (*_template_warnings(settings), *self._kwargs_warnings(own, for_tools))

        # These recognise a string that its caller has already formatted, and give it a BOS if it has none.
        bos, prefix = tokenizer.bos_token or "", self.tokenizer.prefix_ids
        self.bos_token_id: int | None = tokenizer.bos_token_id
        template_bos = self.bos_token_id is not None and own is not None and own.writes_bos(bos)
        # The BOS's text if the template merely opens each turn with it, as SmolLM2's does. There it counts as no BOS.
        self.turn_opener = bos if own and not template_bos and own.first_turn("").startswith(bos) else ""
        if settings.bos_tokens and self.bos_token_id is None:
            raise SettingsError("Setting bos_tokens asks for a BOS token, and this tokenizer has none. Remove it.")
        self.formatted_prefix = prefix or ((tokenizer.bos_token_id,) if template_bos else ())
        markers = {marker for template in templates for marker in template.opening_markers(controls, bos)}
        if image_format and not templates:
            markers |= {control for control in controls if image_format.own_prompt.startswith(control)}
        self.opening_markers = tuple(markers | ({bos} if bos and self.bos_token_id in prefix else set()))
        frames = (template.user_frame(controls) for template in (literal, own) if template)
        self.user_frames = tuple(frame for frame in frames if frame[0])

        turn_ends = {name: controls[name] for template in templates if (name := template.end_of_turn(controls))}
        fullest = for_tools or own
        source = fullest.source if fullest else ""
        ends = turn_ends | {name: controls[name] for name in CALL_ENDS if name in controls and name in source}
        ends |= {tokenizer.eos_token: tokenizer.eos_token_id} if tokenizer.eos_token else {}
        self.eos_token_ids: frozenset[int] = frozenset(ends.values()) - {None}
        self.parser_config = ParserConfig(
            vocabulary,
            source,
            lambda message: fullest.write_reply(message, ends) if fullest else "",
            _response_template(tokenizer),
        )

        notes = list(own.notes) if own else [f"Strings are not put in a chat template: {self.why_none}."]
        notes = [note for note in notes if not (for_tools and "tool prompt" in note)]
        notes += [
            f"The template ends a turn with {name}, which is not the tokenizer's end token: a reply stops at either."
            for name, id in turn_ends.items()
            if id != tokenizer.eos_token_id
        ]
        if own and prefix and not template_bos:
            notes.append("The tokenizer adds a BOS but the template writes none: chats follow the template.")
        notes += [
            f"A request's images take the place of {{{name}}}. In a request without any, it stays in the prompt."
            for name in _fields_beside_input(settings.prompt_template)
            if settings.images and name in IMAGE_FIELDS
        ]
        self.notes = tuple(notes)

    def for_prompt(self, prompt: Prompt) -> ChatTemplate | None:
        """Return the template that renders this prompt, if the model has one."""
        if not isinstance(prompt, Chat):
            return self.for_strings
        return self._tool_template if prompt.tool_use and prompt.tool_use.choice != "none" else self.for_chats

    def _jinja(self, tokenizer: Any, source: str, needs_tools: bool = False) -> ChatTemplate:
        variables = dict(self._settings.chat_template_kwargs)
        return ChatTemplate(JinjaRenderer(tokenizer, source), variables, needs_tools=needs_tools)

    def _load_templates(self, tokenizer: Any) -> tuple[ChatTemplate | None, ChatTemplate | None]:
        """Return the model's own chat template, and its separate template for tools if it has one."""
        plain, with_tools = template_sources(self._settings.chat_template or tokenizer.chat_template)
        try:
            own = self._jinja(tokenizer, plain) if plain else None
        except UnusableTemplateError as error:
            self.why_none = f"this model's chat template cannot be used, as {error}"
            if self._settings.chat_template:
                raise SettingsError(f"Setting chat_template cannot be used, as {error}. Correct it.") from None
            if self._settings.prompt_template is None and self._settings.prompt_format != "raw":
                raise LoadError(
                    f"The chat template cannot be used, as {error}. Correct it, or set prompt_template, or "
                    'prompt_format = "raw".'
                ) from None
            return None, None
        try:
            return own, self._jinja(tokenizer, with_tools, needs_tools=True) if with_tools else None
        except UnusableTemplateError:
            return own, None

    def _load_image_template(
        self, tokenizer: Any, own: ChatTemplate | None, format: ImageFormat
    ) -> ChatTemplate | None:
        """Return a template that writes image placeholders, or None.

        The processor's templates are tried first, because the tokenizer's may not write them.
        """
        for source in () if self._settings.chat_template else format.templates:
            with suppress(UnusableTemplateError):
                template = own if own and own.source == source else self._jinja(tokenizer, source)
                if template.shows_images(format):
                    return template
        return own if own and own.shows_images(format) else None

    def _kwargs_warnings(self, own: ChatTemplate | None, for_tools: ChatTemplate | None) -> Iterator[str]:
        settings, start = self._settings, "The setting chat_template_kwargs has no effect"
        if not settings.chat_template_kwargs:
            return
        sources = "".join(each.source for each in (own, for_tools, *self.with_images.values()) if each)
        if not own:
            yield f"{start}, as {self.why_none}."
        elif unread := [name for name in settings.chat_template_kwargs if name not in sources]:
            yield f"{start} through {brief(unread[0])}, which the chat template does not read."
        elif settings.prompt_template is not None:
            wrapped = "strings" if self.for_chats is own else "strings, or on chats without tools"
            yield f"{start} on {wrapped}, as prompt_template takes the chat template's place."
        elif settings.prompt_format == "raw":
            yield f"{start} on strings, as prompt_format is raw."


def _fields_beside_input(template: str | None) -> list[str]:
    """Return the fields of `prompt_template` that stay in the prompt when a plain string fills {input}."""
    return [name for name in field_names(template) if name != INPUT] if text_field(template or "", {}) == INPUT else []


def _template_warnings(settings: Settings) -> tuple[str, ...]:
    names = _fields_beside_input(settings.prompt_template)
    others = ", ".join(f"{{{name}}}" for name in names if not (settings.images and name in IMAGE_FIELDS))
    if not others:
        return ()
    return (f"A plain string fills only {{input}} in prompt_template, and the model then sees {others} as it stands.",)


def _response_template(tokenizer: Any) -> Any:
    """Return the tokenizer's `response_template`. transformers 4 does not know it, and keeps it in `init_kwargs`."""
    kept = getattr(tokenizer, "init_kwargs", {}).get("response_template")
    return getattr(tokenizer, "response_template", None) or kept
