"""Prompts that are too long."""

import re
import threading

import pytest

from handrail.core.cancellation import Cancelled, run_cancellable
from handrail.core.errors import PromptTooLongError
from handrail.core.prompt import Chat, Message, RawText, Text, TokenIds
from handrail.core.settings import Settings
from handrail.prompts.prompter import Prompter
from handrail.prompts.tokenizer import _FastEncoder
from tests.support import templates
from tests.support.tokenizers import KINDS, build, ids_of

HEAD = "<s><|open|>system\nRules<|close|>\n<|open|>user\n"
TAIL = "why?<|close|>\n<|open|>assistant\n"


@pytest.fixture(scope="module")
def prompter():
    return Prompter(build("bytes", templates.WITH_BOS), Settings(system_prompt="Rules"))


def test_a_refusal_gives_both_counts_and_the_limit_is_inclusive(prompter):
    prompt = Text("hello " * 50)
    count = len(prompter.encode(prompt, 1000, False, "inputs").ids)
    assert len(prompter.encode(prompt, count, False, "inputs").ids) == count
    with pytest.raises(PromptTooLongError, match=f"inputs: .* has {count} tokens.* {count - 1}"):
        prompter.encode(prompt, count - 1, False, "inputs")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("filler", ["hello world ", "😀é", "<|close|>"])
def test_truncation_keeps_the_template_the_system_prompt_and_the_end(kind, filler):
    prompter = Prompter(build(kind, templates.WITH_BOS), Settings(system_prompt="Rules"))
    for limit in range(50, 60):
        encoded = prompter.encode(Text("start " + filler * 100 + "why?"), limit, True, "inputs")
        assert limit - 10 <= len(encoded.ids) <= limit
        assert encoded.text.startswith(HEAD) and encoded.text.endswith(TAIL) and "start" not in encoded.text


def test_the_oldest_turns_go_first_and_no_more_than_must(prompter):
    turns = [Message(role=role, content=f"{role} {at}") for at in range(30) for role in ("user", "assistant")][:-1]
    for kept in (1, 3, 11, 57):
        expected = prompter.encode(Chat(tuple(turns[-kept:])), 10_000, False, "inputs")
        assert prompter.encode(Chat(tuple(turns)), len(expected.ids) + 2, True, "inputs") == expected


def test_a_huge_tool_result_is_cut_rather_than_the_question(prompter):
    chat = Chat(
        (
            Message(role="user", content="why?"),
            Message(role="assistant", content="Hm."),
            Message(role="tool", content="hello " * 500 + "last"),
        )
    )
    encoded = prompter.encode(chat, 100, True, "inputs")
    assert len(encoded.ids) <= 100 and "why?" in encoded.text and "hello last" in encoded.text


def test_a_formatted_string_keeps_its_template_too(prompter):
    text = HEAD + "old<|close|>\n<|open|>assistant\nb<|close|>\n<|open|>user\n" + "hello " * 200 + TAIL
    encoded = prompter.encode(Text(text), 50, True, "inputs")
    assert len(encoded.ids) == 50 and re.fullmatch(f"{re.escape(HEAD)}( ?hello)+ {re.escape(TAIL)}", encoded.text)


def test_raw_prompts_lose_their_start_but_not_their_bos(prompter):
    text = "the user " * 50 + "asks"
    whole = ids_of(build(), "<s>" + text)
    for prompt in (RawText(text), RawText("<s>" + text), TokenIds(whole)):
        assert prompter.encode(prompt, 10, True, "inputs").ids == (whole[0], *whole[-9:])


def test_what_may_not_be_cut_is_refused(prompter):
    with pytest.raises(PromptTooLongError, match="even when truncated.*limit is 8"):
        prompter.encode(Text("hello " * 50), 8, True, "inputs")


def test_tokenising_stops_when_it_is_cancelled(prompter):
    (cancelled := threading.Event()).set()
    with pytest.raises(Cancelled):
        run_cancellable(lambda: prompter.encode(RawText("hello"), 100, True, "inputs"), cancelled)


def test_a_huge_prompt_is_never_tokenised_in_full(prompter, monkeypatch):
    seen, real = [], _FastEncoder._encoding
    monkeypatch.setattr(_FastEncoder, "_encoding", lambda self, text: seen.append(len(text)) or real(self, text))
    prompt = Text(" world" * 1_000_000 + " why?")
    with pytest.raises(PromptTooLongError, match="limit is 100") as refusal:
        prompter.encode(prompt, 100, False, "inputs")
    assert int(re.search(r"about (\d+)", str(refusal.value))[1]) == pytest.approx(1_000_000, rel=0.02)
    assert prompter.encode(prompt, 100, True, "inputs").text.endswith(TAIL)
    assert sum(seen) < 1_000_000
