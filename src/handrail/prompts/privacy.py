"""What of a prompt a caller may read back, and with whom each part of it is shared in the prefix cache."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from handrail.core.engine_request import CacheDivision
from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message, Prompt, Text, has_own_system
from handrail.core.request import Request
from handrail.core.sequences import common_length
from handrail.core.settings import Settings
from handrail.prompts.images import ImageReader, images_in
from handrail.prompts.prompter import NO_LIMIT, Prompter
from handrail.prompts.truncation import TokenizedPrompt

PLACEHOLDER = "[hidden by the server]"
# A question that starts with a token that no real question does. Its prompt diverges from a real prompt where the
# caller's question begins.
_PROBE = Message(role="user", content="\x7f")
WOULD_REVEAL = "would show text that the server adds to the prompt. The operator can allow that with reveal_prompt."
_REFUSAL = f"{WOULD_REVEAL} Otherwise remove it."


@dataclass(frozen=True, slots=True)
class VisiblePrompt:
    """A prompt as its caller may see it. If anything is hidden, PLACEHOLDER stands in the text and there are no ids."""

    text: str
    ids: tuple[int, ...]
    num_tokens: int  # the length of the real prompt, hidden parts included


class PromptPrivacy:
    """Hides the operator's prompt text from callers, and each caller's text from the others. It is thread-safe."""

    def __init__(self, prompter: Prompter, settings: Settings) -> None:
        self._prompter, self._settings = prompter, settings

    def check(self, request: Request) -> None:
        """Refuse a request for the logprobs of a prompt that has hidden text, since they spell that text out."""
        if request.params.prompt_logprobs and self._visible_form(request) is not request.prompt:
            raise InputError(request.prompt_logprobs_field, _REFUSAL)

    def visible(self, request: Request, real: TokenizedPrompt, images: ImageReader | None) -> VisiblePrompt:
        """Return what the routes that tokenise may show of `real`, which is the request's prompt."""
        shown = self._visible_form(request)
        if shown is request.prompt:
            return VisiblePrompt(real.text, real.ids, len(real.ids))
        text = self._encode(shown, request, real, images).text if shown else PLACEHOLDER
        return VisiblePrompt(text, (), len(real.ids))

    def echo(self, request: Request, real: TokenizedPrompt, images: ImageReader | None) -> str:
        """Return what `return_full_text` puts before the reply: a chat as it decodes, and a string as it was sent."""
        if not request.params.return_full_text:
            return ""
        settings = self._settings
        sent = None if settings.reveal_prompt else request.sent_prompt  # as it was before a hook changed it
        prompt = sent or request.prompt
        # An operator who turns `return_full_text` on for every reply has asked for the template to be repeated.
        shows_template = settings.reveal_prompt or bool(settings.return_full_text)
        if isinstance(prompt, Chat):
            if shown := self._visible_form(replace(request, prompt=prompt, sent_prompt=None), shows_template):
                ids = real.ids if shown is request.prompt else self._encode(shown, request, real, images).ids
                return self._prompter.decode(ids, request.params.skip_special_tokens)
        elif sent or not self._prompter.uses_prompt_template(prompt):
            return self._prompter.own_text(prompt)
        elif shows_template and isinstance(prompt, Text):
            return self._prompter.filled_template(prompt)
        raise InputError("return_full_text", _REFUSAL)

    def cache_divisions(self, request: Request, ids: tuple[int, ...]) -> tuple[CacheDivision, ...]:
        """Return the points at which a prompt's owner in the prefix cache changes.

        The operator's prefix is shared by all callers, and what follows only by callers with the same key. If the
        request names a `user`, the part after its system messages and tools is shared only with that user.
        """
        shared = min(self._shared_length(request.prompt, ids), len(ids) - 1)
        # A prompt that a hook has changed gets an owner of its own. A caller could otherwise guess the hook's text, and
        # tell from a cache hit that the guess was right.
        divisions = [CacheDivision(shared, json.dumps([request.credential, request.sent_prompt is not None]))]
        if request.user:
            opening = min(self._opening_length(request, ids), len(ids) - 1)
            divisions.append(CacheDivision(max(shared, opening), request.user))
        return tuple(divisions)

    def _visible_form(self, request: Request, shows_template: bool = False) -> Prompt | None:
        """Return the prompt itself, or a copy without the operator's system prompt, or None if all of it is hidden."""
        prompt = request.prompt
        if self._settings.reveal_prompt:
            return prompt
        if request.sent_prompt is not None or (self._uses_secret_template(prompt) and not shows_template):
            return None
        if isinstance(prompt, Text | Chat) and self._prompter.uses_system_prompt(prompt):
            return replace(prompt, system_prompt=PLACEHOLDER)
        return prompt

    def _uses_secret_template(self, prompt: Prompt) -> bool:
        """Return whether the settings write text into this prompt, other than through `system_prompt`."""
        settings = self._settings
        is_operators = settings.chat_template is not None or _has_text(settings.chat_template_kwargs)
        return self._prompter.uses_prompt_template(prompt) or (is_operators and not self._prompter.is_raw(prompt))

    def _encode(
        self, shown: Prompt, request: Request, real: TokenizedPrompt, images: ImageReader | None
    ) -> TokenizedPrompt:
        """Tokenise `shown`, the visible form of a prompt, and truncate it to about the length of the real prompt.

        If a hook has changed the prompt, the two lengths are unrelated, so nothing is truncated.
        """
        limit = len(real.ids) + 2 * len(PLACEHOLDER) if request.sent_prompt is None else NO_LIMIT
        return self._prompter.encode(shown, limit, True, request.field, images)

    def _shared_length(self, prompt: Prompt, ids: tuple[int, ...]) -> int:
        """Return how many tokens at the start are the same for all callers, because the operator wrote them.

        A prompt that puts its own text in the operator's place shares none. Its caller could otherwise guess the
        operator's text token by token, and read from `cached_tokens` how far the guess is right.
        """
        if not isinstance(prompt, Text | Chat) or has_own_system(prompt) or _has_text(prompt.template_arguments):
            return 0
        return common_length(ids, self._prompter.constant_prefix(prompt))

    def _opening_length(self, request: Request, ids: tuple[int, ...]) -> int:
        """Return how many tokens the opening system messages and the tools take, with all that comes before them."""
        prompt = request.prompt
        if isinstance(prompt, Chat):
            systems = tuple(takewhile(lambda message: message["role"] == "system", prompt.messages))
            probe: Text | Chat = replace(prompt, messages=(*systems, _PROBE))
            has_opening = bool(systems or request.offers_tools or prompt.system_prompt)
        elif isinstance(prompt, Text):
            probe, has_opening = replace(prompt, text=_PROBE["content"], images=()), bool(prompt.system_prompt)
        else:
            return 0
        if has_opening and not prompt.fields and not images_in(probe):
            with suppress(InputError):  # a template with several fields has no place for the probe
                return common_length(ids, self._prompter.encode(probe, NO_LIMIT, False, request.field).ids)
        return 0


def _has_text(template_arguments: Mapping[str, Any]) -> bool:
    return any(not isinstance(value, int | float | None) for value in template_arguments.values())
