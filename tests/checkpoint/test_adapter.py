import dataclasses
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from handrail.service.assembly import plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.support.uploads import (
    ROWS,
    TEMPLATE,
    assert_loads,
    assert_serves,
    edit_json,
    edit_tensors,
    opened,
    refusal,
    small,
    true_logprobs,
    upload,
    upload_adapter,
    write_tokenizer,
)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
PLAIN = {
    "all linear layers": {"target_modules": "all-linear"},
    "rsLoRA with patterns": {
        "use_rslora": True,
        "rank_pattern": {"1.mlp.down_proj": 4},
        "alpha_pattern": {"q_proj": 3},
    },
    "some layers": {"layers_to_transform": [1], "exclude_modules": ["q_proj"]},
    "a pattern": {"target_modules": r".*\.0\..*(k|up)_proj"},
    "saved modules": {"modules_to_save": ["model.norm", "layers.0.mlp.up_proj"]},
}
AT_THE_ENDS = {
    "output layer adapted": {"target_modules": ["lm_head", "v_proj"]},
    "output layer saved": {"modules_to_save": ["lm_head"]},
    "embeddings saved": {"modules_to_save": ["embed_tokens"]},
    "padded embeddings": {"rows": ROWS + 12},
    "resized and saved": {"rows": ROWS + 2, "modules_to_save": ENDS},
    "resized, one end saved": {"rows": ROWS + 2, "modules_to_save": ["embed_tokens"]},
    "kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}
THROUGH_PEFT = {
    "DoRA on the embeddings": {"use_dora": True, "target_modules": ["embed_tokens", "q_proj"]},
    "embeddings": {"target_modules": ["embed_tokens", "q_proj"], "rows": ROWS + 2},
    "a bias": {"lora_bias": True},
    "PiSSA": {"init_lora_weights": "pissa"},
    "trainable tokens": {"trainable_token_indices": [77, 130]},
    "repeated layers": {"layer_replication": [[0, 2], [1, 2]]},
    "IA3": {"config": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])},
    "LoHa": {"config": peft.LoHaConfig(r=2, target_modules=["q_proj"])},
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture
def base(tmp_path):
    return tmp_path / "base"


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_lora_gives_what_peft_trained(folder, base, kind):
    assert assert_loads(folder, upload_adapter(folder, base, **PLAIN[kind])).adapter.plain


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", AT_THE_ENDS)
def test_embeddings_and_the_output_layer(folder, base, kind, tied):
    if kind == "kept tied" and "ensure_weight_tying" not in {f.name for f in dataclasses.fields(peft.LoraConfig)}:
        pytest.skip("this peft cannot train it")
    model = upload_adapter(folder, base, model=small(tie_word_embeddings=tied), **AT_THE_ENDS[kind])
    assert opened(folder).vocab_size == AT_THE_ENDS[kind].get("rows", ROWS)
    assert assert_loads(folder, model).adapter.plain


@pytest.mark.parametrize("kind", THROUGH_PEFT)
def test_what_is_not_plain_goes_through_peft(folder, base, kind):
    model = upload_adapter(folder, base, model=small(tie_word_embeddings=True), **THROUGH_PEFT[kind])
    assert not assert_loads(folder, model).adapter.plain


@pytest.mark.parametrize(
    ("options", "runner"),
    [
        ({"target_modules": ["lm_head", "k_proj", "up_proj"], "rows": ROWS + 2, "use_rslora": True}, "fused"),
        ({"modules_to_save": ["embed_tokens"], "rank_pattern": {"down_proj": 3}}, "fused"),
        ({"use_dora": True, "target_modules": ["lm_head", "k_proj"]}, "fused"),
        ({"target_modules": ["embed_tokens"]}, "packed"),
    ],
)
def test_the_runners_serve_it(folder, base, options, runner):
    model = upload_adapter(folder, base, model=small(tie_word_embeddings=True), **options)
    assert assert_serves(folder, model)["runner"] == runner


def test_trained_biases(folder, base):
    assert_loads(folder, upload_adapter(folder, base, model=small("qwen2"), bias="all"))


@pytest.mark.parametrize(
    ("family", "options", "targets"),
    [("gpt2", {"tie_word_embeddings": True}, ["c_attn"]), ("mixtral", {"num_local_experts": 2}, ["q_proj", "w1"])],
)
def test_other_families(folder, base, family, options, targets):
    targets = targets + ["w3"] * ("w1" in targets)
    assert_loads(folder, upload_adapter(folder, base, model=small(family, **options), target_modules=targets))


def test_a_pickled_adapter_with_the_names_of_a_live_model(folder, base):
    model = upload_adapter(folder, base)
    (folder / WEIGHTS).unlink()
    torch.save({name: t for name, t in model.state_dict().items() if "lora_" in name}, folder / "adapter_model.bin")
    assert_loads(folder, model)


def test_numbers_that_a_tool_rewrote(folder, base):
    model = upload_adapter(folder, base, rank_pattern={"q_proj": 3})
    edit_json(folder / CONFIG, peft_type="lora", r="2", rank_pattern={"q_proj": 3.0}, lora_dropout="0.1")
    assert_loads(folder, model)


def test_options_from_a_newer_peft(folder, base):
    upload_adapter(folder, base)
    edit_json(folder / CONFIG, peft_version="9.0", qalora_group_size=16, unset=None, off=False, none_of_them=[])
    assert opened(folder).adapter.plain
    edit_json(folder / CONFIG, use_something_new=True)
    assert "sets use_something_new, which peft" in refusal(folder)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["plain", "DoRA"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: {n.replace("layers", "blocks"): t for n, t in tensors.items()}, "match no layer"),
        (lambda tensors: {n: t for n, t in tensors.items() if "1.mlp" not in n}, "lacks tensors"),
        (lambda tensors: {n: t for n, t in tensors.items() if "1.mlp.down_proj.lora_B" not in n}, "lacks tensors"),
        (lambda tensors: {n: t[:, :9] if "lora_A" in n else t for n, t in tensors.items()}, "base_model"),
        (lambda tensors: {}, "holds no values"),
    ],
)
def test_tensors_that_do_not_match_the_base(folder, base, options, change, cause):
    upload_adapter(folder, base, **options)
    edit_tensors(folder / WEIGHTS, change)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"r": 16}, "gives it rank 16"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"target_modules": "("}, "the pattern '('"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"modules_to_save": ["lm_head"]}, "calls for: lm_head.weight"),
        ({"task_type": "TOKEN_CLS"}, "task_type TOKEN_CLS"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING, which Handrail cannot serve"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/content/gone"}, "base is /content/gone"),
    ],
)
def test_a_config_that_does_not_match(folder, base, changes, cause):
    upload_adapter(folder, base)
    edit_json(folder / CONFIG, **changes)
    assert cause in refusal(folder)


def test_base_model_replaces_the_configs_and_may_lie_in_the_repo(folder, base):
    model = upload_adapter(folder, base)
    moved = base.rename(base.with_name("moved"))
    assert opened(folder, base_model=str(moved)).adapter.base == str(moved)
    assert opened(folder, base_model="../moved").adapter
    assert "holds an adapter itself" in refusal(folder, base_model=str(folder))
    moved.rename(folder / "frozen")
    (folder / "handrail.toml").write_text('base_model = "frozen"')
    assert_loads(folder, model)


def test_the_repos_tokenizer_wins_over_the_bases(folder, base):
    upload_adapter(folder, base, rows=ROWS + 1)
    assert len(opened(folder).tokenizer) == ROWS
    write_tokenizer(folder, added=["<|new|>"], chat_template=None)
    tokenizer = opened(folder).tokenizer
    assert (len(tokenizer), tokenizer.chat_template) == (ROWS + 1, TEMPLATE)


def test_full_weights_beside_an_adapter_need_a_choice(folder, base):
    adapted = upload_adapter(folder, base)
    assert "has no full weights" in refusal(folder, use_adapter=False)
    full = upload(small(seed=5), folder)
    assert "use_adapter" in refusal(folder)
    assert_loads(folder, full, use_adapter=False)
    assert_loads(folder, adapted, use_adapter=True)

    shutil.copy(base / "model.safetensors", folder)
    shutil.rmtree(base)
    assert_loads(folder, adapted, use_adapter=True, base_model=".")


def test_lora_holds_the_saved_factors_unrounded(folder, base):
    upload_adapter(folder, base, r=4, lora_alpha=6, use_rslora=True)
    lora, saved = opened(folder).adapter.lora["model.layers.0.self_attn.q_proj"], load_file(folder / WEIGHTS)
    assert torch.equal(
        torch.from_numpy(lora.b), saved["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"]
    )
    assert lora.scale == 3


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])  # with biases, and with transposed weights
def test_dora_works_out_its_scales_once(folder, base, family, monkeypatch):
    model = upload_adapter(folder, base, model=small(family), use_dora=True, target_modules="all-linear")
    expected, checkpoint = true_logprobs(model), opened(folder, runner="packed")
    loaded = load_transformers_model(checkpoint, plan_for(checkpoint).usable[0])
    monkeypatch.delattr("peft.tuners.lora.dora.DoraLinearLayer.get_weight_norm")
    torch.testing.assert_close(true_logprobs(loaded), expected, atol=1e-4, rtol=0)
