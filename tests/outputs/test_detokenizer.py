"""Streaming: characters, spaces, stop strings and reasoning."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handrail.core.output_format import OutputFormat
from handrail.outputs.detokenizer import IncrementalDetokenizer, Vocabulary
from handrail.outputs.regions import THINK
from tests.support.tokenizers import KINDS, build, ids_of

WORDS = st.sampled_from(["hello", " world", " ", "\n", "😀", "é", "你", "EN", "D", "TER", ",", "<gène>", "\ufffd"])
TEXTS = st.lists(WORDS, max_size=12).map("".join)


@functools.cache
def tokenizer_of(kind):
    return build(kind, special=("<|close|>", "<think>"), plain=("<gène>", "</think>"))


def stream(text, kind="bytes", stops=(), strip=False, form=None, drop=0):
    """Return the pieces of a reply that follows the prompt `the`, and whether the reply stopped."""
    tokenizer = tokenizer_of(kind)
    prompt = ids_of(tokenizer, "the")
    ids = ids_of(tokenizer, "the" + text)
    assert ids[: len(prompt)] == prompt
    reply = IncrementalDetokenizer(
        Vocabulary(tokenizer), prompt, stop=stops, strip=strip, output_format=form or OutputFormat()
    )
    return [*map(reply.push, ids[len(prompt) : len(ids) - drop]), reply.finish()], reply.stopped


def joined(pieces, part="text"):
    return "".join(getattr(piece, part) for piece in pieces)


@pytest.mark.parametrize("kind", ["bytes", "metaspace", "unigram"])
@given(text=TEXTS, stops=st.lists(TEXTS.filter(bool).map(lambda stop: stop[:3]), max_size=3), strip=st.booleans())
def test_joined_pieces_are_the_text_up_to_the_first_stop(kind, text, stops, strip):
    text = " " + text
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    expected = text if end is None else text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    pieces, stopped = stream(text, kind, stops, strip)
    assert (joined(pieces), stopped) == (expected.strip() if strip else expected, end is not None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_character_is_held_and_a_cut_one_dropped(kind):
    assert [piece.text for piece in stream(" the😀", kind)[0]] == [" the", "", "", "", "😀", ""]
    assert joined(stream(" the😀", kind, drop=1)[0]) == " the"


def test_a_possible_stop_is_held_then_dropped_or_flushed():
    def texts(text):
        return [piece.text for piece in stream(text, stops=["END!"])[0]]

    assert texts(" END!") == [" ", "", ""]
    assert texts(" END?") == [" ", "END?", ""]
    assert texts(" END") == [" ", "END"]


def test_special_tokens_and_padding_give_no_text():
    assert joined(stream(" a<|close|>b<think>")[0]) == " ab"
    vocabulary = Vocabulary(tokenizer_of("bytes"))
    assert vocabulary.token(vocabulary.added["<|close|>"]).text == "<|close|>"
    assert (vocabulary.token(10**6).text, vocabulary.token(10**6).special) == ("", True)


def test_a_reply_completes_a_character_that_the_prompt_began():
    tokenizer = tokenizer_of("bytes")
    ids = ids_of(tokenizer, "a😀")
    reply = IncrementalDetokenizer(Vocabulary(tokenizer), ids[:-1], stop=(), strip=False, output_format=OutputFormat())
    assert reply.push(ids[-1]).text == "😀"


def test_the_real_vocabulary_decodes_as_transformers_does():
    from tests.support.models import small_tokenizer

    tokenizer = small_tokenizer()
    vocabulary = Vocabulary(tokenizer)
    for token in (*range(600), *range(600, len(tokenizer), 17)):
        assert vocabulary.token(token).text == tokenizer.decode([token], clean_up_tokenization_spaces=False)


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        ("possible", "<think>\nso END\n</think>\n\nyes END no", ("so END", "yes")),
        ("possible", "\n<think>cut </thi", ("cut </thi", "")),
        ("possible", " use <think>a</think>", ("", "use <think>a</think>")),
        ("possible", " <thi", ("", "<thi")),
        ("opened", " so</think> yes", ("so", "yes")),
        ("opened", "<think>so</think>yes", ("so", "yes")),
        ("opened", " <", ("<", "<")),  # the model ended there, so it is the answer too
    ],
)
def test_reasoning_is_set_apart(reasoning, text, expected):
    form = OutputFormat(regions=(THINK,), opened=THINK if reasoning == "opened" else None, markup={"<think>"})
    pieces, _ = stream(text, stops=["END"], strip=True, form=form)
    assert (joined(pieces, "reasoning"), joined(pieces)) == expected
