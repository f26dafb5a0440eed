"""A caller's prompt, as the tokens that the model was trained to see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any

from handrail.core.errors import InputError, LoadError, PromptTooLongError
from handrail.core.prompt import Chat, Message, Prompt, RawText, Text, TokenIds
from handrail.core.settings import Settings
from handrail.core.validation import brief, check_unicode
from handrail.outputs.forms import MARKUP, Habits
from handrail.outputs.vocabulary import Vocabulary
from handrail.prompts.chats import ChatWriter
from handrail.prompts.controls import control_tokens, habits_of, opening_markers, turn_ends, user_frame, writes_bos
from handrail.prompts.encoder import Encoder
from handrail.prompts.fitting import Measured, estimate_if_far_over, fit_chat, fit_formatted, keep_end
from handrail.prompts.probe import Probe, UnusableTemplateError
from handrail.prompts.spans import Span, locate
from handrail.prompts.templates import INPUT, Jinja, Literally, named_sources, reserved_arguments

_NO_LIMIT = 1 << 62
_FIX = "Add a chat_template.jinja to the model, or set prompt_template"


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: tuple[int, ...]
    text: str  # as the model sees it


class Prompter:
    """Nothing changes after construction, so any thread may call."""

    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._settings = settings
        self._vocabulary = Vocabulary(tokenizer)
        self._reserved = reserved_arguments(tokenizer)
        self._no_template = "this model has no chat template"
        own, for_tools = self._probe_model(tokenizer)
        literal = None
        if settings.prompt_template is not None:
            literal = Probe(Literally(settings.prompt_template, tokenizer.eos_token or "\n"))
        probes = [probe for probe in (own, for_tools, literal) if probe]
        controls = control_tokens(tokenizer, probes)
        self._encoder = Encoder(tokenizer, controls)

        markup = MARKUP.intersection(controls)
        writers = {probe: ChatWriter(probe, self._encoder.guard, markup) for probe in probes}
        self._for_strings, self._for_chats, self._for_tools = (
            writers[probe] if probe else None for probe in (literal or own, own or literal, for_tools or own or literal)
        )

        self.habits: Habits = habits_of(for_tools or own, self._vocabulary.added)

        bos = tokenizer.bos_token or ""
        self._bos: int | None = tokenizer.bos_token_id
        self._lead = _lead_of(tokenizer, self._encoder.plain.ids("a"))
        template_bos = self._bos is not None and own is not None and writes_bos(own, bos)
        self._formatted_lead = self._lead or ((tokenizer.bos_token_id,) if template_bos else ())
        markers = {marker for probe in probes for marker in opening_markers(probe, controls, bos)}
        frames = (user_frame(probe, controls) for probe in (literal, own) if probe)
        self._frames = tuple(frame for frame in frames if frame[0])
        self._openers = tuple(markers | ({bos} if bos and self._bos in self._lead else set()))

        closers = {name: controls[name] for probe in probes for name in turn_ends(probe, controls)}
        self.eos_token_ids: frozenset[int] = frozenset({*closers.values(), tokenizer.eos_token_id} - {None})
        notes = list(own.notes) if own else [f"Strings are not put in a chat template: {self._no_template}."]
        notes = [note for note in notes if not (for_tools and "tool prompt" in note)]
        notes += [
            f"The template ends a turn with {name}, which is not the tokenizer's end token: a reply stops at either."
            for name, id in closers.items()
            if id != tokenizer.eos_token_id
        ]
        if own and self._lead and not template_bos:
            notes.append("The tokenizer adds a BOS but the template writes none: chats follow the template.")
        self.notes = tuple(notes)

    def encode(self, prompt: Prompt, limit: int, truncate: bool, field: str) -> Encoded:
        """At most `limit` tokens. A longer prompt is cut if `truncate`, and otherwise refused."""
        if isinstance(prompt, TokenIds):
            measured = self._from_ids(prompt.ids, limit, truncate)
        elif isinstance(prompt, Chat):
            writer = self._for_tools if prompt.tool_use and prompt.tool_use.choice != "none" else self._for_chats
            measured = self._from_chat(writer, prompt, limit, truncate, field)
        elif isinstance(prompt, RawText):
            measured = self._from_raw(prompt.text, self._lead, limit, truncate, field)
        else:
            measured = self._from_string(prompt, limit, truncate, field)
        if measured.ids is None or measured.count > limit:
            raise PromptTooLongError(field, _too_long(measured, limit, truncate))
        if not measured.ids:
            raise InputError(field, "is empty. Give the model some text to go on from.")
        return Encoded(tuple(measured.ids), measured.text)

    def echo(self, prompt: Prompt) -> str:
        """What `return_full_text` puts before the new text."""
        if isinstance(prompt, TokenIds):
            return self._spell(prompt.ids)
        if isinstance(prompt, Chat):
            return "".join(f"{message['content']}\n" for message in prompt.messages)
        # Callers of a handler with a literal template find the answer by splitting at the template's end.
        template = self._settings.prompt_template
        if template and isinstance(prompt, Text) and not self._is_formatted(prompt.text):
            return template.replace(INPUT, prompt.text)
        return prompt.text

    def system_prefix(self) -> tuple[int, ...]:
        """The ids that start every prompt made from a string, when the `system_prompt` setting is in use."""
        if not self._settings.system_prompt or self._settings.prompt_format == "raw":
            return ()
        questions = ("Zq", "a", "1", " b", "\nc", "(", "é")
        prompts = [self.encode(Text(question), _NO_LIMIT, False, "system_prompt").ids for question in questions]
        columns = map(set, zip(*prompts, strict=False))
        return tuple(column.pop() for column in takewhile(lambda column: len(column) == 1, columns))

    def token_offsets(self, encoded: Encoded) -> tuple[Span, ...]:
        """Each token with the bytes of `encoded.text` that it stands for."""
        return locate(self._vocabulary, encoded.ids, encoded.text)

    def _probe_model(self, tokenizer: Any) -> tuple[Probe | None, Probe | None]:
        plain, with_tools = named_sources(tokenizer.chat_template)
        try:
            own = Probe(Jinja(tokenizer, plain)) if plain else None
        except UnusableTemplateError as error:
            self._no_template = f"this model's chat template cannot be used, as {error}"
            if self._settings.prompt_template is None and self._settings.prompt_format != "raw":
                raise LoadError(
                    f"The chat template cannot be used, as {error}. Correct it, or set prompt_template, or "
                    'prompt_format = "raw".'
                ) from None
            return None, None
        try:
            return own, Probe(Jinja(tokenizer, with_tools), needs_tools=True) if with_tools else None
        except UnusableTemplateError:
            return own, None

    def _is_formatted(self, text: str) -> bool:
        if self._settings.prompt_format != "auto":
            return self._settings.prompt_format == "raw"
        if text.lstrip().startswith(self._openers):
            return True
        lowered = text.lower() if self._settings.prompt_markers else ""
        return any(marker.lower() in lowered for marker in self._settings.prompt_markers)

    def _from_string(self, prompt: Text, limit: int, truncate: bool, field: str) -> Measured:
        if self._is_formatted(prompt.text):
            lead = self._lead if self._settings.prompt_format == "raw" else self._formatted_lead
            frame = next((frame for frame in self._frames if frame[0] in prompt.text), None)
            measured = self._from_raw(prompt.text, lead, limit, truncate and not frame, field)
            if frame and truncate and measured.count > limit:
                measure = partial(self._measure, lead=lead, limit=limit, field=field, guarded=False)
                return fit_formatted(self._encoder.plain, prompt.text, frame, limit, measure)
            return measured
        if self._for_strings or self._settings.prompt_format == "chat":
            return self._from_chat(
                self._for_strings, Chat((Message(role="user", content=prompt.text),)), limit, truncate, field
            )
        head = f"{self._settings.system_prompt}\n\n" if self._settings.system_prompt else ""
        return self._from_raw(prompt.text, self._lead, limit, truncate, field, head)

    def _from_chat(self, writer: ChatWriter | None, chat: Chat, limit: int, truncate: bool, field: str) -> Measured:
        if writer is None:
            raise InputError(field, f"cannot be a chat: {self._no_template}. {_FIX}, or send a plain string.")
        if not chat.messages:
            raise InputError(field, "has no messages. Send at least one.")
        if taken := sorted(self._reserved.intersection(chat.template_arguments)):
            raise InputError("chat_template_kwargs", f"may not set {brief(taken[0])}. Remove it.")
        messages = chat.messages
        if self._settings.system_prompt and all(message["role"] != "system" for message in messages):
            messages = (Message(role="system", content=self._settings.system_prompt), *messages)
        # The model's own template decides on the BOS, as it did in training.
        lead = self._formatted_lead if isinstance(writer.probe.template, Literally) else ()

        def measure(kept: Sequence[Message]) -> Measured:
            return self._measure(writer.write(replace(chat, messages=tuple(kept)), field), lead, limit, field, True)

        whole = measure(messages)
        return fit_chat(self._encoder.plain, messages, limit, measure) if truncate and whole.count > limit else whole

    def _from_raw(
        self, text: str, lead: tuple[int, ...], limit: int, truncate: bool, field: str, head: str = ""
    ) -> Measured:
        def measure(kept: str) -> Measured:
            return self._measure(head + kept, lead, limit, field, False)

        whole = measure(text)
        return keep_end(self._encoder.plain, text, limit, measure) if truncate and whole.count > limit else whole

    def _from_ids(self, ids: Sequence[int], limit: int, truncate: bool) -> Measured:
        if len(ids) > limit:
            if not truncate:
                return Measured("", len(ids), ids)
            kept = int(limit > 1 and ids[0] in self._lead)
            ids = (*ids[:kept], *ids[kept - limit :])
        return Measured(self._spell(ids), len(ids), ids)

    def _measure(self, source: str, lead: tuple[int, ...], limit: int, field: str, guarded: bool) -> Measured:
        text = self._encoder.guard.reveal(source) if guarded else source
        try:
            check_unicode(text)
        except ValueError:
            raise InputError(field, "is not valid Unicode: it has a lone surrogate. Remove it.") from None
        if estimate := estimate_if_far_over(self._encoder.plain, text, limit):
            return Measured(text, estimate, None)
        ids = self._encoder.guarded(source) if guarded else self._encoder.plain.ids(text)
        if tuple(ids[: len(lead)]) != lead:
            ids, text = [*lead, *ids], self._spell(lead) + text
        extra = next((at for at, id in enumerate(ids) if id != self._bos), len(ids)) - 1
        if extra > 0:
            ids, text = ids[extra:], text.replace(self._spell(ids[:1]), "", extra)
        return Measured(text, len(ids), ids)

    def _spell(self, ids: Sequence[int]) -> str:
        return b"".join(self._vocabulary.token(id).utf8 for id in ids).decode(errors="replace")


def _lead_of(tokenizer: Any, bare: list[int]) -> tuple[int, ...]:
    """What the tokenizer puts before a text. What it puts after, an EOS left on from training, would end the prompt."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        full = tokenizer.encode("a")
    else:
        encoding = backend.encode("a")
        full = [id for id, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]
    return tuple(full[: full.index(bare[0])]) if bare and bare[0] in full else ()


def _too_long(measured: Measured, limit: int, truncated: bool) -> str:
    count = f"{'about ' if measured.ids is None else ''}{measured.count} tokens"
    if truncated:
        return (
            f"is too long even when truncated: what may not be cut, such as the template and the system prompt, "
            f"takes {count}, and the limit is {limit}. Shorten that, or allow more tokens."
        )
    return f"is too long: it has {count}, and the limit is {limit}. Shorten it, or set `truncate`."
