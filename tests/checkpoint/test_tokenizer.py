import io
import json
import tempfile

import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer

from tests.support.models import SMALL, small_tokenizer
from tests.support.uploads import POINTER, ROWS, TEMPLATE, edit_json, opened, refusal, small, upload, write_tokenizer

SETTINGS = "tokenizer_config.json"
TEXT = " Héllo,  world 1234 <|im_end|>\n😀</s> x"


def test_a_real_tokenizer_splits_as_in_transformers():
    checkpoint, oracle = opened(SMALL), small_tokenizer()
    assert checkpoint.tokenizer.encode(TEXT) == oracle.encode(TEXT)
    assert checkpoint.tokenizer.chat_template == oracle.chat_template
    assert checkpoint.eos_token_ids == {oracle.eos_token_id}


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "TokenizersBackend", "backend": "tokenizers", "extra_special_tokens": ["<|turn|>"]},
        {"tokenizer_class": "LlamaTokenizer", "additional_special_tokens": ["<|turn|>"], "extra_special_tokens": {}},
        {"extra_special_tokens": {"turn_token": "<|turn|>"}},
        {"model_specific_special_tokens": {"turn_token": "<|turn|>"}, "turn_token": "<|turn|>"},
        {"pad_token": {"__type": "AddedToken", "content": "<|turn|>", "lstrip": False, "normalized": False}},
    ],
)
def test_settings_saved_by_either_version(repo, settings):
    edit_json(repo / SETTINGS, **settings)
    tokenizer = opened(repo).tokenizer
    assert tokenizer.encode(TEXT) == Tokenizer.from_file(str(repo / "tokenizer.json")).encode(TEXT).ids
    assert "<|turn|>" in tokenizer.all_special_tokens


def test_truncation_and_padding_left_on_by_a_trainer(repo):
    saved = Tokenizer.from_file(str(repo / "tokenizer.json"))
    saved.enable_truncation(2)
    saved.enable_padding(length=50)
    saved.save(str(repo / "tokenizer.json"))
    assert len(opened(repo).tokenizer.backend_tokenizer.encode("abcde").ids) == 5


@pytest.mark.parametrize(("kind", "adds"), [("LlamaTokenizerFast", True), ("Qwen2Tokenizer", False)])
def test_add_bos_token_counts_for_the_classes_that_followed_it(repo, kind, adds):
    edit_json(repo / SETTINGS, tokenizer_class=kind, add_bos_token=True)
    assert (opened(repo).tokenizer.encode("a")[0] == 1) == adds


def test_special_tokens_from_the_other_files(repo):
    edit_json(repo / SETTINGS, drop=("bos_token", "eos_token"))
    (repo / "special_tokens_map.json").write_text('{"eos_token": "<|turn|>"}', encoding="utf-16")
    tokenizer = opened(repo).tokenizer
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<s>", "<|turn|>")


@pytest.mark.parametrize("whole", [True, False])
def test_unnamed_special_tokens_as_objects(repo, whole):
    if not whole:
        Tokenizer.from_file(str(repo / "tokenizer.json")).model.save(str(repo))
        (repo / "tokenizer.json").unlink()
        edit_json(repo / SETTINGS, tokenizer_class="GPT2Tokenizer", unk_token="<unk>")
    token = {"content": "<|new|>", "lstrip": True, "normalized": False, "rstrip": False, "single_word": False}
    (repo / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": [token]}))
    tokenizer = opened(repo).tokenizer
    assert "<|new|>" in tokenizer.all_special_tokens
    assert tokenizer.encode("a <|new|>") == [*tokenizer.encode("a"), ROWS]


def test_a_vocabulary_with_merges(repo):
    saved = Tokenizer.from_file(str(repo / "tokenizer.json"))
    saved.model.save(str(repo))
    (repo / "tokenizer.json").unlink()
    edit_json(repo / SETTINGS, tokenizer_class="GPT2Tokenizer", unk_token="<unk>")
    assert opened(repo).tokenizer.encode(TEXT) == saved.encode(TEXT).ids
    (repo / "merges.txt").unlink()
    assert "tokenizer" in refusal(repo)


def test_a_sentencepiece_model_alone(repo):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the sea and the sky"] * 9), model_writer=trained, vocab_size=20, model_type="bpe"
    )
    (repo / "tokenizer.json").unlink()
    (repo / "tokenizer.model").write_bytes(trained.getvalue())
    edit_json(repo / SETTINGS, tokenizer_class="LlamaTokenizer")
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    assert opened(repo).tokenizer.encode("the sky", add_special_tokens=False) == oracle.encode("the sky")


@pytest.mark.parametrize(
    ("files", "in_settings", "found"),
    [
        ({}, None, None),
        ({"chat_template.jinja": "\ufeffa\r\nb"}, "stale", "a\nb"),
        ({"chat_template.jinja": "\n"}, "a", "a"),
        ({"chat_template.json": '{"chat_template": "a"}'}, None, "a"),
        ({}, [{"name": "default", "template": "a"}, {"name": "rag", "template": "b"}], {"default": "a", "rag": "b"}),
        ({"chat_template.jinja": "a", "additional_chat_templates/rag.jinja": "b"}, None, {"default": "a", "rag": "b"}),
    ],
)
def test_the_template_is_found_wherever_it_is_kept(repo, files, in_settings, found):
    edit_json(repo / SETTINGS, chat_template=in_settings)
    for name, text in files.items():
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_bytes(text.encode())
    assert opened(repo).tokenizer.chat_template == found


def test_a_template_file_is_never_passed_over(repo):
    edit_json(repo / SETTINGS, chat_template=None, model_max_length="2")
    (repo / "chat_template.JINJA").write_text("a")
    tokenizer = opened(repo).tokenizer
    assert (tokenizer.chat_template, len(tokenizer.encode("abc"))) == ("a", 3)
    (repo / "chat_template.JINJA").write_text("")
    assert "chat_template.jinja is empty" in refusal(repo)


def test_what_this_version_saves(repo):
    transformers.AutoTokenizer.from_pretrained(repo).save_pretrained(repo)
    assert opened(repo).tokenizer.chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("text", "cause"), [(POINTER, "tokenizer.json is a Git LFS"), ('{"model": {', "not valid JSON"), ("{}", "Save it")]
)
def test_a_bad_tokenizer_file(repo, text, cause):
    (repo / "tokenizer.json").write_text(text)
    assert cause in refusal(repo)


def test_tokens_without_embeddings(repo, tmp_path):
    write_tokenizer(repo, added=["[PAD]"], pad_token="[PAD]")
    assert "no embeddings for the added tokens [PAD]" in opened(repo).notes[-1]
    write_tokenizer(repo, added=["<|new|>"], chat_template=f"<|new|>{TEMPLATE}")
    assert "adds <|new|>" in refusal(repo)
    upload(small(vocab_size=100), tmp_path / "other")
    assert f"has {ROWS} tokens" in refusal(tmp_path / "other")


def test_end_tokens_are_the_union(repo):
    edit_json(repo / "config.json", eos_token_id=[7, 99999])
    (repo / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, "9", "<|turn|>"], "top_k": 5}))
    assert opened(repo).eos_token_ids == {2, 3, 7, 8, 9}
    assert opened(repo, eos_token_id="11").eos_token_ids == {2, 3, 7, 8, 9, 11}
    assert "eos_token_id has 9999, and the model's ids end at" in refusal(repo, eos_token_id=[11, 9999])
    assert opened(repo).settings.top_k == 5
    edit_json(repo / "generation_config.json", eos_token_id="stop")
    assert "generation_config.json has a bad value" in refusal(repo)


def test_a_default_of_the_configs_class_is_no_end_token(repo):
    edit_json(repo / "config.json", drop=("eos_token_id",))
    edit_json(repo / SETTINGS, eos_token="<|turn|>")
    (repo / "generation_config.json").unlink()
    assert opened(repo).eos_token_ids == {3}


def test_no_room_for_temporary_files_is_the_disks_fault(repo):
    resource = pytest.importorskip("resource")
    edit_json(repo / SETTINGS, unusual=True)  # only transformers needs such files
    opened(repo)  # so that nothing is left to import, which writes files too
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = refusal(repo)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"temporary files cannot be written to {tempfile.gettempdir()}" in message
    assert "tokenizer" not in message.replace(tempfile.gettempdir(), "")


def test_no_folder_for_temporary_files_is_the_disks_fault(repo, monkeypatch):
    edit_json(repo / SETTINGS, unusual=True)
    opened(repo)
    monkeypatch.setattr(tempfile, "tempdir", str(repo / "absent"))
    assert "set TMPDIR" in refusal(repo)
