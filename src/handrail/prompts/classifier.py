"""Tokenises a classifier's input as in training. No reply follows, so the tokenizer's end token is kept."""

from dataclasses import replace
from typing import Any

from handrail.core.errors import InputError, PromptTooLongError
from handrail.core.prompt import Chat, Message, Prompt, Text
from handrail.core.settings import Settings
from handrail.prompts.images import ImageReader
from handrail.prompts.prompter import NO_LIMIT, Prompter, too_long
from handrail.prompts.truncation import TokenizedPrompt

_PAIR = ("text", "text_pair")
_LONGEST_TOKEN = 64  # a generous number of characters per token, so that a long text can be cut before it is tokenised

Ids = tuple[int, ...]


class ClassifierPrompter(Prompter):
    def __init__(self, tokenizer: Any, settings: Settings, images: ImageReader | str = "it is a classifier") -> None:
        super().__init__(tokenizer, settings, images)
        self._surroundings = {count: self._surrounding_ids(tokenizer, ("a", "b")[:count]) for count in (1, 2)}
        self._keeps_end = tokenizer.init_kwargs.get("truncation_side") == "left"

    @property
    def notes(self) -> tuple[str, ...]:
        """No notes, because those of a `Prompter` are about generating replies."""
        return ()

    def encode(
        self, prompt: Prompt, limit: int, truncate: bool, field: str, reader: ImageReader | str | None = None
    ) -> TokenizedPrompt:
        self._check_images(prompt, field, self._images)
        if isinstance(prompt, Chat):
            whole = replace(prompt, continue_final_message=False, add_generation_prompt=False)
            return super().encode(whole, limit, truncate, field)
        if not isinstance(prompt, Text):
            return super().encode(prompt, limit, truncate, field)
        if self._settings.prompt_template is not None:
            suffix = self._surroundings[1][-1]
            filled = super().encode(prompt, limit - len(suffix), truncate, field)
            return TokenizedPrompt(filled.text + self._vocabulary.decode(suffix), filled.ids + suffix)
        texts = _texts(prompt, field)
        if self._settings.prompt_format == "chat":  # a pair is then a question and its answer
            turns = (Message(role="assistant" if at else "user", content=text) for at, text in enumerate(texts))
            chat = Chat(tuple(turns), template_arguments=prompt.template_arguments, system_prompt=prompt.system_prompt)
            return self.encode(chat, limit, truncate, field)
        if prompt.template_arguments:
            raise InputError("chat_template_kwargs", f"has no effect, as {field} is not put in a template. Remove it.")
        if system_prompt := self._system_prompt(prompt):
            texts[0] = f"{system_prompt}\n\n{texts[0]}"
        encoded = self._encode_texts(texts, limit, truncate, field)
        if encoded.num_tokens > limit:
            raise PromptTooLongError(field, too_long(encoded, limit, truncate))
        if not encoded.ids:
            raise InputError(field, "has nothing that the tokenizer keeps. Send some text.")
        return encoded

    def _encode_texts(self, texts: list[str], limit: int, truncate: bool, field: str) -> TokenizedPrompt:
        prefix, *ends = self._surroundings[len(texts)]
        if truncate:
            texts = [self._cut(text, _LONGEST_TOKEN * limit) for text in texts]
        encoded = [self._tokenize_text(text, (), NO_LIMIT if truncate else limit, field) for text in texts]
        encoded = [self._with_bos(each, None) for each in encoded]
        if far_over := next((each for each in encoded if each.estimate), None):
            return far_over
        parts = [each.ids for each in encoded]
        if parts[0][: len(prefix)] == prefix:  # a chat that the caller has formatted already has its BOS
            parts[0] = parts[0][len(prefix) :]
        if (count := self._settings.bos_tokens) is not None and (bos := self._templates.bos_token_id) is not None:
            prefix = (bos,) * count + tuple(id for id in prefix if id != bos)
        if truncate:  # as transformers' longest_first: the shorter text takes up to half, and the longer the rest
            room = max(len(parts), limit - sum(map(len, (prefix, *ends))))
            for place, index in enumerate(sorted(range(len(parts)), key=lambda index: len(parts[index]))):
                parts[index] = self._cut(parts[index], room // (len(parts) - place))
                room -= len(parts[index])
        ids = (*prefix, *(id for part, end in zip(parts, ends, strict=True) for id in (*part, *end)))
        return TokenizedPrompt(self._vocabulary.decode(ids), ids)

    def _cut(self, items: Any, most: int) -> Any:
        return items[-most:] if self._keeps_end else items[:most]

    def _surrounding_ids(self, tokenizer: Any, texts: tuple[str, ...]) -> list[Ids]:
        """Return the special token ids that the tokenizer puts before, between and after these sample texts."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            rest = tuple(tokenizer.encode(*texts))
        else:
            encoding = backend.encode(*texts)
            rest = tuple(id for id, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real)
        frame = []
        for bare in map(self._tokenizer.plain.encode, texts):
            start = rest.index(bare[0]) if bare and bare[0] in rest else 0
            frame.append(rest[:start])
            rest = rest[start + len(bare) :]
        return [*frame, rest]


def _texts(prompt: Text, field: str) -> list[str]:
    if not prompt.fields:
        return [prompt.text]
    texts = [text for name in _PAIR if (text := prompt.fields.get(name)) is not None]
    is_text = [isinstance(text, str) and text.strip() for text in texts]
    if prompt.fields.get("text") is None or prompt.fields.keys() - set(_PAIR) or not all(is_text):
        shape = '{"text": ..., "text_pair": ...}, with strings that are not empty'
        raise InputError(field, f"as an object should be {shape}. For other fields, set prompt_template.")
    return texts
