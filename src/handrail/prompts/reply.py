"""The tokens that training would put after a prompt for a given reply."""

import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message, Prompt, Text
from handrail.prompts.prompter import Prompter

_QUESTION = Message(role="user", content="Zquser")


def reply_token_ids(
    prompter: Prompter, prompt: Prompt, prompt_text: str, reply: str, ends: Collection[int], default_end: int | None
) -> tuple[int, ...]:
    """Return the reply's tokens, up to the first of `ends` that the chat template writes, or else with `default_end`.

    A chat template may trim an answer, or write a space or an empty thought before it. So the reply is rendered as the
    answer in a sample chat, and that is used if the real prompt ends in the same way as the sample's. If a
    prompt in no chat template ends in a label such as `Answer:`, the reply follows it after a space.
    """
    is_text = prompter.is_raw(prompt) or prompter.uses_prompt_template(prompt)
    if is_text and prompt_text.endswith((":", "->", "[/INST]")) and not reply[:1].isspace():
        reply = f" {reply}"
    chat = Chat((_QUESTION,), template_arguments=prompt.template_arguments if isinstance(prompt, Text | Chat) else {})
    turns = (_QUESTION, Message(role="assistant", content=reply))
    whole = replace(chat, messages=turns, continue_final_message=False, add_generation_prompt=False)
    with suppress(InputError):
        asked, answered = (prompter.encode(each, sys.maxsize, False, "expected") for each in (chat, whole))
        start, opening = len(asked.ids), asked.text.rpartition(_QUESTION["content"])[2]
        stops = [at for at, token in enumerate(answered.ids) if at >= start and token in ends]
        if stops and prompt_text.endswith(opening) and answered.ids[:start] == asked.ids:
            return answered.ids[start : stops[0] + 1]
    return (*prompter.encode_reply(prompt_text, reply), *(() if default_end is None else [default_end]))
