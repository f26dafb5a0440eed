import pytest
import torch

from handrail.repo.torch_tensors import read_tensor
from tests.support.uploads import (
    ROWS,
    assert_holds,
    assert_loads,
    edit_json,
    edit_tensors,
    opened,
    refusal,
    small,
    upload,
)

WEIGHTS = "model.safetensors"
OTHER_FAMILIES = {
    "gpt2": {"tie_word_embeddings": True},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 2},
    "gemma2": {"tie_word_embeddings": True, "head_dim": 8, "attn_logit_softcapping": 0.5},
}


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"base_model.model.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_wrapper_prefixes_are_removed(repo, model, rename):
    edit_tensors(repo / WEIGHTS, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})
    assert_holds(opened(repo), model)


def test_a_prefixed_pickle_reaches_transformers_too(repo, model):
    (repo / WEIGHTS).unlink()
    torch.save({f"module.{name}": t for name, t in model.state_dict().items()}, repo / "pytorch_model.bin")
    assert_loads(repo, model)


def test_tensors_that_change_nothing_are_passed_over(repo, model):
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4), "v_head.summary.weight": torch.ones(1, 32)}
    edit_tensors(repo / WEIGHTS, lambda tensors: tensors | extra)
    assert_holds(opened(repo), model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lm_head.weight": None}, "lacks tensors that config.json calls for: lm_head.weight"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(80, 32)}, "no place for: model.layers.2.mlp.up_proj"),
        ({"model.norm.weight": torch.ones(31)}, "has the shape [31], and config.json calls for [32]"),
        ({"model.layers.0.mlp.up_proj.weight": torch.ones(0)}, "DeepSpeed or FSDP"),
        ({"model.layers.0.mlp.up_proj.lora_A.default.weight": torch.ones(2, 32)}, "merge_and_unload"),
        ({"lm_head.weight": None, "score.weight": torch.ones(2, 32)}, "classifier"),
        ({"model.layers.0.mlp.up_proj.weight": torch.ones(80, 32, dtype=torch.int8)}, "no quantization_config"),
        ({"lm_head.weight": torch.ones(ROWS + 1, 32)}, "output layer has 261"),
    ],
)
def test_tensors_that_do_not_make_the_model_are_refused(repo, changes, cause):
    edit_tensors(repo / WEIGHTS, lambda tensors: {n: t for n, t in (tensors | changes).items() if t is not None})
    assert cause in refusal(repo)


def test_the_embeddings_size_comes_from_the_tensors(repo):
    edit_json(repo / "config.json", vocab_size=ROWS - 2)
    assert opened(repo).vocab_size == opened(repo).config.vocab_size == ROWS


def test_a_trained_output_layer_survives_a_config_that_ties_it(repo, model):
    edit_json(repo / "config.json", tie_word_embeddings=True)
    assert_loads(repo, model)


@pytest.mark.parametrize("names", [["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]])
def test_a_tied_matrix_may_be_stored_under_either_name(tmp_path, names):
    matrix = upload(small(tie_word_embeddings=True), tmp_path).lm_head.weight.detach()
    edit_tensors(
        tmp_path / WEIGHTS,
        lambda tensors: {n: t for n, t in tensors.items() if "embed" not in n} | dict.fromkeys(names, matrix),
    )
    weights = opened(tmp_path).weights
    assert "lm_head.weight" not in weights
    assert torch.equal(read_tensor(weights.stored["model.embed_tokens.weight"]), matrix)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_families_are_served_and_checked(tmp_path, family):
    model = upload(small(family, **OTHER_FAMILIES[family]), tmp_path)
    edit_tensors(tmp_path / WEIGHTS, lambda tensors: {f"_orig_mod.{name}": t for name, t in tensors.items()})
    assert_loads(tmp_path, model)

    whole = (tmp_path / WEIGHTS).read_bytes()
    norm = next(name for name, tensor in model.state_dict().items() if tensor.ndim == 1)
    for change, cause in [
        (lambda tensors: {n: t for n, t in tensors.items() if not n.endswith(norm)}, f"calls for: {norm}"),
        (lambda tensors: tensors | {"stray.weight": torch.ones(2)}, "no place for: stray.weight"),
        (lambda tensors: tensors | {f"_orig_mod.{norm}": torch.ones(2)}, "has the shape [2]"),
    ]:
        (tmp_path / WEIGHTS).write_bytes(whole)
        edit_tensors(tmp_path / WEIGHTS, change)
        assert cause in refusal(tmp_path)


def test_one_missing_expert_is_refused(tmp_path):
    upload(small("mixtral", num_local_experts=2), tmp_path)
    edit_tensors(
        tmp_path / WEIGHTS,
        lambda tensors: {n: t for n, t in tensors.items() if "0.block_sparse_moe.experts.1.w1" not in n},
    )
    assert "config.json" in refusal(tmp_path)


@pytest.mark.once
@pytest.mark.parametrize(
    ("method", "added", "dropped"),
    [
        ("compressed-tensors", "layers.0.self_attn.k_scale", None),
        ("gemma", "embed_tokens.embedding_quantized", "model.embed_tokens.weight"),
    ],
)
def test_a_stored_format_may_have_tensors_outside_the_linear_layers(tmp_path, method, added, dropped):
    upload(small("gemma3_text", head_dim=8), tmp_path)
    extra = {f"model.{added}": torch.ones(1)}
    edit_tensors(tmp_path / WEIGHTS, lambda found: {name: found[name] for name in found.keys() - {dropped}} | extra)
    assert added in refusal(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": method})
    assert f"model.{added}" in opened(tmp_path).weights
