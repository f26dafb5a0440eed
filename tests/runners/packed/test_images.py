"""Image spans and multi-axis positions, taken from what transformers' wrapper hands its text model."""

import copy
import functools
import itertools
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from handrail.checkpoint.versions import IS_5
from handrail.core.engine_request import EngineRequest, ImageSpan
from handrail.core.errors import InputError
from handrail.core.runner import Work
from tests.support import families
from tests.support.runners import as_on_a_gpu, captured_runner, family, record_and_replay, runner_for, serve, text
from tests.support.uploads import ROWS
from tests.support.vision import FAMILIES, Oracle, random_image

REPLY = (7, 8, 9)
CONTEXT = 256


@functools.cache
def example(name, images=2):
    """The model, a request, its tokens with a reply's, and transformers' logits for all of them."""
    if name not in FAMILIES:
        pytest.skip(f"this transformers has no {name}")
    with tempfile.TemporaryDirectory() as folder:
        oracle = Oracle(name, Path(folder))
    if name == "gemma3" and not IS_5:
        images = 1  # 4.51 lets the tokens of one image see those of the next
    inputs = oracle.inputs([["a", random_image(0), "b", random_image(1, (24, 32))][: 2 * images]], REPLY)
    model, given = oracle.model, {}
    decoder = next(module for module in model.modules() if hasattr(module, "embed_tokens"))
    with torch.no_grad(), decoder.register_forward_pre_hook(lambda _, __, it: given.update(it), with_kwargs=True):
        logits = model(**inputs, use_cache=False).logits[0]
    ids, spans, done = inputs["input_ids"][0].tolist(), [], 0
    for is_image, group in itertools.groupby(range(len(ids)), lambda at: ids[at] == ROWS):
        if is_image:
            own, deepstack = list(group), given.get("deepstack_visual_embeds")
            deepstack = deepstack and torch.stack(deepstack)[:, done : done + len(own)].numpy()
            spans.append(
                ImageSpan(str(done), own[0], given["inputs_embeds"][0, own].numpy(), deepstack, "gemma" in name)
            )
            done += len(own)
    positions = given["position_ids"][-3:, 0, : -len(REPLY)].numpy() if "qwen" in name else None
    request = replace(
        EngineRequest.from_token_ids(ids[: -len(REPLY)]), image_spans=tuple(spans), rope_positions=positions
    )
    return model, request, ids, logits


def works_of(request, ids, cuts, sequence=0):
    """They end at the cuts, at the end of the prompt, and then at each token of the reply."""
    stops = sorted({0, *cuts, *range(len(request.prompt_token_ids), len(ids) + 1)})
    blocks = range(16 * sequence, 16 * sequence + 16)[::-1]
    for step, (start, stop) in enumerate(itertools.pairwise(stops)):
        states = {"state_source": 2 * sequence + (step - 1) % 2 if step else None}
        states["state_targets"] = ((stop, 2 * sequence + step % 2),)
        yield Work(sequence, request, ids, start, stop, blocks, score=True, window_table=blocks, **states)


def cuts_in(request):
    """Inside the first span, or where it is bidirectional, just before it."""
    span = request.image_spans[0]
    return [span.start - 1 if span.bidirectional else span.start + 2]


def assert_near(found, expected):
    np.testing.assert_allclose(torch.cat(found).cpu(), expected, atol=3e-4)


def assert_beside_text(runner, model, request, ids, expected):
    """The text comes first in each step, so that the image's rows are not its positions."""
    words = text(7)
    beside = works_of(EngineRequest.from_token_ids(words[:4]), words, [2], sequence=1)
    found = []
    for other, work in itertools.zip_longest(beside, works_of(request, ids, cuts_in(request))):
        found.append(runner.logits([other, work] if other else [work]).split([other.size if other else 0, work.size]))
    assert_near([ours for _, ours in found], expected)
    assert_near([theirs for theirs, _ in found], model(input_ids=torch.tensor([words])).logits[0].detach())


@pytest.mark.parametrize(
    "name", ["idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]
)
def test_chunks_match_transformers_on_both_runners(name):
    model, request, ids, expected = example(name)
    if IS_5 or name != "qwen2_5_vl":  # in 4.51 it has no attention interface
        assert_beside_text(runner_for(model, CONTEXT, runner="packed"), model, request, ids, expected)
    runner = runner_for(model, CONTEXT, runner="sequential")
    cuts = cuts_in(request) if runner.capabilities.chunked_prefill else []
    assert_near([runner.logits(work) for work in works_of(request, ids, cuts)], expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_on_a_gpu(name):
    model, request, ids, expected = example(name)
    runner = runner_for(copy.deepcopy(model).cuda(), CONTEXT, runner="packed")
    assert runner.graphs
    assert_beside_text(runner, model, request, ids, expected)


@pytest.mark.once
@pytest.mark.parametrize("size", [families.WINDOW, families.WINDOW + 1])
def test_gemma_4_unified_up_to_its_window(size, tmp_path):
    """It has no processor without torchvision, so its wrapper is handed random features."""
    model = families.save_family("gemma4_unified", tmp_path).requires_grad_(False)
    ids, features = [*text(4), *[model.config.image_token_id] * size, *text(2), *REPLY], torch.randn(size, 64)
    kinds = (torch.tensor([ids]) == model.config.image_token_id).long()
    given = {"mm_token_type_ids": kinds, "mm_encoder_outputs": {"image": SimpleNamespace(pooler_output=[features])}}
    expected = model(input_ids=torch.tensor([ids]), **given, use_cache=False).logits[0]
    span = ImageSpan("", 4, features.numpy(), bidirectional=True)
    request = replace(EngineRequest.from_token_ids(ids[: -len(REPLY)]), image_spans=(span,))
    runner = runner_for(model, CONTEXT, runner="sequential")
    assert_near([runner.logits(work) for work in works_of(request, ids, cuts_in(request))], expected)
    with pytest.raises(InputError, match="more than 16") if size > families.WINDOW else nullcontext():
        assert_beside_text(runner_for(model, CONTEXT, runner="packed"), model, request, ids, expected)


@pytest.mark.parametrize("as_rows", [True, False])
def test_a_work_may_begin_inside_a_bidirectional_span(as_rows):
    """As it does after a prefix hit."""
    model, request, ids, expected = example("gemma3")
    runner, span = runner_for(model, CONTEXT, runner="packed"), request.image_spans[0]
    whole = next(works_of(request, ids, []))
    runner.logits([whole])
    rest = replace(whole, start=span.start + 3)
    assert_near([runner.eager.logits([rest], [as_rows])], expected[rest.start : rest.stop])


@pytest.mark.once
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_triton_kernels_and_fused_layers(name):
    model, request, ids, expected = example(name, images=1)
    with as_on_a_gpu() as launches:
        runner = runner_for(copy.deepcopy(model), CONTEXT, runner="packed")
        launches.clear()
        work = next(works_of(request, ids, []))
        assert_near([runner.logits([work])], expected[: work.stop])
    assert {"attend_split", "turn_and_store", "add_and_norm"} <= set(launches)


@pytest.mark.once
def test_graphs_leave_an_image_to_an_eager_step_and_honour_its_offset(monkeypatch):
    monkeypatch.setattr("handrail.runners.packed.graphs.SIZES", (4,))
    model, request, ids, expected = example("qwen3_vl")
    assert request.rope_positions.max() + 1 < len(request.prompt_token_ids)
    runner, start = captured_runner(model, record_and_replay), request.image_spans[0].start
    works = list(works_of(request, ids, [start, start + 2]))
    assert [bool(runner.graphs.graph_for([work])) for work in works[1:]] == [False, False, True, True, True]
    assert_near([runner.logits([work]) for work in works], expected)


@pytest.mark.parametrize("name", ["packed", "sequential"])
def test_a_span_that_the_model_cannot_take_fails_its_own_request(name):
    plain = EngineRequest.from_token_ids(text(9), 2)
    image = replace(plain, image_spans=(ImageSpan("", 2, np.zeros((4, 32), np.float32), bidirectional=True),))
    (refused, served), _ = serve(runner_for(family("llama"), runner=name), [image, plain])
    assert isinstance(refused.ending.error, InputError) and "see each other" in str(refused.ending.error)
    assert served.ending.error is None


@pytest.mark.once
@pytest.mark.parametrize("name", ["packed", "sequential"])
def test_a_step_holds_gemma_4s_longest_span(name):
    assert runner_for(example("gemma4")[0], runner=name).capabilities.max_batched_tokens >= 1120
