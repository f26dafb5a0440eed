"""Exported files in the real llama.cpp. They run where llama-cpp-python of benchmarks/requirements.txt is installed."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from handrail.export.samples import general_samples
from handrail.export.served import ServedModel
from handrail.models.gguf import PRE_TOKENIZERS
from tests.support import templates, tokenizers
from tests.support.export import SYSTEM, export, with_tokenizer
from tests.support.gguf_families import DELTA_NET, EXPERTS, MODELS, save_model
from tests.support.models import logits_of
from tests.support.quantized import save_quantized
from tests.support.uploads import ROWS, opened, small

llama_cpp = pytest.importorskip("llama_cpp")
pytestmark = pytest.mark.once

IDS = np.random.default_rng(0).integers(4, ROWS, 40).tolist()


def run(model, *flags):
    export(model, model.with_name("out"), "--format", "gguf", *flags)
    options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "logits_all": True, "type_k": 0, "type_v": 0}
    return closing(llama_cpp.Llama(str(model.with_name("out") / "model.gguf"), verbose=False, **options))


def assert_same_logits(folder, oracle, tolerance, *flags):
    with run(folder, *flags) as model:
        model.eval(IDS)
        np.testing.assert_allclose(model.scores[: len(IDS)], logits_of(oracle, IDS), atol=tolerance)


@pytest.mark.parametrize(("family", "options"), MODELS)
def test_a_family_gives_transformers_logits(tmp_path, family, options):
    oracle = save_model(family, options, tmp_path / "model")
    tolerance = 1e-2 if "gemma" in family else 5e-4  # llama.cpp looks GELU up in a table of float16
    assert_same_logits(tmp_path / "model", oracle, tolerance, "--dtype", "float32")


@pytest.mark.parametrize(
    ("format", "family", "options"),
    [
        ("w4a16", "llama", {}),
        ("w8a16", "llama", {}),
        ("w4a16", "mixtral", EXPERTS | {"num_experts_per_tok": 4}),  # so that rounding picks no other expert
        ("w4a16", "qwen3_5_text", DELTA_NET),
    ],
)
def test_stored_integers_run(tmp_path, format, family, options):
    oracle = save_quantized(
        format,
        small(family, hidden_size=64, intermediate_size=96, initializer_range=0.05, **options),
        tmp_path / "model",
    )
    assert_same_logits(tmp_path / "model", oracle, 0.2)  # llama.cpp rounds the activations to 8 bits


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
    if kind == "stripping":  # as in Phi-3, whose added tokens drop the whitespace after them
        tokenizer = tokenizers.build("legacy", templates.WITH_BOS, special=("<|endoftext|>", "<unk>"))
        tokenizer.add_tokens(
            [AddedToken(each, rstrip=True, special=True, normalized=False) for each in ("<|open|>", "<|close|>")]
        )
    else:
        tokenizer = tokenizers.build(kind, templates.STRICT) if isinstance(kind, str) else byte_level(kind)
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
