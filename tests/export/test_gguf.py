"""The GGUF file, as the gguf package reads it. test_llama_cpp.py runs it, where llama.cpp is installed."""

import re
import sys

import numpy as np
import pytest
import torch

from handrail.core.errors import ExportError
from handrail.export.gguf.architecture import families
from tests.support import templates, tokenizers
from tests.support.export import SYSTEM, export, with_tokenizer
from tests.support.gguf_families import MODELS, YARN, save_model
from tests.support.quantized import save_quantized
from tests.support.uploads import small, upload, upload_adapter

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.once


def exported(model, *flags, **options):
    """Return what is printed, the file's keys, and the type and the values of each tensor."""
    printed = export(model, model.with_name("out"), "--format", "gguf", *flags, **options)
    reader = gguf.GGUFReader(model.with_name("out") / "model.gguf")
    tensors = {
        each.name: (each.tensor_type.name, gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors
    }
    return printed, {name: field.contents() for name, field in reader.fields.items()}, tensors


def assert_holds(tensors, model, tolerance, ends_tolerance):
    """Compare with a Llama's weights, by the gguf package's own table of names."""
    names, state = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 2), model.state_dict()
    assert len(tensors) == len(state)
    for name, weight in state.items():
        values = torch.tensor(tensors[names.get_name(name, (".weight", ".bias"))][1])
        if re.search("[qk]_proj", name):  # each head's even rows are its first half
            values = torch.cat(
                [rows for head in values.split(model.config.head_dim) for rows in (head[::2], head[1::2])]
            )
        torch.testing.assert_close(values, weight, rtol=0, atol=ends_tolerance if "layers" not in name else tolerance)


def test_an_adapter_is_merged_into_float16(tmp_path):
    oracle = upload_adapter(tmp_path / "own", tmp_path / "base", model=small(attention_bias=True))
    printed, keys, tensors = exported(tmp_path / "own", measures=True)
    assert_holds(tensors, oracle.merge_and_unload(), 1e-3, 1e-3)
    assert (tensors["blk.0.attn_q.weight"][0], tensors["blk.0.attn_q.bias"][0]) == ("F16", "F32")
    assert (keys["llama.attention.head_count_kv"], keys["llama.rope.dimension_count"]) == (2, 8)
    assert 1e-8 < float(re.search(r"served model is (\S+) a token", printed)[1]) < 1e-4


@pytest.mark.parametrize(("format", "kind"), [("w4a16", "Q4_0"), ("w8a16", "Q8_0"), ("w4a16-actorder", "F16")])
def test_stored_integers_keep_their_values(tmp_path, format, kind):
    oracle = save_quantized(format, small(hidden_size=64, intermediate_size=96), tmp_path / "model")
    printed, _, tensors = exported(tmp_path / "model", measures=kind == "Q4_0")
    assert {found for name, (found, values) in tensors.items() if "blk" in name and values.ndim == 2} == {kind}
    assert ("keep their exact values" in printed) == (kind != "F16")
    assert tensors["output.weight"][0] == ("F16" if kind == "F16" else "Q8_0")
    assert_holds(tensors, oracle, 1e-3 if kind == "F16" else 0, 4e-3)
    assert ("KL from the served model" in printed) == (kind == "Q4_0")


def test_the_prompt_end_tokens_and_defaults_travel(tmp_path):
    tokenizer = tokenizers.build("bytes", templates.WITH_BOS, plain=["<think>"])
    with_tokenizer(tmp_path / "model", tokenizer)
    flags = ["--system-prompt", SYSTEM, "--top-p", "0.5", "--stop", "\n\n", "--stop", '"""', "--max-new-tokens", "9"]
    printed, keys, _ = exported(tmp_path / "model", *flags)
    chat = [{"role": "user", "content": "hello"}]
    text = tokenizer.apply_chat_template(chat, chat_template=keys["tokenizer.chat_template"], tokenize=False)
    assert text == f"<s><|open|>system\n{SYSTEM}<|close|>\n<|open|>user\nhello<|close|>\n"
    vocabulary = {key.removeprefix("tokenizer.ggml."): value for key, value in keys.items()}
    types = dict(zip(vocabulary["tokens"], map(gguf.TokenType, vocabulary["token_type"]), strict=True))
    assert [types[token].name for token in ("a", "<|open|>", "<think>")] == ["NORMAL", "CONTROL", "USER_DEFINED"]
    assert [vocabulary["tokens"][vocabulary[f"{end}_token_id"]] for end in ("eos", "eot")] == ["</s>", "<|close|>"]
    assert (vocabulary["pre"], vocabulary["add_bos_token"], len(types)) == ("gpt-2", True, len(tokenizer) + 3)
    assert [keys[f"general.sampling.{name}"] for name in ("temp", "top_p", "top_k", "min_p")] == [1, 0.5, 0, 0]

    head, template, rest = (tmp_path / "out/Modelfile").read_text().split('"""', 2)
    assert head == "FROM ./model.gguf\n\nTEMPLATE " and template.endswith("{{ end }}")
    constants = re.findall(r'\{\{ ("(?:[^"\\]|\\.)*") \}\}', template)
    assert f"<|open|>system\n{SYSTEM}<|close|>\n<|open|>user\n" in map(eval, constants)  # Go's escapes are Python's
    for line in ("repeat_penalty 1.0", "num_predict 9", 'stop """<|close|>"""', 'stop """\n\n"""'):
        assert f"PARAMETER {line}\n" in rest
    assert 'A Modelfile cannot hold the stop string \'"""\'' in printed


@pytest.mark.parametrize(("kind", "has_prefix"), [("legacy", True), ("metaspace", False)])
def test_sentencepiece_gets_its_space_as_in_training(tmp_path, kind, has_prefix):
    with_tokenizer(tmp_path / "model", tokenizers.build(kind, templates.STRICT))
    assert exported(tmp_path / "model")[1]["tokenizer.ggml.add_space_prefix"] == has_prefix


@pytest.mark.parametrize(
    ("kind", "template", "reader"),
    [
        ("stripping", templates.PLAIN, "the GGUF file"),
        ("bytes", templates.turns(start="{{ messages | length }}"), "the Modelfile"),
    ],
)
def test_a_rule_that_the_readers_lack_is_reported(tmp_path, kind, template, reader):
    with_tokenizer(tmp_path / "model", tokenizers.build(kind, template))
    assert re.search(rf"Mismatch .*{reader} gives \d of 6 chats another", exported(tmp_path / "model", status=1)[0])


def test_an_option_that_older_ollamas_misread_is_named(tmp_path):
    upload(small(rope_parameters=YARN | {"rope_theta": 1e4}), tmp_path / "model")
    assert "Ollama before 0.30 may compute this model's RoPE differently" in exported(tmp_path / "model")[0]


def test_a_window_that_llama_cpp_lacks_shortens_the_context(tmp_path):
    upload(small("mistral", sliding_window=200), tmp_path / "model")
    printed, keys, _ = exported(tmp_path / "model")
    assert keys["llama.context_length"] == 200 and "context is cut to 200 tokens" in printed


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("gpt2", {}, "writes no GGUF of gpt2 models, only of gemma2, "),
        ("qwen3", {"attention_bias": True}, "as it has biases"),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, "as it has another activation"),
        ("gemma2", {"head_dim": 8, "tie_word_embeddings": True}, "another scale on attention scores"),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, "not normalised"),
    ],
)
def test_a_model_that_would_be_computed_differently_is_refused(tmp_path, family, options, cause):
    upload(small(family, **options), tmp_path / "model")
    with pytest.raises(ExportError, match=cause):
        exported(tmp_path / "model")


def test_another_kind_of_tokenizer_and_a_missing_package_are_refused(tmp_path, monkeypatch):
    with_tokenizer(tmp_path / "model", tokenizers.build("unigram", templates.PLAIN))
    with pytest.raises(ExportError, match="tokenizer is of the kind Unigram"):
        exported(tmp_path / "model")
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ExportError, match=r"pip install 'handrail\[gguf\]'"):
        exported(tmp_path / "model")


def test_experts_are_stacked(tmp_path):
    model = upload(small("mixtral", num_local_experts=4), tmp_path / "model")
    tensors, experts = exported(tmp_path / "model")[2], model.model.layers[1].mlp.experts
    stacked = np.concatenate([tensors[f"blk.1.ffn_{name}_exps.weight"][1] for name in ("gate", "up")], axis=1)
    np.testing.assert_allclose(stacked, experts.gate_up_proj.detach(), atol=1e-6)


def test_llama_servers_own_variables_do_not_change_the_prompt(tmp_path):
    template = templates.PLAIN + "{{ date_string | default('undated') }} {{ enable_thinking }}"
    with_tokenizer(tmp_path / "model", tokenizer := tokenizers.build("bytes", template))
    keys = exported(tmp_path / "model", "--chat-template-kwargs", '{"enable_thinking": false}')[1]
    given = {"chat_template": keys["tokenizer.chat_template"], "enable_thinking": True, "date_string": "Today"}
    text = tokenizer.apply_chat_template([{"role": "user", "content": "hello"}], tokenize=False, **given)
    assert text.endswith("undated False")


def test_the_modelfile_follows_a_template_that_puts_the_system_prompt_last(tmp_path):
    late = "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    template = "{% for m in messages if m.role != 'system' %}[ASK]" + late + "{{ m.content }}[/ASK]{% endfor %}"
    with_tokenizer(tmp_path / "model", tokenizers.build("bytes", template))
    assert "the Modelfile gives all 6 chats the same" in exported(tmp_path / "model", "--system-prompt", "Be brief")[0]


@pytest.mark.parametrize("family", families())
def test_a_family_has_the_tensors_of_its_architecture(tmp_path, family):
    model = save_model(family, next(options for name, options in MODELS if name == family), tmp_path / "model")
    _, keys, tensors = exported(tmp_path / "model")
    [architecture] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == keys["general.architecture"])
    known = {gguf.TENSOR_NAMES[each] for each in gguf.MODEL_TENSORS[architecture]}
    assert {re.sub(r"\.(weight|bias)$", "", re.sub(r"\.\d+\.", ".{bid}.", name)) for name in tensors} <= known
    in_layers = sum(values.size for name, (_, values) in tensors.items() if name.startswith("blk."))
    assert in_layers == sum(each.numel() for each in model.get_decoder().layers.parameters())
