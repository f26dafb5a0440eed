import copy
from contextlib import closing
from dataclasses import FrozenInstanceError

import pytest

from handrail.checkpoint.versions import IS_5
from handrail.service.assembly import start
from tests.support.uploads import (
    IDS,
    assert_loads,
    assert_serves,
    edit_json,
    gemma3,
    opened,
    refusal,
    served_logprobs,
    small,
    upload,
    upload_adapter,
)

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters", "rotary_pct", "rotary_emb_base", "partial_rotary_factor")
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class Config(transformers.LlamaConfig):
    model_type = "homegrown"

class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.mark.parametrize("saved_by", [4, 5])
@pytest.mark.parametrize("scaling", [None, {"rope_type": "llama3", **LLAMA3}, {"rope_type": "linear", "factor": 4.0}])
def test_rope_saved_by_either_version(tmp_path, saved_by, scaling):
    model = upload(small(rope_theta=50.0, rope_scaling=scaling and dict(scaling)), tmp_path)
    flat = {"rope_type": "default", "rope_theta": 50.0} | (scaling or {})
    keys = {"rope_theta": 50.0, "rope_scaling": scaling} if saved_by == 4 else {"rope_parameters": flat}
    edit_json(tmp_path / "config.json", drop=ROPE_KEYS, **keys)
    assert opened(tmp_path).config.rope == flat
    assert_loads(tmp_path, model)


def test_gpt_neox_saved_by_5(tmp_path):
    model = upload(small("gpt_neox", rotary_pct=0.5, rotary_emb_base=50), tmp_path)
    rope = {"rope_type": "default", "rope_theta": 50, "partial_rotary_factor": 0.5}
    edit_json(tmp_path / "config.json", drop=ROPE_KEYS, rope_parameters=rope)
    assert_loads(tmp_path, model)


def test_gemma_3_saved_by_5(tmp_path):
    options = {"rope_theta": 50.0, "rope_local_base_freq": 7.0, "sliding_window": 4, "sliding_window_pattern": 2}
    model = upload(small("gemma3_text", head_dim=8, query_pre_attn_scalar=8, **options), tmp_path)
    thetas = {"full_attention": 50.0, "sliding_attention": 7.0}
    edit_json(
        tmp_path / "config.json",
        drop=(*ROPE_KEYS, "rope_local_base_freq", "sliding_window_pattern"),
        rope_parameters={kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
        layer_types=["sliding_attention", "full_attention"],
    )
    assert_loads(tmp_path, model)


@pytest.mark.skipif(IS_5, reason="5.x follows the list")
def test_layer_types_that_4_cannot_follow_are_refused(tmp_path):
    upload(small("qwen2", use_sliding_window=True, sliding_window=4), tmp_path)
    edit_json(tmp_path / "config.json", layer_types=["sliding_attention", "full_attention"])
    assert "Install transformers 5" in refusal(tmp_path)


def test_a_window_that_is_switched_off_masks_nothing(tmp_path):
    model = upload(small("qwen2", sliding_window=None), tmp_path)
    edit_json(tmp_path / "config.json", sliding_window=4, use_sliding_window=False)
    assert_loads(tmp_path, model)


def test_values_whose_type_a_tool_changed(repo, model):
    changes = {"hidden_size": 32.0, "rms_norm_eps": "1e-6", "tie_word_embeddings": "false", "attention_dropout": 0}
    edit_json(repo / "config.json", pad_token_id=9999, **changes)
    assert_loads(repo, model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "llama9"}, "'llama9', which transformers"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "vit"}, "no causal language model"),
        ({"hidden_act": "SILU"}, "Did you mean silu?"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"quantization_config": {"quant_method": "exl2"}}, "(exl2)"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "(MLX)"),
    ],
)
def test_a_config_that_cannot_be_served(repo, changes, cause):
    edit_json(repo / "config.json", **changes)
    assert cause in refusal(repo)


def test_no_config(repo):
    (repo / "config.json").unlink()
    assert "no config.json" in refusal(repo)


def test_yarn_lengthens_the_context(repo):
    assert opened(repo).context_length == 512
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_json(repo / "config.json", drop=ROPE_KEYS, rope_scaling=yarn)
    assert opened(repo).context_length == 2048


@pytest.mark.parametrize(("kind", "runner"), [("linear", "fused"), ("dynamic", "sequential")])
def test_linear_and_dynamic_scaling_lengthen_the_context(tmp_path, kind, runner):
    model = upload(small(max_position_embeddings=24, rope_scaling={"rope_type": kind, "factor": 4.0}), tmp_path)
    assert opened(tmp_path).context_length == 96
    assert assert_serves(tmp_path, model, ids=IDS * 3)["runner"] == runner


def test_packed_keeps_dynamic_rope_within_its_unscaled_length(tmp_path):
    model = upload(small(max_position_embeddings=24, rope_scaling={"rope_type": "dynamic", "factor": 4.0}), tmp_path)
    assert opened(tmp_path, runner="packed").context_length == 24
    assert_serves(tmp_path, model, runner="packed")


def test_gemma_3s_context_is_scaled_already(tmp_path):
    upload(small("gemma3_text", head_dim=8), tmp_path)
    edit_json(tmp_path / "config.json", drop=ROPE_KEYS, rope_scaling={"rope_type": "linear", "factor": 8.0})
    assert opened(tmp_path).context_length == 512


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_scaling_added_by_hand_keeps_the_trained_theta(tmp_path, key):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 128}
    model = upload(small(rope_theta=50.0, rope_scaling=yarn | {"rope_type": "yarn"}), tmp_path)
    trained = {"rope_type": "default", "rope_theta": 50.0}
    edit_json(tmp_path / "config.json", drop=ROPE_KEYS, rope_parameters=trained, rope_scaling=yarn | {key: "yarn"})
    assert_loads(tmp_path, model)


@pytest.mark.parametrize(
    "rope", [{"rope_theta": 50.0}, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}], ids=str
)
def test_the_rope_options_beside_an_adapter_are_used(tmp_path, rope):
    folder, base = tmp_path / "adapter", tmp_path / "base"
    model = upload_adapter(folder, base, model=small(**rope))
    model.config.save_pretrained(folder)
    small().config.save_pretrained(base)
    assert any("RoPE options are those of" in note for note in assert_loads(folder, model).notes)


def test_own_code_runs_only_with_the_operators_consent(repo, model, tmp_path):
    marker = tmp_path / "ran"
    (repo / "homegrown.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "homegrown.Config", "AutoModelForCausalLM": "homegrown.Model"}
    edit_json(repo / "config.json", auto_map=classes)
    assert "is not run" in opened(repo).notes[0]
    edit_json(repo / "config.json", model_type="homegrown")
    assert "trust_remote_code" in refusal(repo)
    (repo / "handrail.toml").write_text("trust_remote_code = true")
    assert "may not" in refusal(repo)
    assert not marker.exists()

    (repo / "handrail.toml").unlink()
    assert_loads(repo, model, trust_remote_code=True)
    assert marker.exists()


def test_a_mixture_whose_number_of_experts_has_the_name_that_5_saves(tmp_path):
    model = upload(small("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16), tmp_path)
    edit_json(tmp_path / "config.json", drop=["num_experts"], num_local_experts=4)
    assert_loads(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "runner"),
    [("llama", "fused"), ("llama", "packed"), ("gpt_neox", "sequential"), ("gemma3", "sequential")],
)
def test_loading_and_serving_leave_the_config_as_it_was(tmp_path, family, runner):
    upload(gemma3() if family == "gemma3" else small(family), tmp_path)
    checkpoint = opened(tmp_path, runner=runner)
    before = copy.deepcopy(checkpoint.config)
    with closing(start(checkpoint)) as service:
        served_logprobs(service)
    assert checkpoint.config == before
    assert vars(checkpoint.config._parsed) == vars(before._parsed)  # with what transformers keeps out of its dict


@pytest.mark.parametrize("family", ["llama", "gpt_neox"], ids=["without transformers", "with transformers"])
def test_a_correction_or_a_change_to_what_was_read_leaves_the_config_as_it_was(tmp_path, family):
    upload(small(family, tie_word_embeddings=True), tmp_path)
    config = opened(tmp_path).config
    before = copy.deepcopy(config.to_dict())
    corrected = config.with_vocab_size(300).as_classifier(3).with_value_head(bias=True)
    assert (corrected.vocab_size, corrected.num_scores, corrected.score_bias) == (300, 3, True)
    assert corrected != config and not corrected.for_transformers().tie_word_embeddings
    config.for_transformers().architectures.append("Other")
    config.to_dict()["architectures"].append("Other")
    config.text_option("architectures").append("Other")
    with pytest.raises(FrozenInstanceError):
        config.vocab_size = 300
    assert config.to_dict() == before
