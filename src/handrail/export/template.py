"""Writes a Jinja chat template that does by itself what Handrail's settings and repairs do to a chat.

The model's own template is kept as it is, after some lines that rewrite `messages` and set its variables. Those lines
use only the part of Jinja that llama.cpp also implements.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from handrail.core.errors import InputError
from handrail.core.prompt_template import fill, text_field
from handrail.export.samples import turns
from handrail.export.served import ServedModel
from handrail.prompts.templates import ChatTemplate, JinjaRenderer, UnusableTemplateError, template_sources

_MARK = "\0"  # stands for the caller's text, as no setting can hold it
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
# Ways to start a prompt, of which the first that gives Handrail's number of BOS tokens is taken.
_STARTS = ("", "{{- bos_token -}}\n", "{{- bos_token + bos_token -}}\n", '{%- set bos_token = "" -%}\n')
_ADD_SYSTEM = """{%- set handrail = namespace(has_system=false) -%}
{%- for turn in messages -%}
    {%- if turn["role"] == "system" -%}{%- set handrail.has_system = true -%}{%- endif -%}
{%- endfor -%}
{%- if not handrail.has_system -%}
    {%- set messages = [{"role": "system", "content": SYSTEM}] + messages -%}
{%- endif -%}
"""
_SYSTEM_INTO_USER = """{%- if messages | length > 1 and messages[0]["role"] == "system" and messages[1]["content"] is string -%}
    {%- set messages = [{"role": "user", "content": messages[0]["content"] + "\\n\\n" + messages[1]["content"]}] + messages[2:] -%}
{%- endif -%}
"""  # noqa: E501
_RESHAPE = """{%- set handrail = namespace(turns=[]) -%}
{%- for turn in messages -%}
    {%- set handrail.turns = handrail.turns + [TURN] -%}
{%- endfor -%}
{%- set messages = handrail.turns -%}
"""
_SPEAKER = '("human" if turn["role"] == "user" else ("gpt" if turn["role"] == "assistant" else turn["role"]))'
_WITH_SPEAKER = '{"role": WHO, "from": WHO, "content": turn["content"], "value": turn["content"]}'
# A turn in each `MessageFormat` but the usual one.
_TURNS = {
    "sharegpt": _WITH_SPEAKER.replace("WHO", _SPEAKER),
    "from": _WITH_SPEAKER.replace("WHO", 'turn["role"]'),
    "parts": '({"role": turn["role"], "content": [{"type": "text", "text": turn["content"]}]} '
    'if turn["content"] is string and turn["tool_calls"] is not defined else turn)',
}


def exported_templates(served: ServedModel) -> dict[str, str]:
    """Return the chat template as "default", and any separate one for tools as "tool_use". A model may have neither."""
    checkpoint, template = served.checkpoint, served.templates.for_chats
    own, for_tools = template_sources(checkpoint.settings.chat_template or checkpoint.tokenizer.chat_template)
    if template and template.is_literal and takes_plain_text(template.source):
        default: str | None = _with_bos(served, _preamble(served, template) + _literal(served, template.source))
    else:
        default = own and with_settings(served, own)
    found = {"default": default, "tool_use": for_tools and with_settings(served, for_tools, needs_tools=True)}
    return {name: source for name, source in found.items() if source}


def takes_plain_text(prompt_template: str) -> bool:
    """Return whether a user's turn is enough to fill a `prompt_template`. A chat has no place for further fields."""
    return text_field(prompt_template, {}) is not None


def with_settings(served: ServedModel, source: str, needs_tools: bool = False) -> str:
    """Return one of the model's Jinja templates with the system prompt, the variables and the repairs in it."""
    checkpoint = served.checkpoint
    variables = checkpoint.settings.chat_template_kwargs
    try:
        template = ChatTemplate(JinjaRenderer(checkpoint.tokenizer, source), dict(variables), needs_tools=needs_tools)
    except UnusableTemplateError:
        return source
    defaults = "".join(
        f"{{%- if {name} is not defined -%}}{{%- set {name} = {_constant(value)} -%}}{{%- endif -%}}\n"
        for name, value in variables.items()
        if name.isidentifier()
    )
    if not (preamble := defaults + _preamble(served, template)) and checkpoint.settings.bos_tokens is None:
        return source
    # The preamble's last tag strips the whitespace after it, and this one keeps it from the template's own.
    return _with_bos(served, f"{preamble}{{#- The model's own template follows. #}}\n{source}")


def _preamble(served: ServedModel, template: ChatTemplate) -> str:
    lines = ""
    if system := served.checkpoint.settings.system_prompt:
        lines += _ADD_SYSTEM.replace("SYSTEM", _constant(system))
    if not template.supports.system:
        lines += _SYSTEM_INTO_USER
    if turn := _TURNS.get(template.message_format.keys):
        lines += _RESHAPE.replace("TURN", turn)
    return lines


def _literal(served: ServedModel, prompt_template: str) -> str:
    """Return `prompt_template` as Jinja. It wraps each user turn, and the EOS token ends each answer."""
    pieces = fill(prompt_template, {text_field(prompt_template, {}) or "": _MARK}).split(_MARK)
    asked = ' + turn["content"] + '.join(map(_constant, pieces))
    end = _constant(served.checkpoint.tokenizer.eos_token or "\n")
    return (
        '{%- for turn in messages -%}\n    {%- if turn["role"] == "assistant" -%}\n'
        f'        {{{{- turn["content"] + {end} -}}}}\n    {{%- else -%}}\n        {{{{- {asked} -}}}}\n'
        "    {%- endif -%}\n{%- endfor -%}"
    )


def _with_bos(served: ServedModel, source: str) -> str:
    """Return the template, changed if need be to start a prompt with as many BOS tokens as Handrail does."""
    tokenizer, chat = served.checkpoint.tokenizer, turns("Hello")
    with suppress(InputError):
        wanted = list(served.prompt(chat).ids)
        for start in _STARTS:
            with suppress(Exception):  # a template is the model's own code, and the export's check reports a failure
                text = JinjaRenderer(tokenizer, start + source).render([dict(chat[0])], None, True, {})
                if served.templates.tokenizer.plain.encode(text) == wanted:
                    return start + source
    return source


def _constant(value: Any) -> str:
    """Return a JSON value as a Jinja expression. Inside a string, braces and tags are only text."""
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_constant(key)}: {_constant(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_constant, value)) + "]"
    return "none" if value is None else json.dumps(value) if isinstance(value, int | float) else _constant(str(value))
