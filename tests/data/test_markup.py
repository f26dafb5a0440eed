"""The markup of formatted rows is found again from the rows alone."""

import random

import pytest

from handrail.core.prompt_template import fill
from handrail.data.markup import end_mark, markup_of_prompts, markup_of_texts

WORDS = ["parcel", "card", "refund", "Oslo", "fee", "limit", "branch", "loan", "code", "rate", "März", "12"]
HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n"
FORMATS = [
    ("Below is a task. Write a response.\n\n### Instruction:\n{input}\n\n### Response:\n", "</s>"),
    ("Below is a task.\n\n### Instruction:\nSort it.\n\n### Input:\n{input}\n\n### Response:\n", "<|im_end|>"),
    ("### Instruction:\n{input}\n\n### Input:\n\n\n### Response:\n", "<eos>"),
    ("Below is a task.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n", "</s>"),
    ("A chat between two. USER: {input} ASSISTANT: ", "</s>"),
    ("### Human: {input}### Assistant: ", ""),
    ("<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n{input} [/INST] ", "</s>"),
    ("Question: {input}\nAnswer: ", ""),
    ("Q: {input} A: ", ""),
    ("Context: {context}\nQuestion: {question}\nAnswer: ", "<|endoftext|>"),
    ("Translate to French: {input}\nFrench: ", "</s>"),
    ("{input}\n\n###\n\n", "END"),
    ("{input} -> ", ""),
    (
        "<|im_start|>system\nOutput: JSON<|im_end|>\n<|im_start|>user\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>",
    ),
    (
        "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>",
    ),
    ("<|im_start|>user\n{input}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", "<|im_end|>"),
    (f"<|begin_of_text|>{HEADER.format('user')}{{input}}<|eot_id|>{HEADER.format('assistant')}", "<|eot_id|>"),
    ("<bos><start_of_turn>user\n{input}<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>"),
    ("<|user|>\n{input}<|end|>\n<|assistant|>\n", "<|end|>"),
    ("<｜User｜>{input}<｜Assistant｜>", "<｜end▁of▁sentence｜>"),
    ("{input} ->: ", "</s>"),
    ("<start_of_turn>user {input}<end_of_turn>\n<start_of_turn>model ", "<end_of_turn>"),
    ("[INST] Classify this ticket by its topic. {input} [/INST] ", "</s>"),
    ("### Instruction:\n{input} Let us think step by step.\n\n### Response:\n", "</s>"),
    ("### Kunde:\n{input}\n\n### Berater:\n", "</s>"),
    ("问题：{input}\n回答：", ""),
]


def question(draw):
    """Return a question that shares most of its words with the others, and may look like a label."""
    one, other, third = draw.sample(WORDS, 3)
    return draw.choice(["Where is the", f"{third.title()}: where is the"]) + f" {one}, and the {other}?"


@pytest.mark.parametrize(("template", "end"), FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_the_template_and_each_rows_parts_are_recovered(template, end, seed):
    draw, names = random.Random(seed), ("input", "instruction", "context", "question", "system")
    rows = [{name: question(draw) for name in names if f"{{{name}}}" in template} for _ in range(20)]
    replies = [f"{draw.choice(WORDS)} is here." for _ in rows]
    prompts = [fill(template, row) for row in rows]
    texts = [prompt + reply + end for prompt, reply in zip(prompts, replies, strict=True)]
    markup = markup_of_texts(texts)
    assert (markup.template, markup.end) == (template, end)
    assert list(map(markup.split, texts)) == list(zip(prompts, rows, replies, strict=True))
    assert markup_of_prompts(prompts).template == template


def test_the_commoner_of_two_formats_is_taken():
    short = [f"A task.\n\n### Instruction:\n{word}?\n\n### Response:\n{word}" for word in WORDS]
    long = [f"A task and input.\n\n### Instruction:\n{word}\n\n### Input:\nx\n\n### Response:\ny" for word in WORDS[:7]]
    markup = markup_of_texts(long + short)
    assert markup.template == "A task.\n\n### Instruction:\n{input}\n\n### Response:\n"
    assert markup.split(long[0]) is None


def test_a_chat_of_several_turns_gives_its_first_exchange_and_a_thought_is_the_replys():
    turn = "<|im_start|>user\n{0}<|im_end|>\n<|im_start|>assistant\n<think>\n{0}\n</think>\nYes<|im_end|>\n"
    texts = [turn.format(word) * (1 + at % 3) for at, word in enumerate(WORDS)]
    found = markup_of_texts(texts).split(texts[2])
    assert (found.fields, found.reply) == ({"input": "refund"}, "<think>\nrefund\n</think>\nYes")


def test_prose_and_bare_questions_have_no_markup():
    questions = [f"Where is the {word} today?" for word in WORDS]
    assert markup_of_texts([f"{text} Nobody knows.</s>" for text in questions]) is None
    assert markup_of_texts(["Question: a\nAnswer: b"]) is None
    assert markup_of_prompts(questions).template == "{input}"
    assert end_mark(questions) == ""


@pytest.mark.parametrize("odd", ["Ticket:\u00a0Help\nQueue:", "Ticket: Help\nQueue:\tx", "Ticket: Help"])
def test_one_odd_prompt_does_not_change_the_markup(odd):
    prompts = [f"Ticket: {word} {number}\nQueue:" for number, word in enumerate(["Lost", "Broken", "Why"] * 4)]
    assert markup_of_prompts([odd, *prompts]).template == "Ticket: {input}\nQueue:"


@pytest.mark.parametrize(
    ("format", "opener", "rivals"),
    [
        ("User: {0}?\nAssistant: {0}.\n\n### Summary:\n{0}", "### Summary:", ()),
        ("### Problem:\n{0}?\nOutput: {0}.\n\n### Solution:\n{0}", "### Solution:", ()),
        ("### Kunde:\n{0}?\n\n### Berater:\nGrund: {0}.\nArt: {0}", "### Berater:", ()),
        ("Question: {0}?\nAnswer: <think>{0}</think>{0}", "Answer:", ()),
        ("Question: {0}?\nThought: {0}.\nAnswer: {0}", "Thought:", ("Thought:", "Answer:")),
        ("Question: {0}?\nAnswer: {0}.\nScore: {0}", "Answer:", ("Answer:", "Score:")),
    ],
)
def test_the_mark_that_opens_the_reply_is_found_or_said_to_be_unclear(format, opener, rivals):
    markup = markup_of_texts([format.format(word) for word in WORDS])
    assert (markup.pieces[-1].strip(), markup.rivals) == (opener, rivals)


def test_a_context_that_nearly_all_rows_share_is_still_a_field():
    contexts = ["Maria owes 4,000 EUR since March."] * 11 + ["Nothing."]
    prompts = [f"Context: {each}\nQuestion: {word}?\nAnswer:" for each, word in zip(contexts, WORDS, strict=True)]
    assert markup_of_prompts(prompts).fields == ("context", "question")
