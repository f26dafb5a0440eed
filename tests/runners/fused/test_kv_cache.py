from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
import torch

from handrail import EndpointHandler
from handrail.core.errors import LoadError
from handrail.planning.cache_layout import CacheSize
from handrail.runners.fused.machine import Target
from handrail.runners.fused.runner import FusedModel
from handrail.runners.fused.support import kv_dtype
from handrail.service.assembly import plan_for
from tests.runners.fused.test_model import IDS, assert_same_bits_however_cut, saved, work
from tests.support.models import logits_of
from tests.support.uploads import opened, small, upload

pytestmark = pytest.mark.once

ERRORS = {"float16": (1e-5, 2e-3), "int8": (1e-3, 0.04)}  # the least and the most, relative to the logits
HOST = Target.host()


def fused(folder, dtype, threads=2, target=HOST):
    return closing(FusedModel(opened(folder, kv_cache_dtype=dtype), "none", CacheSize(80, 80, 80), threads, target))


def assert_close(logits, expected, dtype):
    """Nine rows in ten must be close. In a mixture, any rounding sends a few tokens to other experts."""
    least, most = ERRORS[dtype]
    errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert least < np.quantile(errors, 0.9) < most


# Between them: heads of 6 to 80 dimensions, windows, sinks, a soft cap, and layers that share their keys.
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("odd sizes", "float16"), *((each, "int8") for each in ("odd sizes", "llama", "gemma2", "gemma4", "gpt_oss"))],
)
def test_a_lighter_cache_is_close_and_does_not_depend_on_the_batch(tmp_path, family, dtype):
    expected = logits_of(saved(tmp_path, family), IDS)
    with fused(tmp_path, dtype) as model:
        window = opened(tmp_path).model_config.sliding_window
        assert_close(assert_same_bits_however_cut(model, window=window), expected, dtype)


@pytest.mark.parametrize("features", ["avx avx2 fma f16c", "sse2"])
def test_narrower_vectors_have_the_8_bit_cache_too(tmp_path, features):
    if not set(features.split()) <= HOST.features:
        pytest.skip(f"this processor lacks {features}")
    expected = logits_of(saved(tmp_path, "llama"), IDS)
    with fused(tmp_path, "int8", target=Target(HOST.triple, "x86-64", frozenset(features.split()))) as model:
        assert_close(assert_same_bits_however_cut(model), expected, "int8")


def test_a_long_history_in_8_bits_is_the_same_whether_or_not_threads_share_it(tmp_path):
    reference, ids, results = upload(small(head_dim=256, max_position_embeddings=1024), tmp_path), IDS * 3, []
    for threads, stops in ((1, [280, 560, 840]), (3, [255, 257, 530, 531, 811, 812, 840])):
        with fused(tmp_path, "int8", threads) as model:
            parts = [work(start, stop, 0, ids) for start, stop in pairwise([0, *stops])]
            results.append(np.concatenate([model.forward([part])[0].copy() for part in parts]))
    np.testing.assert_array_equal(*results)
    assert_close(results[0], logits_of(reference, ids), "int8")


@pytest.mark.parametrize("layer", ["k_proj", "v_proj"])
def test_8_bits_do_not_hide_a_broken_key_or_value(tmp_path, layer):
    model = small()
    with torch.no_grad():
        getattr(model.model.layers[0].self_attn, layer).weight[0, 0] = torch.nan
    upload(model, tmp_path)
    with fused(tmp_path, "int8") as served:
        assert np.isnan(served.forward([work(0, 20)])[0]).all()


@pytest.mark.parametrize(("family", "for_int4"), [("llama", "int8"), ("qwen2", "float16")])
def test_the_default_follows_the_weights_but_spares_keys_with_a_bias(tmp_path, family, for_int4):
    upload(small(family), tmp_path)
    chosen = [kv_dtype(opened(tmp_path), each, Target("x86_64", "", {"f16c"})) for each in ("none", "int8", "int4")]
    assert chosen == ["float32", "float16", for_int4]
    assert kv_dtype(opened(tmp_path), "int8", Target("x86_64", "", frozenset())) == "float32"


def test_the_plan_counts_the_cache_that_is_taken_and_the_fingerprint_tells_it(tmp_path):
    upload(small(head_dim=64), tmp_path)
    spare, digests = set(), set()
    for dtype in ("auto", "float16", "int8"):
        with EndpointHandler(str(tmp_path), kv_cache_dtype=dtype, cache_tokens=4096) as handler:
            service = handler._service
            spare.add(service.info.plan["need_bytes"] - service.engine._runner.model.cache.blocks.nbytes)
            assert service.info.plan["summary"].endswith("fused kernels" if dtype == "auto" else f"KV cache in {dtype}")
            digests.add(service.list_models()[0].digest)
    assert (len(spare), len(digests)) == (1, 3)


def test_another_runner_refuses_the_setting(repo):
    with pytest.raises(LoadError, match="kv_cache_dtype is only for the runner fused"):
        plan_for(opened(repo, runner="packed", kv_cache_dtype="int8"))
