"""The sandbox stops runaway templates, and renders ordinary ones exactly as transformers does."""

import inspect
import threading

import pytest
from jinja2 import TemplateError

from handrail.core.cancellation import Cancelled, run_cancellable
from handrail.core.errors import InputError, LoadError
from handrail.core.prompt import Text
from handrail.core.settings import Settings
from handrail.prompts import sandbox
from handrail.prompts.prompter import Prompter
from handrail.prompts.templates import JinjaRenderer, reserved_kwargs
from tests.support import templates
from tests.support.tokenizers import build

RUNAWAYS = [
    (templates.endless(), "limit of 0.3 s"),
    ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "limit of 0.3 s"),
    ("{{ 'a' * 100000000000000 }}", "16,000,000"),
    ("{{ (10 ** 14 * [0]) | length }}", "16,000,000"),
    ("{{ 'a' | center(100000000000000) }}", "16,000,000"),
    ("{{ 'a' | center(width=100000000000000) }}", "16,000,000"),
    ("{{ 'a'.ljust(100000000000000) }}", "16,000,000"),
    ("{% set n = namespace(s='a') %}{% for _ in range(26) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "16,000,000"),
    ("{% set n = namespace(s='a') %}{% for _ in range(26) %}{% set n.s = n.s + n.s %}{% endfor %}", "16,000,000"),
    ("{% set s = 'a' * 1000000 %}{% for _ in range(99) %}{{ s }}{% endfor %}", "16,000,000"),
    ("{% set s = 'a' * 1000000 %}{% set t %}{% for _ in range(99) %}{{ s }}{% endfor %}{% endset %}", "16,000,000"),
    ("{{ 9 ** 999999 > 1 }}", "65,536 bits"),
    ("{% set n = namespace(x=3) %}{% for _ in range(20) %}{% set n.x = n.x * n.x %}{% endfor %}", "65,536 bits"),
]


def encode(prompter, text):
    return prompter.encode(Text(text), 1000, True, "inputs").text


@pytest.mark.parametrize(("runaway", "limit"), RUNAWAYS, ids=range(len(RUNAWAYS)))
def test_a_runaway_fails_the_load_or_the_one_chat_that_starts_it(monkeypatch, runaway, limit):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.3 if limit.endswith(" s") else 60)
    with pytest.raises(LoadError, match=limit):
        Prompter(build("bytes", runaway + templates.PLAIN), Settings())
    prompter = Prompter(build("bytes", templates.on_word("run", runaway)), Settings())
    with pytest.raises(InputError, match=limit):
        encode(prompter, "run")
    assert "walk" in encode(prompter, "walk")


def test_a_template_that_runs_away_on_some_chats_of_the_load_can_be_set_aside():
    tokenizer = build("bytes", "{{ 'a' * 10 ** 14 if not add_generation_prompt }}" + templates.PLAIN)
    with pytest.raises(LoadError, match="limit"):
        Prompter(tokenizer, Settings())
    assert encode(Prompter(tokenizer, Settings(prompt_template="Q: {input}")), "Hi") == "<s>Q: Hi"


def test_a_long_chat_is_no_runaway(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 1000)
    assert "why?" in encode(Prompter(build("bytes", templates.PLAIN), Settings()), "hello " * 9000 + "why?")


def test_a_template_stops_when_it_is_cancelled():
    prompter = Prompter(build("bytes", templates.on_word("run", templates.endless())), Settings())
    (cancelled := threading.Event()).set()
    with pytest.raises(Cancelled):
        run_cancellable(lambda: encode(prompter, "run"), cancelled)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ loop.length }}{{ loop.revindex }}{{ loop.last }}{{ loop.nextitem }}{% endfor %}",
        "{% for m in missing %}a{% else %}b{% endfor %}{% for k, v in messages[0].items() if v %}{{ k }}{% endfor %}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x * 2 ** 3 }}{% endfor %}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
        "{% for m in messages %}\n  {% generation %}{{ m.content + eos_token }}{% endgeneration %}\n{% endfor %}",
        "{% macro f(a) %}{{ a }}{{ caller() }}{% endmacro %}{% call f('-' * 3) %}{{ '%s' % 1 }}{% endcall %}",
        "{% filter upper | indent(2) %}a\nb{% endfilter %}{% set s | trim %} c {% endset %}{{ s.rjust(3, '.') }}",
        "{{ messages | tojson(indent=2) }}{{ tools }}{{ documents }}{{ extra }}{{ strftime_now('%%') }}",
        "{% if false %}{{ 1 | unknown }}{% endif %}{{ (missing | default([1]) + [2]) | join(',') }}{{ 2 ** -1 }}",
        "{{ messages | tojson(true, none, (',', ':')) }}{{ messages | tojson(sort_keys=true) }}",
        "{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ dict(messages[0], a=1) }}{{ dict.fromkeys(['a'], 1) }}",
        "{% set n = namespace({'a': 1}, b=2) %}{% set n.a = n.a + n.b %}{{ n.a }}{{ n.c is defined }}",
    ],
    ids=range(13),
)
def test_a_template_renders_as_in_transformers(source):
    tokenizer = build("bytes", source)
    messages = [{"role": "user", "content": "é<"}, {"role": "assistant", "content": "b"}]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, extra=7)
    assert JinjaRenderer(tokenizer, source).render(messages, None, False, {"extra": 7}) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('No.') }}",
        "{{ messages.pop() }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
    ],
)
def test_a_template_that_refuses_or_oversteps_fails(source):
    with pytest.raises(TemplateError):
        JinjaRenderer(build(), source).render([{"role": "user", "content": "a"}], None, False, {})


def test_every_option_of_transformers_is_reserved():
    tokenizer = build()
    options = inspect.signature(tokenizer.apply_chat_template).parameters
    assert options.keys() - reserved_kwargs(tokenizer) == {"documents"}


def test_a_tokenizer_with_its_own_way_of_templating_keeps_it():
    tokenizer = build("bytes", "{{ extra }}" + templates.PLAIN)
    inherited = tokenizer.apply_chat_template
    tokenizer.apply_chat_template = lambda messages, **options: inherited(messages, extra="Mine.", **options)
    assert encode(Prompter(tokenizer, Settings()), "Hi").startswith("Mine.")
