"""A tokenizer that is read without transformers is the one that transformers would have made."""

import json
from unittest import mock

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from handrail.checkpoint import tokenizer as reader
from handrail.checkpoint.plain_tokenizer import PlainTokenizer
from handrail.core.prompt import Chat
from handrail.outputs.detokenizer import special_token_ids
from handrail.prompts.prompter import Prompter
from tests.support.models import GPT2, SMALL
from tests.support.tokenizers import KINDS, build
from tests.support.uploads import TEMPLATE, edit_json, opened, refusal, small, upload

SETTINGS, OLDER = "tokenizer_config.json", "special_tokens_map.json"
TEXT = " Héllo,  world 1234 <|im_end|>\n😀</s> x <|turn|> [ASK] <new> <|open|>a"
FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
TURN = {"content": "<|turn|>", "special": True, **FLAGS}


def traits(tokenizer):
    roles = [getattr(tokenizer, f"{role}_token{id}") for role in ("bos", "eos", "unk", "pad") for id in ("", "_id")]
    return (
        tokenizer.encode(TEXT),
        tokenizer.encode(TEXT, add_special_tokens=False),
        (len(tokenizer), tokenizer.vocab_size, tokenizer.get_added_vocab(), tokenizer.convert_tokens_to_ids("absent")),
        tokenizer.get_vocab(),
        (roles, special_token_ids(tokenizer), tokenizer.special_tokens_map, set(tokenizer.SPECIAL_TOKENS_ATTRIBUTES)),
    )


def assert_same(folder, plain=True):
    found = opened(folder)
    with mock.patch.object(reader, "plain_tokenizer", return_value=None):
        oracle = opened(folder).tokenizer
    assert isinstance(found.tokenizer, PlainTokenizer) == plain
    assert traits(found.tokenizer) == traits(oracle)
    return found, oracle


@pytest.mark.parametrize("name", [SMALL, GPT2])
def test_a_real_tokenizer(name):
    found, oracle = assert_same(name)
    if oracle.chat_template:
        messages = ({"role": "user", "content": "Héllo 😀"},)
        prompt = Prompter(found.tokenizer, found.settings).encode(Chat(messages), 100, False, "messages")
        text = oracle.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        assert (prompt.text, list(prompt.ids)) == (text, oracle.encode(text, add_special_tokens=False))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_as_transformers_saves_it(tmp_path, kind):
    upload(small(vocab_size=600), tmp_path, tokenizer=False)
    build(kind, TEMPLATE, plain=["<new>"]).save_pretrained(tmp_path)
    assert_same(tmp_path)


@pytest.mark.parametrize(
    ("plain", "settings", "older"),
    [
        (True, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, "pad_token": None}, None),
        (True, {"additional_special_tokens": ["<|turn|>"], "extra_special_tokens": {"turn_token": "<|turn|>"}}, None),
        (True, {"extra_special_tokens": ["<|turn|>"], "image_token": "<unk>", "split_special_tokens": False}, None),
        (True, {"pad_token": TURN | {"__type": "AddedToken"}, "add_prefix_space": None}, None),
        (True, {"added_tokens_decoder": {"3": TURN | {"lstrip": True}, "260": TURN | {"content": "<new>"}}}, None),
        (True, {"added_tokens_decoder": {"260": FLAGS | {"content": "<new>"}}, "pad_token": "<new>"}, None),
        (True, {"added_tokens_decoder": {"3": TURN}}, {"eos_token": "<|turn|>"}),
        (True, {}, {"eos_token": FLAGS | {"content": "<|turn|>"}, "additional_special_tokens": ["<unk>"]}),
        (False, {}, {"eos_token": FLAGS | {"content": "<|turn|>", "lstrip": True}}),
        (False, {"additional_special_tokens": ["<|turn|>"]}, {"additional_special_tokens": ["<unk>"]}),
        (False, {"pad_token": "<new>"}, None),
        (False, {"unk_token": "a"}, None),
        (False, {"add_prefix_space": True}, None),
        (False, {"split_special_tokens": True}, None),
    ],
)
def test_settings(repo, plain, settings, older):
    edit_json(repo / SETTINGS, **settings)
    if older:
        (repo / OLDER).write_text(json.dumps(older))
    assert_same(repo, plain)


@pytest.mark.parametrize(("added", "plain"), [({"<|turn|>": 3}, True), ({"<new>": 260}, False)])
def test_added_tokens_in_a_file_of_their_own(repo, added, plain):
    (repo / "added_tokens.json").write_text(json.dumps(added))
    assert_same(repo, plain)


@pytest.mark.parametrize(
    ("change", "plain"),
    [
        (lambda saved: saved.enable_padding(pad_token="<unk>"), True),
        (lambda saved: saved.enable_padding(pad_token="<new>"), False),
        (lambda saved: setattr(saved, "pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)), False),
    ],
)
def test_what_transformers_takes_from_the_pipeline_or_changes_in_it(repo, change, plain):
    change(saved := Tokenizer.from_file(str(repo / "tokenizer.json")))
    saved.save(str(repo / "tokenizer.json"))
    assert_same(repo, plain)


def test_a_bos_that_both_files_leave_to_the_family(repo):
    edit_json(repo / SETTINGS, drop=("bos_token",))
    edit_json(repo / "config.json", drop=("bos_token_id",))
    assert assert_same(repo)[0].tokenizer.bos_token == "<s>"


@pytest.mark.parametrize("settings", [{"padding_side": "up"}, {"eos_token": 2}, {"added_tokens_decoder": {"3": "a"}}])
def test_what_transformers_refuses_is_refused(repo, settings):
    edit_json(repo / SETTINGS, **settings)
    assert "cannot be loaded" in refusal(repo)
