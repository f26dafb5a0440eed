import copy
import shutil
import time
import weakref
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from handrail.checkpoint.weights import Weights
from handrail.core.engine_request import LoadedAdapter
from handrail.core.errors import LoadError
from tests.runners.fused.test_model import IDS, fused, saved, work
from tests.support.models import logits_of
from tests.support.uploads import edit_json, opened

LAYERS = r".*(proj(_\w+|ection)?|input_gate)"
# The type that each is stored in, and its options.
ADAPTERS = {
    "everywhere": (torch.float32, {"r": 5, "target_modules": f"{LAYERS}|lm_head", "rank_pattern": {"o_proj": 2}}),
    "dora": (torch.bfloat16, {"r": 3, "target_modules": f"{LAYERS}|lm_head", "use_dora": True}),
    "wider than the model": (torch.float16, {"r": 150, "target_modules": ["down_proj"], "use_rslora": True}),
    "rank 1": (torch.bfloat16, {"r": 1, "target_modules": r".*\.1\..*(v|qkv|up)_proj"}),
}


def save_adapter(model, base, folder, dtype, options):
    """Save an adapter in `dtype`, and return peft's model, whose values that dtype holds exactly."""
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(lora_alpha=1, **options)).eval()
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = (parameter.data + torch.randn_like(parameter) / 10).to(dtype)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return adapted.float()


def using(weights, work):
    return replace(work, request=replace(work.request, adapter=weights and LoadedAdapter(None, weights)))


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("granite", "none"),
        *(pytest.param(family, "none", marks=pytest.mark.once) for family in ("phi3", "gemma4", "qwen3_5")),
        pytest.param("granite", "int8", marks=pytest.mark.once),
        pytest.param("phi3", "int4", marks=pytest.mark.once),
    ],
)
def test_rows_with_different_adapters_share_a_step_and_each_gets_its_own_bits(tmp_path, family, quantize):
    base, ids = saved(tmp_path / "base", family), IDS[:60]
    with fused(tmp_path / "base", quantize) as model:
        [bare] = [logits.copy() for logits in model.forward([work(ids=ids)])]
        alone = {None: bare}
        for name, (dtype, options) in ADAPTERS.items():
            reference = save_adapter(base, tmp_path / "base", tmp_path / name, dtype, options)
            weights = model.load_adapter(opened(tmp_path / name).adapter)
            shutil.rmtree(tmp_path / name)
            alone[weights] = logits = model.forward([using(weights, work(ids=ids))])[0].copy()
            expected = logits_of(reference, ids)
            if quantize == "none":
                np.testing.assert_allclose(logits, expected, atol=3e-4)
            assert np.linalg.norm(logits - expected) < np.linalg.norm(bare - expected)

        # Each adapter has two sequences, which lie apart. The second needs logits only at its end.
        adapters, starts, rng = [*alone, *alone], [0] * 2 * len(alone), np.random.default_rng(0)
        while active := [index for index, start in enumerate(starts) if start < len(ids)]:
            works = []
            for index in active:
                stop = min(len(ids), starts[index] + int(rng.choice([1, 1, 2, 5, 25])))
                part = work(starts[index], stop, 5 * index, ids)
                states = {"state_source": 2 * index if part.start else None}
                part = replace(part, score=index < len(alone), state_targets=((stop, 2 * index),), **states)
                works.append(using(adapters[index], part))
                starts[index] = stop
            for index, part, logits in zip(active, works, model.forward(works), strict=True):
                np.testing.assert_array_equal(logits, alone[adapters[index]][part.stop - part.logit_rows : part.stop])


@pytest.mark.once
def test_a_named_adapter_takes_the_place_of_the_checkpoints_own_and_is_freed_with_its_last_request(tmp_path):
    base = saved(tmp_path / "base", "odd sizes")
    own, named = (
        save_adapter(base, tmp_path / "base", tmp_path / name, *ADAPTERS[name]) for name in ("dora", "rank 1")
    )
    with fused(tmp_path / "dora") as model:
        weights = model.load_adapter(opened(tmp_path / "rank 1").adapter)
        first, second = model.forward([using(weights, work(ids=IDS[:30])), work(first_block=20, ids=IDS[:30])])
        np.testing.assert_allclose(first, logits_of(named, IDS[:30]), atol=3e-4)
        np.testing.assert_allclose(second, logits_of(own, IDS[:30]), atol=3e-4)
        memory = weakref.ref(next(iter(weights.layers.referents[0].values())).base)
        del weights
        for _ in range(500):  # a late thread may still be looking at the step
            if memory() is None:
                break
            time.sleep(0.01)
        assert memory() is None


@pytest.mark.once
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_is_as_large_as_its_file(tmp_path, dtype):
    base = saved(tmp_path / "base", "phi3")
    save_adapter(base, tmp_path / "base", tmp_path / "lora", dtype, {"r": 17, "target_modules": "all-linear"})
    with fused(tmp_path / "base") as model:
        weights = model.load_adapter(opened(tmp_path / "lora").adapter)
    assert 0.9 < weights.nbytes / (tmp_path / "lora" / "adapter_model.safetensors").stat().st_size < 1.15


@pytest.mark.once
def test_a_towers_layers_are_passed_over_and_what_cannot_be_applied_is_refused(tmp_path):
    base = saved(tmp_path / "base", "odd sizes")
    save_adapter(base, tmp_path / "base", tmp_path / "dora", *ADAPTERS["dora"])
    dora = opened(tmp_path / "dora").adapter

    def moved_to(module):
        return replace(dora, weights=Weights({f"{module}.{name}": each for name, each in dora.weights.stored.items()}))

    with fused(tmp_path / "base") as model:
        tower_only = model.load_adapter(moved_to("model.vision_tower"))
        np.testing.assert_array_equal(*model.forward([using(tower_only, work(0, 9)), work(0, 9, first_block=20)]))
        with pytest.raises(LoadError, match=r"cannot adapt .* elsewhere\."):
            model.load_adapter(moved_to("elsewhere"))
        (tmp_path / "base" / "model.safetensors").unlink()
        with pytest.raises(LoadError, match="DoRA needs the base's files"):
            model.load_adapter(dora)
