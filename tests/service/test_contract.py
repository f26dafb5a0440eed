"""What `Service` promises, tried on each class that implements it. The expected values come from transformers."""

import inspect
import queue
import shutil
from contextlib import ExitStack, closing
from dataclasses import FrozenInstanceError
from types import SimpleNamespace

import pytest
import torch

from handrail.core.errors import ClosedError, InputError, OverloadedError, PromptTooLongError, UnknownModelError
from handrail.core.output import join_outputs
from handrail.core.prompt import RawText, TokenIds
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.outputs.regions import THINK
from handrail.service.assembly import load_service
from handrail.service.call import Call
from handrail.service.hooks.methods import Hooks
from handrail.service.hooks.service import HookedService
from handrail.service.interface import Service
from handrail.service.local import LocalService
from handrail.service.worker.remote import RemoteService
from tests.support.server import wait_until
from tests.support.uploads import small, upload_adapter

pytestmark = pytest.mark.once

CONTEXT = 4096
SETTINGS = {"served_name": "tiny", "max_queue": 8, "fixed": ["presence_penalty"], "presence_penalty": 0}
IDS = (40, 41, 42, 43)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("contract")
    adapted = upload_adapter(root / "acme", root / "base", model=small(max_position_embeddings=CONTEXT))
    return SimpleNamespace(base=str(root / "base"), acme=str(root / "acme"), adapted=adapted)


def with_hooks(inner):
    """Wrap a service in hooks that change nothing. One stores on its request a value that cannot be pickled."""

    def preprocess(request):
        request.unchanged = lambda text: text

    def postprocess_stream(request, pieces):
        return map(request.unchanged, pieces)

    cleanup = ExitStack()
    cleanup.callback(inner.close)
    unfiltered = frozenset({"tokens", "labels"})
    hooks = Hooks(cleanup.close, preprocess=preprocess, postprocess_stream=postprocess_stream, unfiltered=unfiltered)
    return HookedService(inner, hooks, cleanup)


@pytest.fixture(scope="module", params=["local", "hooked", "remote", "hooked remote"])
def service(request, files, tmp_path_factory):
    if "remote" in request.param:
        service = RemoteService(files.base, SETTINGS, tmp_path_factory.mktemp("site"))
    else:
        service = load_service(files.base, SETTINGS)
    with closing(with_hooks(service) if "hooked" in request.param else service) as service:
        yield service


def ask(max_new_tokens=5, **fields):
    return Request(TokenIds(IDS), SamplingParams(max_new_tokens=max_new_tokens, ignore_eos=True), **fields)


def token_ids(output):
    return [token.id for token in output.tokens]


@torch.no_grad()
def logprobs(files, ids, adapted=False):
    """Return the logprobs that transformers gives the token after each position."""
    with ExitStack() if adapted else files.adapted.disable_adapter():
        return files.adapted(torch.tensor([ids])).logits[0].log_softmax(-1)


def greedy(files, adapted=False):
    ids = list(IDS)
    for _ in range(5):
        ids.append(int(logprobs(files, ids, adapted)[-1].argmax()))
    return ids[len(IDS) :]


@pytest.mark.parametrize("cls", [LocalService, HookedService, RemoteService])
def test_each_class_defines_every_method_itself(cls):
    """A method that a class left out would be inherited from the protocol, and do nothing."""
    methods = {name for name, value in vars(Service).items() if inspect.isfunction(value) and name[0] != "_"}
    assert methods - vars(cls).keys() == {"outputs", "generate"}


def test_it_describes_its_model(service):
    info = service.info
    assert (info.name, info.runner, info.plan["runner"]) == ("tiny", "fused", "fused")
    assert (info.context_length, info.max_input_tokens, service.settings.max_queue) == (CONTEXT, CONTEXT - 1, 8)
    assert (info.takes_images, info.classifier, service.custom) == (False, None, None)
    assert THINK in service.chat_regions()
    with pytest.raises(FrozenInstanceError):
        info.name = "other"


def test_a_reply_is_the_same_whole_or_streamed(service, files):
    steps = service.engine_status().stats.steps
    [whole] = service.generate([ask()])
    wait_until(lambda: service.engine_status().stats.steps > steps)
    assert (token_ids(whole), whole.finish_reason) == (greedy(files), "length")
    assert (whole.model, whole.fingerprint) == ("tiny", service.list_models()[0].fingerprint)
    parts = list(service.outputs(service.prepare([ask(stream=True)])))
    assert len(parts) >= 5 and [part.finished for part in parts].count(True) == 1 and parts[-1].finished
    assert (token_ids(join_outputs(parts)), join_outputs(parts).text) == (token_ids(whole), whole.text)
    [unstreamed] = service.outputs([service.prepare([ask(stream=True)])[0].with_stream(False)])
    assert unstreamed.text == whole.text


def test_each_reply_is_prepared_with_its_own_seed_and_grammar(service):
    params = SamplingParams(seed=7, do_sample=True, max_new_tokens=9)
    prepared = service.prepare([Request(TokenIds(IDS), params, Grammar("regex", "[a-f]{5}"), n=3)])
    assert [(each.params.seed, each.prompt_token_ids) for each in prepared] == [(7, IDS), (8, IDS), (9, IDS)]
    texts = {output.text for output in service.outputs(prepared)}
    assert len(texts) == 3 and all(len(text) == 5 and set(text) <= set("abcdef") for text in texts)


def test_preprocessing_ahead_gives_the_same_prompt(service):
    started = service.start_preprocess([ask()])
    assert (started is not None) == isinstance(service, HookedService)
    if started:
        assert started.result().prepare()[0].prompt_token_ids == started.result().tokenize().ids == IDS


def test_it_scores_labels_and_a_given_reply(service, files):
    [prepared] = service.prepare([ask()])
    scores = {}
    for reply in ("ab", "cd"):
        scoring = service.prepare_scoring(prepared, reply, None)
        ids, [output] = scoring.prompt_token_ids, service.outputs([scoring])
        assert ids[: len(IDS)] == IDS and service.decode(ids[len(IDS) :]) == reply
        scores[reply] = logprobs(files, ids)[range(len(IDS) - 1, len(ids) - 1), ids[len(IDS) :]]
        assert [token.logprob for token in output.prefill[1:]] == pytest.approx(scores[reply].tolist(), abs=1e-4)
    assert service.prepare_scoring(prepared, "a" * CONTEXT, None) is None
    [ranked] = service.generate([ask(candidate_labels=tuple(scores))])
    shares = torch.stack([each.sum() for each in scores.values()]).softmax(0).tolist()
    assert {each["label"]: each["score"] for each in ranked.labels} == pytest.approx(
        dict(zip(scores, shares, strict=True)), abs=1e-4
    )


def test_it_tokenises_a_prompt_that_it_would_refuse(service):
    shown = service.tokenize(Request(RawText("Hi")))
    assert service.decode(shown.ids) == shown.text and shown.text.endswith("Hi")
    assert [token.id for token in service.token_offsets(shown.text, shown.ids)] == list(shown.ids)
    long = Request(TokenIds(IDS * CONTEXT))
    assert service.tokenize(long).num_tokens == len(IDS) * CONTEXT
    with pytest.raises(PromptTooLongError):
        service.prepare([long])


def test_a_fixed_setting_is_kept_on_every_way_in(service):
    request = Request(TokenIds(IDS), SamplingParams(presence_penalty=1))
    for method in (service.check_fixed, service.tokenize, lambda request: service.prepare([request])):
        with pytest.raises(InputError, match="presence_penalty.*fixed"):
            method(request)


def test_a_prepared_request_keeps_an_adapter_that_is_unloaded(service, files):
    identity = service.load_adapter("acme", files.acme)
    assert service.list_models()[1:] == [identity] == [service.find_version("acme").identity]
    [prepared] = service.prepare([ask(model="acme")])
    assert service.unload_adapter("acme") == prepared.identity == identity
    assert [each.name for each in service.list_models()] == ["tiny"]
    with pytest.raises(UnknownModelError):
        service.find_version(model="acme")
    [output] = service.outputs([prepared])
    assert output.model == "acme" and token_ids(output) == greedy(files, adapted=True) != greedy(files)


def test_an_adapters_own_settings_parse_answer_and_shape_its_payloads(service, files, tmp_path):
    own = shutil.copytree(files.acme, tmp_path / "own")
    (own / "handrail.toml").write_text('prompt_template = "{a}+{b}"\nreply_format = "object"\nmax_new_tokens = 2')
    service.load_adapter("own", str(own))
    call = Call(service, {"a": "1", "b": "2", "adapter_id": "own", "details": True, "ignore_eos": True})
    requests = call.parse()
    service.unload_adapter("own")  # the requests keep the version whose settings parsed them
    [prepared] = service.prepare(requests)
    reply = call.respond([prepared], list(service.outputs([prepared])))
    assert (prepared.prompt_text, reply["generated_tokens"]) == ("1+2", 2)
    expected = logprobs(files, prepared.prompt_token_ids, adapted=True)[-1].max()
    assert reply["details"]["tokens"][0]["logprob"] == pytest.approx(float(expected), abs=1e-3)


def test_a_call_is_queued_whole_or_not_at_all_and_cancelling_ends_each_request_once(service):
    outputs = queue.SimpleQueue()
    with pytest.raises(OverloadedError):
        service.submit([*service.prepare([ask(n=8, convention="openai")]), *service.prepare([ask()])], outputs.put)
    cancel = service.submit(service.prepare([ask(CONTEXT, n=3, convention="openai")]), outputs.put)
    cancel()
    endings = [outputs.get(timeout=20) for _ in range(3)]
    assert sorted((each.index, each.finish_reason) for each in endings) == [(n, "cancelled") for n in range(3)]
    wait_until(lambda: service.engine_status().scheduler_stats.running == 0)
    assert outputs.empty()


def test_it_is_healthy_until_it_is_closed(service):
    """This must be the last test that uses the service."""
    service.expect_grammars()
    service.check_health()
    assert service.probe() and service.engine_status().healthy
    service.close()
    assert not service.engine_status().healthy
    for method in (service.check_health, service.probe, lambda: service.generate([ask()])):
        with pytest.raises(ClosedError):
            method()
