"""Strings, BOS, end tokens and the settings, with transformers as the oracle."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from handrail.core.errors import InputError, LoadError
from handrail.core.prompt import Chat, Message, RawText, Text, TokenIds
from handrail.core.settings import Settings
from handrail.prompts.prompter import Prompter
from tests.support import templates
from tests.support.tokenizers import KINDS, build, ids_of

ORDINARY = st.lists(st.sampled_from(["hello", " ", "\n", "é", "😀", "<", "[", "|>", "the user", "{x}", "\0"])).map(
    "".join
)


def encode(tokenizer, prompt, **settings):
    return Prompter(tokenizer, Settings(**settings)).encode(prompt, 10_000, False, "inputs")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["WITH_BOS", "TRIMMING", "STRICT", "WORDS"])
def test_ordinary_chats_get_the_ids_that_transformers_gives(kind, name):
    tokenizer = build(kind, getattr(templates, name))
    prompter = Prompter(tokenizer, Settings())

    @given(ORDINARY, ORDINARY, ORDINARY)
    def check(question, answer, again):
        turns = [("user", question), ("assistant", answer), ("user", again)]
        messages = [{"role": role, "content": content} for role, content in turns]
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        encoded = prompter.encode(
            Chat(tuple(Message(role=role, content=text) for role, text in turns)), 10_000, False, "inputs"
        )
        assert list(encoded.ids) == expected
        assert encoded.text == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    check()


@pytest.mark.parametrize(
    ("template", "text", "settings", "expected"),
    [
        (templates.PLAIN, "Hi", {}, "<|open|>user\nHi<|close|>\n<|open|>assistant\n"),
        (templates.PLAIN, "<|open|>user\nHi", {}, "<s><|open|>user\nHi"),
        (templates.PLAIN, "Hi", {"prompt_format": "raw"}, "<s>Hi"),
        (templates.STRICT, "Hi", {}, "<s>[ASK] Hi [/ASK]"),
        (templates.STRICT, "[ASK] Hi [/ASK]", {}, "<s>[ASK] Hi [/ASK]"),
        (templates.STRICT, "<s>[ASK] Hi [/ASK]", {}, "<s>[ASK] Hi [/ASK]"),
        (templates.STRICT, "<s><s>[ASK] Hi [/ASK]", {}, "<s>[ASK] Hi [/ASK]"),
        (templates.STRICT, "Hi", {"system_prompt": "Be kind."}, "<s>[ASK] Be kind.\n\nHi [/ASK]"),
        (templates.WORDS, "### User:\nHi", {}, "<s>### User:\nHi"),
        (templates.WORDS, "### Title", {}, "### User:\n### Title\n\n### Assistant:\n"),
        (None, "Hi", {}, "<s>Hi"),
        (None, "<s>Hi", {}, "<s>Hi"),
        (None, "Hi", {"system_prompt": "Be kind."}, "<s>Be kind.\n\nHi"),
        (templates.PLAIN, "{input}", {"prompt_template": '{"q": {input}} {x}'}, '<s>{"q": {input}} {x}'),
        (None, "Hi", {"prompt_template": "<s>Q: {input} A:"}, "<s>Q: Hi A:"),
        (None, "Q: Hi", {"prompt_template": "Q: {input} A:"}, "<s>Q: Hi"),
        (None, "Q: Hi", {"prompt_template": "Q: {input} A:", "prompt_format": "chat"}, "<s>Q: Q: Hi A:"),
        (None, "so USER: Hi", {"prompt_template": "Q: {input}", "prompt_markers": ["User:"]}, "<s>so USER: Hi"),
    ],
)
@pytest.mark.parametrize("kind", ["bytes", "legacy"])
def test_a_string(kind, template, text, settings, expected):
    tokenizer = build(kind, template)
    encoded = encode(tokenizer, Text(text), **settings)
    assert (encoded.text, encoded.ids) == (expected, ids_of(tokenizer, expected))


def test_a_formatted_string_gets_the_bos_that_only_the_template_would_write():
    tokenizer = build("bytes", templates.STRICT, around="$A")
    assert encode(tokenizer, Text("[ASK] Hi")).text == "<s>[ASK] Hi"
    assert encode(tokenizer, RawText("Hi")).text == "Hi"


def test_what_training_left_switched_on_in_the_tokenizer_is_ignored():
    tokenizer = build(around="<s> $A </s>")
    expected = ids_of(tokenizer, "<s>" + "hello " * 20)
    tokenizer.backend_tokenizer.enable_truncation(8)
    tokenizer.backend_tokenizer.enable_padding(length=64, direction="left")
    assert encode(tokenizer, RawText("hello " * 20)).ids == expected


@pytest.mark.parametrize(
    ("template", "options", "settings", "expected"),
    [
        (templates.PLAIN, {}, {}, ["</s>", "<|close|>"]),
        (templates.PLAIN, {"special": (), "plain": ("<|open|>", "<|close|>")}, {}, ["</s>", "<|close|>"]),
        (templates.PLAIN, {"special": ()}, {}, ["</s>"]),
        (templates.STRICT, {}, {}, ["</s>"]),
        (templates.WORDS, {"plain": ("\n\n", "###")}, {}, ["</s>"]),
        (None, {"special": ("<|end|>",)}, {"prompt_template": "Q: {input}<|end|>A:"}, ["</s>", "<|end|>"]),
        (None, {}, {"prompt_template": "[ASK] {input} [/ASK]"}, ["</s>"]),
    ],
)
def test_end_tokens(template, options, settings, expected):
    tokenizer = build("bytes", template, **options)
    assert Prompter(tokenizer, Settings(**settings)).eos_token_ids == set(tokenizer.convert_tokens_to_ids(expected))


def test_a_chat_needs_a_template_of_some_kind():
    chat = Chat(
        (
            Message(role="system", content="S"),
            Message(role="user", content="a"),
            Message(role="assistant", content="b"),
            Message(role="user", content="c"),
        )
    )
    with pytest.raises(InputError, match="inputs: .*no chat template.*prompt_template"):
        encode(build(), chat)
    assert encode(build(), chat, prompt_template="Q: {input} A:").text == "<s>Q: S\n\na A:b</s>Q: c A:"


@pytest.mark.parametrize(
    ("template", "cause"), [("{% for m in messages %}{{ m.body }}{% endfor %}", "leaves out"), ("{% if %}", "Syntax")]
)
def test_an_unusable_template_fails_the_load_unless_it_is_set_aside(template, cause):
    with pytest.raises(LoadError, match=cause):
        Prompter(build("bytes", template), Settings())
    assert encode(build("bytes", template), Text("Hi"), prompt_format="raw").text == "<s>Hi"


def test_named_templates_need_a_default():
    with pytest.raises(LoadError, match="a, b"):
        Prompter(build("bytes", {"a": templates.PLAIN, "b": templates.STRICT}), Settings())


@pytest.mark.parametrize("kind", KINDS)
def test_the_system_prefix_starts_every_prompt(kind):
    tokenizer = build(kind, templates.PLAIN)
    assert Prompter(tokenizer, Settings(prompt_format="raw")).constant_prefix(Text("what")) == ()
    prompter = Prompter(tokenizer, Settings(system_prompt="Be kind."))
    prefix = prompter.constant_prefix(Text("what"))
    assert "Be kind." in tokenizer.decode(prefix)
    assert prompter.encode(Text("what"), 100, False, "inputs").ids[: len(prefix)] == prefix
    own = prompter.encode(
        Chat((Message(role="system", content="Mine."), Message(role="user", content="Hi"))), 100, False, "inputs"
    )
    assert "Be kind." not in own.text


@pytest.mark.parametrize("kind", KINDS)
def test_spans_count_bytes(kind):
    prompter = Prompter(build(kind, templates.STRICT), Settings())
    encoded = prompter.encode(Text("héllo 😀 world"), 100, False, "inputs")
    spans, data = prompter.token_offsets(encoded.text, encoded.ids), encoded.text.encode()
    assert tuple(span.id for span in spans) == encoded.ids
    assert b"".join(data[span.start : span.stop] for span in spans).replace(b" ", b"") == data.replace(b" ", b"")
    assert (spans[0].text, spans[-1].text, spans[-1].stop) == ("<s>", "[/ASK]", len(data))


@pytest.mark.parametrize(
    ("prompt", "cause"), [(RawText(""), "empty"), (TokenIds(()), "empty"), (Text("\ud83d"), "surrogate")]
)
def test_unusable_prompts(prompt, cause):
    with pytest.raises(InputError, match=cause):
        encode(build(around="$A"), prompt)


@pytest.mark.parametrize("settings", [{"prompt_template": "no place"}, {"prompt_markers": [""]}])
def test_bad_settings(settings):
    with pytest.raises(ValidationError):
        Settings(**settings)


def test_threads_share_a_prompter_while_another_reconfigures_the_tokenizer():
    tokenizer = build("bytes", templates.PLAIN)
    prompter, prompt = Prompter(tokenizer, Settings()), Text("hello <|close|> " * 200)
    expected = prompter.encode(prompt, 10_000, False, "inputs")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: prompter.encode(prompt, 10_000, False, "inputs"), range(40))
        for length in range(1, 200):
            tokenizer("hello", truncation=True, max_length=length + 2)
        assert list(results) == [expected] * 40


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({}, None),
        ({"prompt_template": "Q: {input}"}, "on strings, or on chats without tools"),
        ({"prompt_template": "Q: {input}", "wrap_chats": False}, "on strings, as prompt_template"),
        ({"prompt_format": "raw"}, "prompt_format is raw"),
        ({"chat_template_kwargs": {"mode": 1}}, "'mode', which the chat template does not read"),
    ],
)
def test_template_variables_that_can_have_no_effect_are_pointed_out(settings, warning):
    tokenizer = build(KINDS[0], "{{ mood }}{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}")
    prompter = Prompter(tokenizer, Settings(**{"chat_template_kwargs": {"mood": 1}} | settings))
    assert [warning in each for each in prompter.warnings] == [True] * bool(warning)
    if "prompt_template" in settings:
        assert prompter.encode(Text("a"), 99, False, "inputs").text.endswith("Q: a")
        with pytest.raises(InputError, match=r"chat_template_kwargs.*prompt_template"):
            prompter.encode(Text("a", template_arguments={"mood": 2}), 99, False, "inputs")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 1, 2])
@pytest.mark.parametrize("template", [templates.WITH_BOS, templates.PLAIN, None])
def test_bos_tokens_says_how_many_start_every_kind_of_prompt(kind, template, count):
    tokenizer = build(kind, template)
    for prompt in (Text("Hi"), RawText("Hi"), RawText("<s><s>Hi")):
        rest = tuple(token for token in encode(tokenizer, prompt).ids if token != tokenizer.bos_token_id)
        encoded = encode(tokenizer, prompt, bos_tokens=count)
        assert encoded.ids == (tokenizer.bos_token_id,) * count + rest
        assert encoded.text.count("<s>") == count


def test_a_bos_that_opens_every_turn_is_not_turned_off():
    tokenizer = build(KINDS[0], templates.PLAIN.replace("<|open|>", "<s>"))
    usual = encode(tokenizer, Text("Hi")).ids
    assert encode(tokenizer, Text("Hi"), bos_tokens=0).ids == usual
    assert encode(tokenizer, Text("Hi"), bos_tokens=1).ids == (tokenizer.bos_token_id, *usual)
