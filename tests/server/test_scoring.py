"""Prompts that are only read: scored as evaluation harnesses do it, or put in the prefix cache."""

from contextlib import closing

import pytest
import torch

from handrail.service.assembly import load_service
from tests.support.models import logits_of, small_tokenizer, tiny
from tests.support.server import CONTEXT, parrot_service, say, serving

pytestmark = pytest.mark.once

PATH = "/v1/completions"
SCORED = {"echo": True, "logprobs": 2, "temperature": 0}
LONG = "The capital of France is Paris, and that of Norway is Oslo. " * 6  # scoring it takes several steps


@pytest.fixture(scope="module", params=["fused", "packed", "sequential"])
def real(request, tiny_repo):
    with closing(load_service(str(tiny_repo), {"runner": request.param})) as service, serving(service) as live:
        yield live


def test_a_batch_of_token_ids_gets_transformers_own_scores(real):
    prompts = [small_tokenizer().encode(text) for text in (LONG, "Oslo is", "a")]
    reply = real.post(PATH, prompt=prompts, max_tokens=0, **SCORED).json()
    assert reply["usage"]["completion_tokens"] == 0
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        expected, found = torch.tensor(logits_of(tiny(), ids)).log_softmax(-1)[:-1], choice["logprobs"]
        assert (choice["text"], choice["finish_reason"]) == (small_tokenizer().decode(ids), "length")
        assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
        own = [row[id].item() for row, id in zip(expected, ids[1:], strict=True)]
        assert found["token_logprobs"][1:] == pytest.approx(own, abs=1e-3)
        for top, row in zip(found["top_logprobs"][1:], expected, strict=True):
            assert sorted(top.values(), reverse=True)[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)


def test_a_prompt_that_is_only_scored_may_fill_the_context(real):
    ids = [5] * real.state.service.info.context_length
    assert real.post(PATH, prompt=ids, max_tokens=1).status_code == 400
    assert real.post(PATH, prompt=ids, max_tokens=0).json()["usage"]["total_tokens"] == len(ids)


def test_a_prewarmed_prompt_is_cached_for_its_own_salt_alone(real):
    def cached(salt):
        usage = real.post("/v1/messages", messages=say(LONG), max_tokens=0, cache_salt=salt).json()["usage"]
        assert usage["output_tokens"] == 0
        return usage["cache_read_input_tokens"]

    warm = real.post("/v1/responses", input=say(LONG), cache_salt="a", prompt_cache_options={"prewarm": True}).json()
    assert (warm["status"], warm["output"]) == ("completed", [])
    shareable = warm["usage"]["input_tokens"] - 1 if real.state.service.engine.capabilities.paged else 0
    assert [cached("a"), cached("b"), cached(None)] == [shareable, 0, 0]


def test_the_last_entry_is_the_new_token_even_if_that_ends_the_reply(live):
    [choice] = live.post(PATH, prompt="Now say:", max_tokens=1, **SCORED).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Now say:", ["Now", " say", ":", "<|im_end|>"])


@pytest.mark.parametrize(
    ("path", "body", "last"),
    [
        (PATH, {"prompt": "a", "echo": True, "max_tokens": 0}, "[DONE]"),
        ("/v1/messages", {"messages": say("a"), "max_tokens": 0}, {"type": "message_stop"}),
    ],
)
def test_a_stream_of_no_tokens_ends(live, path, body, last):
    assert live.events(path, **body, stream=True)[-1] == last


def test_echoes_are_bounded_before_any_work_is_done(checkpoint):
    service, _ = parrot_service(
        checkpoint, max_top_tokens=100, max_body_bytes=CONTEXT, clamp={"max_new_tokens": [1, 9]}
    )
    with closing(service), serving(service) as live:

        def refusal(**body):
            steps, reply = live.engine.stats.steps, live.post(PATH, echo=True, max_tokens=0, **body).json()
            assert ("error" in reply) == (live.engine.stats.steps == steps)
            return reply["error"]["message"] if "error" in reply else reply["usage"]["completion_tokens"]

        assert refusal(prompt=[5] * 10, n=5, logprobs=2) == refusal(prompt="a" * 1000, n=9) == 0
        assert "max_top_tokens" in refusal(prompt=[5] * 10, n=6, logprobs=2)
        assert "max_top_tokens" in refusal(prompt=[5] * 10, n=11, logprobs=0)
        assert "max_body_bytes" in refusal(prompt="a" * 1000, n=10, truncate=1)
