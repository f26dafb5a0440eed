"""Exported files in the real llama.cpp. They run where llama-cpp-python of benchmarks/requirements.txt is installed."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from handrail.export.gguf.architecture import families
from handrail.export.samples import general_samples
from handrail.export.served import ServedModel
from handrail.models.gguf import PRE_TOKENIZERS
from tests.support import templates, tokenizers
from tests.support.export import SYSTEM, export, with_tokenizer
from tests.support.models import logits_of
from tests.support.quantized import save_quantized
from tests.support.uploads import ROWS, gemma3, opened, small, upload

llama_cpp = pytest.importorskip("llama_cpp")
pytestmark = pytest.mark.once

IDS = np.random.default_rng(0).integers(4, ROWS, 40).tolist()
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6, "tie_word_embeddings": True}
GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.6, "logits_scaling": 1.5, "attention_multiplier": 0.2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]}
LINEAR = {"rope_type": "linear", "factor": 4.0}


def by_layer(full, sliding_theta):
    sliding = {"rope_type": "default", "rope_theta": sliding_theta}
    return {"rope_parameters": {"full_attention": full | {"rope_theta": 5e3}, "sliding_attention": sliding}}


MODELS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 5e3}}),
    ("llama", {"rope_parameters": LINEAR | {"rope_theta": 1e4}}),
    ("mistral", {}),
    ("ministral", {"head_dim": 8, "sliding_window": 300, "layer_types": ["full_attention", "sliding_attention"]}),
    ("mixtral", EXPERTS),
    ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": 1e4, "attention_factor": 1.4}}),
    ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}),
    ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    ("gemma2", GEMMA | {"num_hidden_layers": 46, "query_pre_attn_scalar": 8, "initializer_range": 0.1}),
    ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "tie_word_embeddings": False} | by_layer(LINEAR, 100.0)),
    ("gemma3", {}),
    ("phi3", {}),
    ("phi3", {"original_max_position_embeddings": 256, "rope_parameters": LONG | {"partial_rotary_factor": 0.75}}),
    ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    ("granitemoe", GRANITE | EXPERTS),
    ("smollm3", {"num_hidden_layers": 5}),
    ("olmo2", {"tie_word_embeddings": True}),
    ("olmo3", {"num_hidden_layers": 5, "sliding_window": 6} | by_layer(YARN, 5e3)),
    ("lfm2", {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 16}),
]


def run(model, *flags):
    export(model, model.with_name("out"), "--format", "gguf", *flags)
    options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "logits_all": True, "type_k": 0, "type_v": 0}
    return closing(llama_cpp.Llama(str(model.with_name("out") / "model.gguf"), verbose=False, **options))


def assert_same_logits(folder, oracle, tolerance, *flags):
    with run(folder, *flags) as model:
        model.eval(IDS)
        np.testing.assert_allclose(model.scores[: len(IDS)], logits_of(oracle, IDS), atol=tolerance)


def test_every_family_is_tried():
    assert {family for family, _ in MODELS} == set(families())


@pytest.mark.parametrize(("family", "options"), MODELS)
def test_a_family_gives_transformers_logits(tmp_path, family, options):
    oracle = upload(
        gemma3(query_pre_attn_scalar=8) if family == "gemma3" else small(family, **options), tmp_path / "model"
    )
    tolerance = 1e-2 if "gemma" in family else 5e-4  # llama.cpp looks GELU up in a table of float16
    assert_same_logits(tmp_path / "model", oracle, tolerance, "--dtype", "float32")


@pytest.mark.parametrize("format", ["w4a16", "w8a16"])
def test_stored_integers_run(tmp_path, format):
    oracle = save_quantized(
        format, small(hidden_size=64, intermediate_size=96, initializer_range=0.05), tmp_path / "model"
    )
    assert_same_logits(tmp_path / "model", oracle, 0.05)  # llama.cpp rounds the activations to 8 bits


def byte_level(pre):
    """Train merges on unsplit text, so that they cross the edges of words and another pattern gives other ids."""
    backend, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = as_bytes, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=as_bytes.alphabet(), show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    backend.pre_tokenizer, backend.model.ignore_merges = pre_tokenizers.Sequence([*splits, as_bytes]), pre.ignore_merges
    backend.add_special_tokens(list(tokenizers.CONTROLS))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=templates.PLAIN
    )


TEXTS = [
    *(Path(__file__).parents[2] / "benchmarks/prose.txt").read_text().splitlines()[:1],
    "I'LL pay $1234567.89 on 2026-06-12, won't I?\n\n\tcamelCase HTTPServer a/b//\n  x  \r\n",
    "¿Dónde está? 駅はどこですか 🙂 the weather in Paris",
]


@pytest.mark.parametrize(
    "kind", [*PRE_TOKENIZERS, "legacy", "metaspace", "stripping"], ids=lambda it: getattr(it, "name", it)
)
def test_a_tokenizer_and_the_template_give_handrails_ids(tmp_path, kind):
    controls = (*tokenizers.CONTROLS, "<|endoftext|>", "<unk>")
    tokenizer = (
        tokenizers.build(kind, templates.STRICT, special=controls) if isinstance(kind, str) else byte_level(kind)
    )
    with_tokenizer(tmp_path / "model", tokenizer, max_position_embeddings=2048)
    served = ServedModel.of(opened(tmp_path / "model", system_prompt=SYSTEM))
    chats = [each.as_json for each in general_samples(served)] + [[{"role": "user", "content": it}] for it in TEXTS]
    with run(tmp_path / "model", "--system-prompt", SYSTEM) as model:
        assert isinstance(kind, str) or model.metadata["tokenizer.ggml.pre"] == kind.name
        render = llama_cpp.llama_chat_format.Jinja2ChatFormatter(
            model.metadata["tokenizer.chat_template"], "</s>", "<s>"
        )
        for chat in chats:
            ids = model.tokenize(render(messages=chat).prompt.encode(), add_bos=False, special=True)
            assert tuple(ids) == served.prompt(chat).ids
