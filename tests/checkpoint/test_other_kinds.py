"""A model that Handrail does not serve is named for what it is."""

import json

import pytest
import transformers

from handrail.opening import checkpoint
from tests.support.uploads import edit_json, refusal, upload_adapter

TINY = {"vocab_size": 64, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("auto_class", "family", "kind", "server"),
    [
        ("AutoModel", "bert", "an encoder (bert)", "TEI"),
        ("AutoModelForMaskedLM", "roberta", "an encoder (roberta)", "pipeline"),
        ("AutoModelForSequenceClassification", "distilbert", "a classifier", "TEI"),
        ("AutoModelForTokenClassification", "bert", "a token classifier", "pipeline"),
        ("AutoModelForSeq2SeqLM", "t5", "an encoder-decoder model (t5)", "pipeline"),
    ],
)
def test_other_architectures(tmp_path, auto_class, family, kind, server):
    config = transformers.AutoConfig.for_model(family, **TINY)
    getattr(transformers, auto_class).from_config(config).save_pretrained(tmp_path)
    message = refusal(tmp_path)
    assert kind in message
    assert server in message


def test_a_decoder_made_into_an_embedding_model(repo):
    (repo / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling"}]))
    assert "sentence-transformers embedding model" in refusal(repo)


def test_an_embedding_adapter(tmp_path):
    upload_adapter(tmp_path / "adapter", tmp_path / "base")
    edit_json(tmp_path / "adapter/adapter_config.json", task_type="FEATURE_EXTRACTION")
    assert "an embedding model" in refusal(tmp_path / "adapter")


def test_an_mlx_adapter(tmp_path):
    (tmp_path / "adapters.safetensors").touch()
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_parameters": {"rank": 8}}))
    assert "MLX adapter" in refusal(tmp_path)
    assert "mlx_lm.fuse" in refusal(tmp_path)


def test_a_diffusion_pipeline(repo, tmp_path):
    (pipeline := tmp_path / "pipeline").mkdir()
    repo.rename(pipeline / "text_encoder")
    (pipeline / "model_index.json").write_text("{}")
    assert "diffusers" in refusal(pipeline)


def test_a_repo_with_only_mistrals_own_tokenizer(repo):
    (repo / "tokenizer.json").rename(repo / "tekken.json")
    assert "tekken.json, the tokenizer of mistral-common" in refusal(repo)


def test_a_librarys_exception_becomes_a_refusal_that_blames_no_file(repo, monkeypatch):
    monkeypatch.setattr(checkpoint, "layout_of", lambda *_: {}["head_dim"])
    assert "may be no fault of its files: KeyError" in refusal(repo)
