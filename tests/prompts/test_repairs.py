"""Whatever a template's quirks, every part of a chat reaches the model."""

import pytest

from handrail.core.errors import InputError
from handrail.core.prompt import Chat, Message, Tool, ToolUse
from handrail.core.settings import Settings
from handrail.prompts.prompter import Prompter
from tests.support import templates
from tests.support.requests import tool_call
from tests.support.tokenizers import build

NAMES = [name for name in vars(templates) if name.isupper() and not name.startswith("_")]
CALLS = [tool_call("call_1", "first_tool", {"city": "Oslo"}), tool_call("call_2", "second_tool", {})]
HISTORY = (
    Message(role="user", content="Question"),
    Message(role="assistant", content="", tool_calls=CALLS),
    Message(role="tool", content="Result1", tool_call_id="call_1"),
    Message(role="tool", content="Result2", tool_call_id="call_2"),
)
USE = ToolUse((Tool("first_tool", "Purpose"), Tool("unused_tool")))


def prompter_of(template):
    return Prompter(build("bytes", template), Settings())


def text_of(template, *messages, use=None, **arguments):
    return prompter_of(template).encode(Chat(messages, use, arguments), 10_000, False, "messages").text


@pytest.mark.parametrize("name", NAMES)
def test_nothing_is_lost(name):
    prompter = prompter_of(getattr(templates, name))
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    for order in ("s", "su", "ssu", "uu", "usu", "us", "au", "sau", "uaau", "uasu", "sua", "ut", "t", "suatu"):
        messages = tuple(Message(role=roles[letter], content=f"Word{at}") for at, letter in enumerate(order))
        text = prompter.encode(Chat(messages), 10_000, False, "messages").text
        assert all(text.count(message["content"]) == 1 for message in messages), (order, text)
    text = prompter.encode(
        Chat((Message(role="system", content="Rules"), *HISTORY), USE), 10_000, False, "messages"
    ).text
    for word in ("Rules", "Question", "Purpose", "unused_tool", "Oslo", "second_tool", "Result1", "Result2"):
        assert word in text


@pytest.mark.parametrize("name", ["SHAREGPT", "PARTS"])
def test_other_shapes_of_message_are_mapped_and_noted(name):
    chat = (
        Message(role="system", content="S"),
        Message(role="user", content="a"),
        Message(role="assistant", content="b"),
        Message(role="user", content="c"),
    )
    assert text_of(getattr(templates, name), *chat) == text_of(templates.PLAIN, *chat)
    assert "The template reads" in prompter_of(getattr(templates, name)).notes[0]


def test_a_strict_template_gets_folded_and_merged_turns():
    chat = (
        Message(role="system", content="S"),
        Message(role="user", content="a"),
        Message(role="user", content="b"),
        Message(role="tool", content="3"),
    )
    assert text_of(templates.STRICT, *chat) == "<s>[ASK] S\n\na\n\nb\n\n<tool_response>\n3\n</tool_response> [/ASK]"
    notes = " ".join(prompter_of(templates.STRICT).notes)
    assert "no system role" in notes and "alternate" in notes


def test_a_tolerant_template_gets_its_turns_unmerged():
    assert (
        text_of(templates.PLAIN, Message(role="user", content="a"), Message(role="user", content="b")).count(
            "<|open|>user"
        )
        == 2
    )


@pytest.mark.parametrize(("template", "end"), [(templates.PLAIN, "It is "), (templates.TRIMMING, "It is")])
def test_a_final_assistant_turn_is_continued(template, end):
    text = text_of(template, Message(role="user", content="It is "), Message(role="assistant", content="It is "))
    assert text.endswith(f"<|close|>\n<|open|>assistant\n{end}")


def test_arguments_reach_the_template_as_an_object():
    assert '"arguments": {"city": "Oslo"}' in text_of(templates.TAGGED_CALLS, *HISTORY)


def test_a_template_of_single_calls_gets_each_call_with_its_result():
    text = text_of(templates.BARE_CALLS, *HISTORY)
    assert text.index("first_tool") < text.index("Result1") < text.index("second_tool") < text.index("Result2")


def test_the_default_tool_prompt_is_used_only_where_it_is_needed():
    question = Message(role="user", content="Hi")
    assert "You can use these tools" in text_of(templates.PLAIN, question, use=USE)
    assert "You can use these tools" not in text_of(templates.TAGGED_CALLS, question, use=USE)
    assert "first_tool" not in text_of(templates.TAGGED_CALLS, question, use=ToolUse(USE.tools, "none"))


def test_the_tool_use_template_serves_chats_with_tools():
    named = {"default": templates.STRICT, "tool_use": "{{ tools | length }}" + templates.TAGGED_CALLS}
    assert text_of(named, Message(role="user", content="Hi")).startswith("<s>[ASK]")
    assert text_of(named, Message(role="user", content="Hi"), use=USE).startswith("2<|open|>tools")


@pytest.mark.parametrize(
    ("name", "start", "link", "end"),
    [
        ("TAGGED_CALLS", '<tool_call>\n{"name": "', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"),
        ("LISTED_CALLS", '[TOOL_CALLS] [{"name": "', '}, {"name": "', "}]"),
        ("BARE_CALLS", '{"name": "', None, "}"),
        ("PLAIN", '<tool_call>\n{"name": "', None, "}\n</tool_call>"),
    ],
)
def test_the_spelling_of_calls_is_learnt_from_the_template(name, start, link, end):
    spelling = prompter_of(getattr(templates, name)).parser_config.call_spelling
    assert (spelling.start, spelling.link, spelling.end) == (start, link, end)


def test_a_templates_own_refusal_is_passed_on():
    template = "{% if mood %}{{ raise_exception('No ' ~ mood) }}{% endif %}" + templates.PLAIN
    with pytest.raises(InputError, match="messages: .*No </s> here"):
        text_of(template, Message(role="user", content="Hi"), mood="</s> here")
