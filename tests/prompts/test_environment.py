"""What a template may use beyond plain Jinja, against transformers."""

import inspect

import pytest
from jinja2.exceptions import TemplateError

from handrail.prompts.templates import JinjaRenderer, reserved_kwargs
from tests.support.tokenizers import build

CHAT = [{"role": "user", "content": "<é> & 'a'"}, {"role": "assistant", "content": "b"}]


def render(source):
    return JinjaRenderer(build(), source).render(CHAT, None, False, {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
        "{{ messages | tojson(true, none, (',', ':')) }}",
        "  {% if true %}\n a\n  {% endif %}\n b\n",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{% for m in messages %}{% generation %}\n{% set x = loop.index %}{{ x }}{% endgeneration %}{{ x }}{% endfor %}",
        "{{ strftime_now('%Y') }}",
        "{{ dict(messages[0], a=1) }}{{ dict.fromkeys(['a'], 1) }}",
        "{% set n = namespace({'a': 1}, self=2) %}{% set n.a = n.a + n.self %}{{ n.a }}{{ n.b is defined }}",
    ],
)
def test_a_template_renders_as_in_transformers(source):
    assert render(source) == build().apply_chat_template(CHAT, chat_template=source, tokenize=False)


def test_a_template_can_refuse():
    with pytest.raises(TemplateError, match="^No.$"):
        render("{{ raise_exception('No.') }}")


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.pop() }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
    ],
)
def test_a_template_can_neither_change_its_input_nor_plant_a_special_method(source):
    with pytest.raises(TemplateError):
        render(source)


def test_every_option_of_transformers_is_reserved():
    tokenizer = build()
    assert set(inspect.signature(tokenizer.apply_chat_template).parameters) - reserved_kwargs(tokenizer) == {
        "documents"
    }
