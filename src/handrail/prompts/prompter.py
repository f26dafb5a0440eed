"""`Prompter`, which turns a caller's prompt into the tokens that the model was trained on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from handrail.core.errors import InputError, PromptTooLongError
from handrail.core.prompt import Chat, Prompt, RawText, Text, TokenIds, has_own_system
from handrail.core.prompt_template import field_names, field_values, fill
from handrail.core.settings import Settings
from handrail.core.validation import brief, check_unicode
from handrail.outputs.detokenizer import Vocabulary
from handrail.prompts.chat import render_chat, with_image_notes
from handrail.prompts.images import (
    ImageFormat,
    ImageReader,
    PromptImages,
    check_template_inputs,
    image_alone,
    images_in,
    sample_images,
    with_image_field,
    without_images,
)
from handrail.prompts.template_set import TemplateSet
from handrail.prompts.templates import (
    ChatTemplate,
)
from handrail.prompts.tokenizer import TokenOffset, token_offsets
from handrail.prompts.truncation import (
    TokenizedPrompt,
    estimate_if_far_over,
    truncate_chat,
    truncate_formatted,
    truncate_text,
)
from handrail.prompts.turns import as_chat, with_fields, with_system

NO_LIMIT = 1 << 62
_FIX = "Add a chat_template.jinja to the model, or set prompt_template"


class Prompter:
    """Applies one model's templates to prompts, and tokenises and truncates them.

    It is thread-safe. `images` is the reader of the model's images, or a string that says why the model takes none.
    """

    def __init__(self, tokenizer: Any, settings: Settings, images: ImageReader | str = "it reads only text") -> None:
        self._settings = settings
        self._images = images
        self._vocabulary = Vocabulary(tokenizer)
        image_format = None if isinstance(images, str) else images.format
        self._templates = templates = TemplateSet(tokenizer, settings, self._vocabulary, image_format)
        self._tokenizer = templates.tokenizer
        self.has_chat_template = templates.for_chats is not None
        self.eos_token_ids, self.parser_config = templates.eos_token_ids, templates.parser_config
        self.warnings = templates.warnings
        # The images that a trial prompt needs, if `prompt_template` has the model's image placeholder.
        self.sample_images = sample_images(settings.prompt_template, image_format) if image_format else ()
        # Whether an image is sent alone, because the model's processor writes the prompt and there is no template.
        self.uses_processor_prompt = bool(image_format and image_format.own_prompt) and not self.has_chat_template
        self._prefixes: dict[ChatTemplate | None, tuple[int, ...]] = {}

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self._templates.notes, *self.parser_config.notes())

    def encode(
        self, prompt: Prompt, limit: int, truncate: bool, field: str, reader: ImageReader | str | None = None
    ) -> TokenizedPrompt:
        """Return the prompt's text and token ids, of which there are at most `limit`.

        A longer prompt is cut if `truncate` is true, and otherwise raises PromptTooLongError. Errors call the prompt
        `field`. `reader` is a named adapter's image reader, which replaces the model's own.
        """
        reader = reader or self._images
        if isinstance(prompt, Chat) and isinstance(reader, str):
            prompt = with_image_notes(prompt)
        images = self._check_images(prompt, field, reader)
        if not isinstance(reader, str) and isinstance(prompt, Text | Chat) and self.uses_prompt_template(prompt):
            chat = prompt if isinstance(prompt, Chat) else as_chat(prompt)
            check_template_inputs(chat, self._settings.prompt_template or "", reader.format, field)
        if isinstance(prompt, TokenIds):
            tokenized = self._encode_ids(prompt.ids, limit, truncate)
        elif images and self.uses_processor_prompt and not self._is_written_out(prompt, images.format):
            tokenized = self._encode_image_alone(prompt, limit, field, images)
        elif isinstance(prompt, Chat):
            tokenized = self._encode_chat(self._templates.for_prompt(prompt), prompt, limit, truncate, field, images)
        elif isinstance(prompt, RawText) and images:
            tokenized = self._encode_with_images(prompt, self._tokenizer.prefix_ids, limit, field, images)
        elif isinstance(prompt, RawText):
            tokenized = self._encode_raw(prompt.text, self._tokenizer.prefix_ids, limit, truncate, field)
        else:
            tokenized = self._encode_string(prompt, limit, truncate, field, images)
        if tokenized.num_tokens > limit:
            raise PromptTooLongError(field, too_long(tokenized, limit, truncate))
        if not tokenized.ids:
            raise InputError(field, "is empty. Give the model some text to go on from.")
        return tokenized

    def is_raw(self, prompt: Prompt) -> bool:
        """Return whether the model gets the prompt as it was sent, with no template and no system prompt."""
        return isinstance(prompt, RawText | TokenIds) or (isinstance(prompt, Text) and self._is_formatted(prompt))

    def uses_prompt_template(self, prompt: Prompt) -> bool:
        """Return whether the prompt is rendered with the setting `prompt_template`."""
        template = self._templates.for_prompt(prompt)
        return template is not None and template.is_literal and not self.is_raw(prompt)

    def skips_prompt_template(self, prompt: Prompt) -> bool:
        """Return whether the prompt is a chat, and chats use a template that differs from `prompt_template`."""
        return self._templates.chats_differ and isinstance(prompt, Chat)

    def uses_system_prompt(self, prompt: Prompt) -> bool:
        """Return whether the setting `system_prompt` is added to this prompt."""
        if not self._settings.system_prompt or not isinstance(prompt, Text | Chat):
            return False
        return not (self.is_raw(prompt) or has_own_system(prompt))

    def own_text(self, prompt: Text | RawText | TokenIds) -> str:
        """Return the text that the caller sent."""
        return self.decode(prompt.ids) if isinstance(prompt, TokenIds) else prompt.text

    def filled_template(self, prompt: Text) -> str:
        """Return `prompt_template` with the caller's text and fields in it."""
        template = self._settings.prompt_template or ""
        fields = without_images(with_image_field(as_chat(prompt), template).fields)
        return fill(template, field_values(template, prompt.text, fields, "inputs"))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        skipped = self._vocabulary.special if skip_special_tokens else ()
        return self._vocabulary.decode(token for token in ids if token not in skipped)

    def encode_reply(self, prompt_text: str, text: str) -> list[int]:
        """Return the token ids of `text` as the start of a reply to `prompt_text`, with control tokens escaped.

        If the prompt ends in whitespace, SentencePiece's leading space is not added.
        """
        lead = "\n" if prompt_text[-1:].isspace() else ""
        escaped, encode = self._tokenizer.guard.escape(text), self._tokenizer.encode_escaped
        before, ids = encode(lead), encode(lead + escaped)
        return ids[len(before) :] if ids[: len(before)] == before else encode(escaped)

    def constant_prefix(self, prompt: Prompt) -> tuple[int, ...]:
        """Return the ids that start every prompt in the same template as this one, whatever its caller's text is.

        They are the start of the template, with the setting `system_prompt`. A raw prompt has none.
        """
        if self.is_raw(prompt):
            return ()
        template = self._templates.for_prompt(prompt)
        if template not in self._prefixes:  # needs no lock, as racing threads compute the same value
            try:
                prompts = [
                    self._encode_question(template, text).ids for text in ("Zq", "a", "1", " b", "\nc", "(", "é")
                ]
            except InputError:  # a template for tools may fail on a chat without tools
                prompts = []
            columns = map(set, zip(*prompts, strict=False))
            self._prefixes[template] = tuple(each.pop() for each in takewhile(lambda each: len(each) == 1, columns))
        return self._prefixes[template]

    def token_offsets(self, text: str, ids: tuple[int, ...]) -> tuple[TokenOffset, ...]:
        """Return each token with the range of bytes that it covers in `text`."""
        return token_offsets(self._vocabulary, ids, text)

    def _encode_question(self, template: ChatTemplate | None, question: str) -> TokenizedPrompt:
        """Encode a sample question with `template`. Each field of a `prompt_template` gets the same question."""
        if template is None:
            return self._encode_string(Text(question), NO_LIMIT, False, "prompt", None)
        names = field_names(template.source) if template.is_literal else ()
        text = Text("", dict.fromkeys(names, question)) if names else Text(question)
        return self._encode_chat(template, as_chat(text), NO_LIMIT, False, "prompt", None)

    def _check_images(self, prompt: Prompt, field: str, reader: ImageReader | str) -> PromptImages | None:
        if not (images := images_in(prompt)):
            return None
        if isinstance(reader, str):
            raise InputError(images[0].name, f"is an image, and this model takes none: {reader.rstrip('.')}.")
        if len(images) > (most := self._settings.max_images):
            raise InputError(field, f"has {len(images):,} images, and the limit (max_images) is {most}. Send fewer.")
        return PromptImages(reader)

    def _is_formatted(self, prompt: Text) -> bool:
        """Return whether a string counts as already formatted, by `prompt_format` or by the markers that it holds."""
        text = prompt.text
        if prompt.fields and self._settings.prompt_template:
            return False
        if self._settings.prompt_format != "auto":
            return self._settings.prompt_format == "raw"
        if text.lstrip().startswith(self._templates.opening_markers):
            return True
        lowered = text.lower() if self._settings.prompt_markers else ""
        return any(marker.lower() in lowered for marker in self._settings.prompt_markers)

    def _is_written_out(self, prompt: Text | RawText | Chat, format: ImageFormat) -> bool:
        """Return whether a string is a whole prompt, which takes the place of the one that the processor writes."""
        if isinstance(prompt, Chat):
            return False
        if isinstance(prompt, Text):
            return self._is_formatted(prompt)
        return self._is_formatted(Text(prompt.text)) or any(control in prompt.text for control in format.controls)

    def _encode_image_alone(
        self, prompt: Text | RawText | Chat, limit: int, field: str, images: PromptImages
    ) -> TokenizedPrompt:
        """Encode the prompt that the processor writes. Refuse a request with anything that it has no place for."""
        cause = "this model has no chat template, and its processor writes the prompt only for one image alone"
        fix = f"write the model's whole prompt in {field if isinstance(prompt, RawText) else 'prompt_template'}"
        if (alone := image_alone(prompt)) is None:
            extra = "several images" if len(images_in(prompt)) > 1 else "more than an image"
            raise InputError(field, f"has {extra}, but {cause}. Send one image without text, or {fix}.")
        if not isinstance(prompt, RawText):
            if self._system_prompt(prompt):
                raise InputError("system_prompt", f"cannot be used, as {cause}. Remove it, or {fix}.")
            if prompt.template_arguments:
                raise InputError("chat_template_kwargs", f"has no effect, as {cause}. Remove it.")
        if isinstance(prompt, Chat) and prompt.effort_field and prompt.reasoning_effort not in (None, "none"):
            raise InputError(prompt.effort_field, f"has no effect, as {cause}. Remove it.")
        return self._encode_with_images(alone, self._tokenizer.prefix_ids, limit, field, images)

    def _encode_string(
        self, prompt: Text, limit: int, truncate: bool, field: str, images: PromptImages | None
    ) -> TokenizedPrompt:
        text, is_formatted = prompt.text, self._is_formatted(prompt)
        if prompt.fields and not (text or self._settings.prompt_template):
            if prompt.images:
                problem = f"has the keys {brief(list(prompt.fields))} beside its image."
                raise InputError(field, f"{problem} Send only its text, under text, or name them in prompt_template.")
            problem = f"should be a string or a list of messages; got {brief(prompt.fields)}."
            raise InputError(field, f"{problem} To take an object, name its fields in prompt_template.")
        if not is_formatted and (self._templates.for_strings or self._settings.prompt_format == "chat"):
            return self._encode_chat(self._templates.for_strings, as_chat(prompt), limit, truncate, field, images)
        if prompt.template_arguments or (is_formatted and prompt.system_prompt):
            name = "chat_template_kwargs" if prompt.template_arguments else "system_prompt"
            raise InputError(name, f"has no effect, as {field} is not put in a template. Remove it.")
        as_given = not is_formatted or self._settings.prompt_format == "raw"
        prefix = self._tokenizer.prefix_ids if as_given else self._templates.formatted_prefix
        head = f"{system}\n\n" if not is_formatted and (system := self._system_prompt(prompt)) else ""
        if images:
            return self._encode_with_images(prompt, prefix, limit, field, images, head)
        if is_formatted:
            return self._encode_formatted(text, prefix, limit, truncate, field)
        return self._encode_raw(text, prefix, limit, truncate, field, head)

    def _system_prompt(self, prompt: Text | Chat) -> str | None:
        return self._settings.system_prompt if prompt.system_prompt is None else prompt.system_prompt

    def _encode_with_images(
        self,
        prompt: Text | RawText,
        prefix: tuple[int, ...],
        limit: int,
        field: str,
        images: PromptImages,
        head: str = "",
    ) -> TokenizedPrompt:
        """Encode a text that has images and goes through no template. Such a prompt is never truncated."""
        _check_fields(prompt.fields if isinstance(prompt, Text) else {}, ())
        text = _placed(images, head + images.marked_text(prompt.text, prompt.images), field)
        return self._tokenize_marked(text, images, prefix, limit, field)

    def _encode_formatted(
        self, text: str, prefix: tuple[int, ...], limit: int, truncate: bool, field: str
    ) -> TokenizedPrompt:
        frame = next((frame for frame in self._templates.user_frames if frame[0] in text), None)
        if frame is None:
            return self._encode_raw(text, prefix, limit, truncate, field)
        tokenize = partial(self._tokenize, prefix=prefix, limit=limit, field=field)
        whole = tokenize(text)
        if truncate and whole.num_tokens > limit:
            return truncate_formatted(self._tokenizer.plain, text, frame, limit, tokenize)
        return whole

    def _encode_chat(
        self,
        template: ChatTemplate | None,
        chat: Chat,
        limit: int,
        truncate: bool,
        field: str,
        images: PromptImages | None,
    ) -> TokenizedPrompt:
        if template is None:
            raise InputError(field, f"cannot be a chat: {self._templates.why_none}. {_FIX}, or send a plain string.")
        if not chat.messages:
            raise InputError(field, "has no messages. Send at least one.")
        if taken := sorted(self._templates.reserved_kwargs.intersection(chat.template_arguments)):
            raise InputError("chat_template_kwargs", f"may not set {brief(taken[0])}. Remove it.")
        if template.is_literal and chat.template_arguments:
            problem = f"has no effect, as {field} is put in prompt_template and not in a chat template."
            raise InputError("chat_template_kwargs", f"{problem} Remove it.")
        if chat.reasoning_effort:
            arguments = template.effort_arguments(chat.reasoning_effort)
            # If the template has no variable for the effort, a reasoning model always reasons and any other never does.
            unmet = not arguments and (chat.reasoning_effort == "none") == bool(self.parser_config.thoughts)
            if unmet and chat.effort_field:
                raise InputError(chat.effort_field, "is not read by this model's chat template. Remove it.")
            chat = replace(chat, template_arguments={**arguments, **chat.template_arguments})
        chat = with_system(chat, self._system_prompt(chat))
        shown = self._templates.with_images.get(template) if images else None
        if images:
            named = field_names(template.source) if template.is_literal else ()
            _check_fields(chat.fields, named)
            chat = images.marked_chat(with_image_field(chat, template.source) if named else chat)
        if template.is_literal:
            chat = with_fields(chat, template.source, field)
        elif self._settings.chat_template_kwargs:
            chat = replace(chat, template_arguments={**self._settings.chat_template_kwargs, **chat.template_arguments})
        # The model's own template decides on the BOS, as it did in training. A processor adds the tokenizer's.
        prefix = (
            self._templates.formatted_prefix if template.is_literal else self._tokenizer.prefix_ids if images else ()
        )

        def tokenize(kept: Chat) -> TokenizedPrompt:
            format = images.format if images and shown else None
            text = render_chat(shown or template, kept, self._tokenizer.guard, self.parser_config, field, format)
            if not images:
                return self._tokenize(text, prefix, limit, field, escaped=True)
            text = text if shown else _placed(images, text, field)
            return self._tokenize_marked(text, images, prefix, limit, field, escaped=True)

        whole = tokenize(chat)
        if images and (unseen := images.unseen()):
            raise InputError(unseen.name, "is an image that the template leaves out. Put it in the last user turn.")
        if truncate and whole.num_tokens > limit:
            return truncate_chat(
                self._tokenizer.plain, chat.messages, limit, lambda kept: tokenize(replace(chat, messages=tuple(kept)))
            )
        return whole

    def _encode_raw(
        self, text: str, prefix: tuple[int, ...], limit: int, truncate: bool, field: str, head: str = ""
    ) -> TokenizedPrompt:
        def tokenize(kept: str) -> TokenizedPrompt:
            return self._tokenize(head + kept, prefix, limit, field)

        whole = tokenize(text)
        if truncate and whole.num_tokens > limit:
            return truncate_text(self._tokenizer.plain, text, limit, tokenize)
        return whole

    def _encode_ids(self, ids: tuple[int, ...], limit: int, truncate: bool) -> TokenizedPrompt:
        if len(ids) > limit:
            if not truncate:
                return TokenizedPrompt("", ids)
            kept = int(limit > 1 and ids[0] in self._tokenizer.prefix_ids)
            ids = (*ids[:kept], *ids[kept - limit :])
        return TokenizedPrompt(self._vocabulary.decode(ids), tuple(ids))

    def _tokenize_marked(
        self, marked: str, images: PromptImages, prefix: tuple[int, ...], limit: int, field: str, escaped: bool = False
    ) -> TokenizedPrompt:
        """Tokenise a rendered prompt that has its images' marks.

        A processor that takes the whole prompt gets it escaped, and tokenises it through the guard.
        """
        source, loaded = images.expanded(marked)
        tokenized = replace(self._tokenize(source, prefix, limit, field, escaped), images=loaded)
        if not loaded or tokenized.estimate:
            return tokenized

        def encode(text: str, adds_prefix: bool) -> tuple[int, ...]:
            return self._tokenize(text, prefix if adds_prefix else (), NO_LIMIT, field, escaped).ids

        if (inputs := images.reader.process(source, loaded, encode, field)) is None:
            return tokenized
        text = self._vocabulary.decode(inputs.token_ids)
        if self._tokenizer.guard.unescape(text) != text:  # the processor has tokenised by some other means
            problem = "has the text of a control token, which this model's processor cannot keep as text."
            raise InputError(field, f"{problem} Remove it.")
        return TokenizedPrompt(text, inputs.token_ids, images=loaded, image_inputs=inputs)

    def _tokenize(
        self, source: str, prefix: tuple[int, ...], limit: int, field: str, escaped: bool = False
    ) -> TokenizedPrompt:
        """Tokenise a rendered prompt, so that it starts with `prefix` and with the right number of BOS tokens."""
        count, templates = self._settings.bos_tokens, self._templates
        if count is not None and templates.turn_opener and source.startswith(templates.turn_opener):
            count += 1
        return self._with_bos(self._tokenize_text(source, prefix, limit, field, escaped), count)

    def _with_bos(self, prompt: TokenizedPrompt, count: int | None) -> TokenizedPrompt:
        """Return the prompt with `count` BOS tokens at its start. For None, a repeated BOS becomes one."""
        bos, ids = self._templates.bos_token_id, prompt.ids
        found = next((at for at, id in enumerate(ids) if id != bos), len(ids))
        count = min(found, 1) if count is None else count
        if bos is None or not ids or count == found:
            return prompt
        spelt = self._vocabulary.decode([bos])
        return TokenizedPrompt(spelt * count + prompt.text.replace(spelt, "", found), (bos,) * count + ids[found:])

    def _tokenize_text(
        self, source: str, prefix: tuple[int, ...], limit: int, field: str, escaped: bool = False
    ) -> TokenizedPrompt:
        """Tokenise a text, and put `prefix` before it unless it starts so already.

        `escaped` says that `source` has been through the guard. A text far over `limit` gets an estimate and no ids.
        """
        tokenizer = self._tokenizer
        text = tokenizer.guard.unescape(source) if escaped else source
        try:
            check_unicode(text)
        except ValueError:
            raise InputError(field, "is not valid Unicode: it has a lone surrogate. Remove it.") from None
        if estimate := estimate_if_far_over(tokenizer.plain, text, limit):
            return TokenizedPrompt(text, (), estimate)
        ids = tokenizer.encode_escaped(source) if escaped else tokenizer.plain.encode(text)
        if tuple(ids[: len(prefix)]) != prefix:
            ids, text = [*prefix, *ids], self._vocabulary.decode(prefix) + text
        return TokenizedPrompt(text, tuple(ids))


def _check_fields(fields: Mapping[str, Any], named: Collection[str]) -> None:
    """Raise InputError if a field outside `named` holds an image, which the model would never see."""
    for image in images_in(Text("", {name: value for name, value in fields.items() if name not in named})):
        raise InputError(image.name, "is an image, and no field of prompt_template has its name. Send it as `image`.")


def _placed(images: PromptImages, text: str, field: str) -> str:
    try:
        return images.placed(text)
    except ValueError as error:
        raise InputError(field, f"cannot be shown, as {error}. Send one image for each.") from None


def too_long(prompt: TokenizedPrompt, limit: int, truncated: bool) -> str:
    """Return the error message for a prompt that is over its limit."""
    count = f"{'about ' if prompt.estimate else ''}{prompt.num_tokens} tokens"
    if truncated:
        return (
            f"is too long even when truncated: what may not be cut, such as the template, images and the system "
            f"prompt, takes {count}, and the limit is {limit}. Shorten that, or allow more tokens."
        )
    return f"is too long: it has {count}, and the limit is {limit}. Shorten it, or set `truncate`."
