"""What the requests of one call share, and what `return_full_text` repeats."""

from contextlib import closing
from unittest.mock import Mock

import pytest

from handrail.core.errors import InputError
from handrail.core.prompt import Text
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.protocols.openai import ChatCompletionRequest
from tests.support import templates
from tests.support.scripted import scripted
from tests.support.tokenizers import build


@pytest.fixture
def service():
    with closing(scripted(build(template=templates.PLAIN), max_top_tokens=100)[0]) as service:
        yield service


def choices(service, **body):
    body["messages"] = [{"role": "user", "content": "Hi"}]
    return ChatCompletionRequest.parse(body, service.settings).to_requests(service.settings)


def test_choices_are_tokenised_and_compiled_once_and_answer_as_if_alone(service, monkeypatch):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 3}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    queries = choices(service, n=5, seed=7, max_tokens=12, response_format=form)
    alone = [service.generate(choices(service, seed=7 + n, max_tokens=12, response_format=form))[0] for n in range(5)]
    monkeypatch.setattr(service.prompter, "encode", encode := Mock(wraps=service.prompter.encode))
    monkeypatch.setattr(
        grammars := service.find_version().loaded.grammars, "compile", compile := Mock(wraps=grammars.compile)
    )
    together = service.generate(queries)
    assert (encode.call_count, compile.call_count) == (1, 1)
    assert [(one.seed, one.text) for one in together] == [(one.seed, one.text) for one in alone]
    assert len({one.text for one in together}) > 1


def test_choices_without_a_seed_each_draw_their_own(service):
    assert len({one.params.seed for one in service.prepare(choices(service, n=5))}) == 5


def test_queries_that_share_only_a_prompt_keep_what_is_their_own(service):
    prompt, short = Text("Hi"), SamplingParams(max_new_tokens=2)
    queries = [Request(prompt), Request(prompt, short), Request(prompt, short, Grammar("regex", "a"))]
    requests = service.prepare(queries)
    assert [(one.params.max_new_tokens, bool(one.engine_request.constraint)) for one in requests] == [
        (512, False),
        (2, False),
        (2, True),
    ]


def test_top_tokens_are_limited_over_a_call_by_what_is_made(service):
    def complete(**body):
        return service.generate(choices(service, logprobs=True, top_logprobs=10, **body))

    with pytest.raises(InputError, match="100 top tokens .*max_top_tokens"):
        complete(n=2, max_tokens=6, ignore_eos=True)
    assert [len(one.tokens) for one in complete(n=2, max_tokens=5, ignore_eos=True)] == [5, 5]
    assert complete(temperature=0)[0].finish_reason == "eos_token"  # though it might have filled the context


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("### Notes", {}),
        ("### Question:\nWhy?", {}),
        ("<|open|>user\nHi", {}),
        ("So: ANSWER", {"prompt_markers": ["answer"]}),
        ("### Question:\nWhy?", {"prompt_format": "chat"}),
        ("Hi", {"prompt_format": "raw"}),
    ],
)
def test_the_echo_is_what_the_model_saw(text, settings):
    template = "### Question:\n{input}\n\n### Answer:\n"
    settings = {"prompt_template": template, "reveal_prompt": True, **settings}
    with closing(scripted(build(template=templates.PLAIN), **settings)[0]) as service:
        [prepared] = service.prepare([Request(Text(text), SamplingParams(return_full_text=True, max_new_tokens=1))])
        assert next(service.outputs([prepared])).echo == prepared.prompt_text.removeprefix("<s>")
