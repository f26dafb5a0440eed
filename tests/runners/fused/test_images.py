"""The text model alone, on the embeddings and positions that transformers' wrapper gives its own."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from handrail.core.engine_request import EngineRequest, ImageSpan
from tests.runners.fused.test_model import IDS, fused, work
from tests.support.families import save_family
from tests.support.uploads import opened
from tests.support.vision import FAMILIES, Oracle, random_image

pytestmark = pytest.mark.once

REPLY = IDS[:5]


@torch.no_grad()
def traced(model, inputs, bidirectional):
    """Run transformers' wrapper. Return a request for the prompt, and the logits of the prompt and the reply."""
    seen, text_model = {}, getattr(model.model, "language_model", None) or model.model.text_model
    with text_model.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True):
        logits = model(**inputs, use_cache=False).logits[0].numpy()
    prompt, spans = inputs["input_ids"][0, : -len(REPLY)].numpy(), []
    is_image = prompt == model.config.image_token_id
    deepstack = torch.stack(features).numpy() if (features := seen.get("deepstack_visual_embeds")) else None
    for start, stop in np.flatnonzero(np.diff(is_image, prepend=False, append=False)).reshape(-1, 2).tolist():
        own = None if deepstack is None else deepstack[:, is_image[:start].sum() : is_image[:stop].sum()]
        spans.append(ImageSpan(str(start), start, seen["inputs_embeds"][0, start:stop].numpy(), own, bidirectional))
    positions = seen.get("position_ids")
    axes = positions[-3:, 0, : len(prompt)].numpy() if positions is not None and positions.ndim == 3 else None
    return replace(EngineRequest.from_token_ids(prompt.tolist()), image_spans=tuple(spans), rope_positions=axes), logits


def assert_matches_however_cut(folder, request, expected):
    """Assert that the logits match `expected` beside text, over a cache full of NaN, and resumed inside a span."""
    ids, window = [*request.prompt_token_ids, *REPLY], opened(folder).model_config.sliding_window

    def part(start, stop, **changes):
        return replace(work(start, stop, 20, ids, window), request=request, **changes)

    with fused(folder, threads=3) as model:
        text, whole = (model.forward([each])[0].copy() for each in (work(0, 3), part(0, len(ids))))
        np.testing.assert_allclose(whole, expected, atol=3e-4)
        np.testing.assert_array_equal(model.forward([work(0, 3), part(0, len(ids), score=False)])[1], whole[-1:])

        model.cache.blocks[:] = model.cache.window_blocks[:] = model.cache.states[:-1] = np.nan
        both_ways = [span for span in request.image_spans if span.bidirectional]
        stops = [stop for stop in range(0, len(ids), 3) if not any(s.start < stop < s.stop for s in both_ways)]
        for start, stop in pairwise([*stops, len(ids)]):
            beside, logits = model.forward([work(0, 3), part(start, stop)])
            np.testing.assert_array_equal(beside, text)
            np.testing.assert_array_equal(logits, whole[start:stop])
        for span in both_ways:
            for start in (span.start + 1, span.stop - 2):
                np.testing.assert_array_equal(model.forward([part(start, len(ids))])[0], whole[start:])
            with pytest.raises(IndexError, match="inside"):
                model.forward([part(0, span.stop - 1)])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"])
def test_logits_with_images_equal_those_of_transformers_and_do_not_depend_on_the_batch(tmp_path, family):
    if family not in FAMILIES:
        pytest.skip(f"this transformers has no {family}")
    oracle = Oracle(family, tmp_path)
    inputs = oracle.inputs([["Is", random_image(0), "like", random_image(1, (16, 40)), "?"]], REPLY)
    request, expected = traced(oracle.model, inputs, bidirectional=family.startswith("gemma"))
    assert len(request.image_spans) > 1
    assert (request.rope_positions is not None) == family.startswith("qwen")
    assert_matches_however_cut(tmp_path, request, expected)


def test_gemma4_unified_sees_all_of_an_image_that_is_longer_than_a_step_and_its_window(tmp_path):
    model = save_family("gemma4_unified", tmp_path)
    ids = torch.tensor([[*IDS[:2], *[model.config.image_token_id] * 290, *IDS[:3], *REPLY]])
    features = SimpleNamespace(pooler_output=[torch.randn(290, model.config.text_config.hidden_size)])
    kinds = (ids == model.config.image_token_id).long()
    inputs = {"input_ids": ids, "mm_token_type_ids": kinds, "mm_encoder_outputs": {"image": features}}
    assert_matches_however_cut(tmp_path, *traced(model, inputs, bidirectional=True))
