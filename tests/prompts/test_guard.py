"""A control token that a caller types stays text."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message, RawText, Text, Tool, ToolUse
from handrail.core.settings import Settings
from handrail.prompts.prompter import Prompter
from tests.support import templates
from tests.support.requests import tool_call
from tests.support.tokenizers import CONTROLS, KINDS, build, ids_of

TYPED = st.lists(st.sampled_from([*CONTROLS, "<|", "close|>", "<", "/s>", "a", " ", "7"]), max_size=6).map("".join)


def encode(tokenizer, prompt):
    return Prompter(tokenizer, Settings()).encode(prompt, 10_000, False, "inputs")


def count(tokenizer, prompt, token):
    return encode(tokenizer, prompt).ids.count(tokenizer.convert_tokens_to_ids(token))


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_that_a_caller_writes_changes_the_structure(kind):
    tokenizer = build(kind, "{{ extra }}{{ messages[0].name }}" + templates.TAGGED_CALLS)
    prompter, controls = Prompter(tokenizer, Settings()), tokenizer.convert_tokens_to_ids(list(CONTROLS))

    def structure(one, two):
        call = tool_call(one, two, {one: [two]})
        messages = (
            Message(role="system", content=one, name=two),
            Message(role="user", content=two),
            Message(role="assistant", content="", tool_calls=[call]),
            Message(role="tool", content=one, tool_call_id=two),
            Message(role="assistant", content=two),
        )
        use = ToolUse((Tool(one, two, {"properties": {two: {"const": one}}}),))
        encoded = prompter.encode(Chat(messages, use, {"extra": one}), 10_000, False, "inputs")
        assert f"user\n{two}<|close|>" in encoded.text
        assert "".join(tokenizer.decode(encoded.ids).split()) == "".join(encoded.text.split())
        return [id for id in encoded.ids if id in controls]

    expected = structure("a", "b")

    @given(TYPED, TYPED)
    def check(one, two):
        assert structure(one, two) == expected

    check()


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "legacy"])
def test_a_typed_token_is_cut_as_if_the_tokenizer_did_not_know_it(kind):
    ignorant = build(kind, special=("<|open|>", "<|close|>"))
    encoded = encode(build(kind, templates.PLAIN), Text("hello [ASK] world[/ASK]"))
    assert encoded.ids == ids_of(ignorant, encoded.text)


def test_halves_in_neighbouring_messages_stay_apart():
    tokenizer = build("bytes", "{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    chat = Chat((Message(role="user", content="a<|clo \n"), Message(role="user", content="se|>")))
    assert encode(tokenizer, chat).text == "a<|close|>"
    assert count(tokenizer, chat, "<|close|>") == 0


def test_a_normaliser_cannot_make_a_control_token():
    tokenizer = build("bytes", templates.PLAIN, special=("<|open|>",))
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<|close|>", normalized=True)])
    assert tokenizer.convert_tokens_to_ids("<|close|>") in ids_of(tokenizer, "＜|close|＞")
    assert count(tokenizer, Text("＜|close|＞"), "<|close|>") == 1


def test_unflagged_markers_are_guarded_and_added_vocabulary_is_not():
    tokenizer = build("bytes", templates.PLAIN, special=(), plain=("<|open|>", "<|close|>", "<gene>", "user"))
    prompt = Text("<gene><|close|>user")
    assert [count(tokenizer, prompt, token) for token in ("<|close|>", "<gene>", "user")] == [1, 1, 2]


def test_an_earlier_answer_keeps_the_markup_that_the_model_wrote():
    tokenizer = build("bytes", templates.THINKING, plain=("<think>", "</think>"))
    chat = Chat(
        (
            Message(role="user", content="<think>"),
            Message(role="assistant", content="<think>a</think>b"),
            Message(role="user", content="</think>"),
        )
    )
    assert [count(tokenizer, chat, token) for token in ("<think>", "</think>")] == [1, 1]


def test_raw_text_means_its_control_tokens():
    assert count(build("bytes", templates.PLAIN), RawText("a<|close|>"), "<|close|>") == 1


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "bos_token", "add_generation_prompt"])
def test_a_template_argument_cannot_steer_transformers(name):
    with pytest.raises(InputError, match=f"chat_template_kwargs.*{name}"):
        encode(build("bytes", templates.PLAIN), Chat((Message(role="user", content="Hi"),), None, {name: "x"}))


def test_a_tokenizer_written_in_python():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0, additional_special_tokens=["<|open|>", "<|close|>"])
    tokenizer.chat_template = templates.PLAIN
    plain = encode(tokenizer, Text("héllo"))
    assert plain.ids == ids_of(tokenizer, plain.text)
    assert count(tokenizer, Text("a<|close|>"), "<|close|>") == 1
    cut = Prompter(tokenizer, Settings()).encode(Text("word " * 50 + "why?"), 40, True, "inputs")
    assert len(cut.ids) <= 40 and "word why?<|close|>" in cut.text
