"""Rows that were one text, or token ids, by the time the trainer got them. Their markup is found by comparing them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from handrail.check.training.rows.encoder import QUESTION, SYSTEM, TrainingEncoder, render
from handrail.check.training.rows.example import Example
from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.prompt import Message, Text
from handrail.core.prompt_template import INPUT, field_names, fill
from handrail.core.validation import brief
from handrail.data.markup import Markup, end_mark, markup_of_prompts, markup_of_texts
from handrail.data.sample import SampleRow

_NO_LOSS = -100  # the label of a token that training does not learn


@dataclass(frozen=True, slots=True)
class TextRow:
    """A row's text and token ids, with any BOS and EOS that the trainer added."""

    number: int
    text: str
    prompt: str | None  # the start of `text` up to the reply, if the row says where that is
    ids: tuple[int, ...]
    cells: tuple[str, ...] = ()  # its other columns


def text_row(encoder: TrainingEncoder, row: SampleRow) -> TextRow | None:
    """Return the row as the text that the trainer tokenised, or None if it applied a chat template to the row."""
    fields, trainer = {name.strip().lower(): value for name, value in row.fields.items()}, encoder.trainer
    prompt, reply = fields.get("prompt"), fields.get("completion", fields.get("chosen"))
    cells = [turn["content"] for turn in row.messages or ()][-1:]
    cells += [str(cell) for name, cell in fields.items() if name != "text" and isinstance(cell, str | int | float)]
    if isinstance(ids := fields.get("input_ids"), list) and all(type(each) is int for each in ids):
        return replace(_decoded(encoder, row.number, ids, fields), cells=tuple(cells))
    text = fields.get("text", None if prompt or row.messages else reply)  # a preference pair may be two whole texts
    if isinstance(text, str) and _holds_the_row(text, row, prompt, reply):
        prompt, closes = None, bool(trainer.appends_eos) or "text" not in fields
    elif isinstance(prompt, str) and not row.messages:
        text = f"{prompt}{'' if reply is None else reply}"
        closes = reply is not None and trainer.appends_eos is not False
    else:
        return None
    if (closes or encoder.tokenizer_adds_eos) and not text.endswith(encoder.eos):
        text += encoder.eos
    ids, prefix = encoder.encode_row(text, prompt), encoder.prefix_ids
    if not trainer.adds_bos or (ids[:1] == prefix and not trainer.is_taken_to_double_bos):
        prefix = ()
    added = encoder.decode(prefix)
    return TextRow(row.number, added + text, prompt and added + prompt, prefix + ids, tuple(cells))


def text_examples(encoder: TrainingEncoder, rows: Sequence[TextRow], served_template: str | None) -> list[Example]:
    """Return an example for each row that has the commonest markup. `served_template` is prompt_template.

    Raise InputError if nothing shows where the replies start.
    """
    prompts = [encoder.without_bos(row.prompt) for row in rows if row.prompt]
    has_prompts = 2 * len(prompts) > len(rows)
    texts = prompts if has_prompts else [encoder.without_bos(row.text) for row in rows]
    markup: Markup | None
    arguments: Json | None
    markup, arguments = next((it for it in _chat_markups(encoder) if _is_all_the_markup(it[0], texts)), (None, None))
    if markup is None:
        found = markup_of_prompts(texts) if has_prompts else markup_of_texts(texts)
        served = encoder.without_bos(served_template or "")
        markup = found and _with_served_fields(_without_empty_fields(found, texts), texts, served)
    if markup is None or markup.rivals:
        cut = [_with_prompt(row, encoder.eos) for row in rows]
        if 2 * sum(bool(row.prompt) for row in cut) > len(rows):
            return text_examples(encoder, cut, served_template)
        if markup:
            raise InputError("--data", f"{markup.doubt}, or set prompt_template to the text before the reply.")
        raise InputError(
            "--data",
            f"has texts in which nothing marks where the reply starts, such as {brief(texts[0])}. Give the rows as the "
            "trainer got them, or with the columns prompt and completion.",
        )
    end = end_mark([row.text.removesuffix(encoder.eos) for row in rows]) or end_mark([row.text for row in rows])
    return [each for row in rows if (each := _split(encoder, row, replace(markup, end=end), arguments))]


def _holds_the_row(text: str, row: SampleRow, prompt: object, reply: object) -> bool:
    """Return whether `text` is what was trained on. Beside other columns, a formatting function may have made it."""
    if row.messages:
        turns = [each["content"] for each in row.messages[-2:]]
    elif isinstance(prompt, str):
        turns = [prompt, str(reply or "")]
    else:
        return True
    return bool(turns[-1]) and turns[-1].strip() in text and len(text) > sum(map(len, turns))


def _with_prompt(row: TextRow, eos: str) -> TextRow:
    """Return the row with its prompt, if the text ends with another of its cells, which must then be the reply."""
    text = row.text.removesuffix(eos).rstrip()
    for body in (text, text.removesuffix(end_mark([text])).rstrip()):
        if reply := max(filter(body.endswith, map(str.rstrip, row.cells)), key=len, default=""):
            return replace(row, prompt=body.removesuffix(reply))
    return row


def _without_empty_fields(markup: Markup, texts: Sequence[str]) -> Markup:
    """Return the markup with one field if most rows fill only its first, as when Alpaca's `input` is mostly empty."""
    rows = [list(found.fields.values()) for text in texts if (found := markup.split(text))]
    if len(markup.fields) > 1 and 2 * sum(not any(row[1:]) for row in rows) > len(rows):
        return replace(markup, pieces=(markup.pieces[0], "".join(markup.pieces[1:])), fields=(INPUT,))
    return markup


def _decoded(encoder: TrainingEncoder, number: int, ids: list[int], fields: Json) -> TextRow:
    """Decode a row of token ids. Its labels or its mask tell where the reply starts, and its padding is dropped."""
    names = ("labels", "completion_mask", "assistant_masks", "attention_mask")
    labels, completion, assistant, real = (it if isinstance(it := fields.get(name), list) else [] for name in names)
    learnt = [label != _NO_LOSS for label in labels] or completion or assistant
    columns = zip(ids, learnt or [1] * len(ids), real or [1] * len(ids), strict=False)
    kept = [(token, is_learnt) for token, is_learnt, is_real in columns if is_real]
    start = next((at for at, (_, is_learnt) in enumerate(kept) if is_learnt), 0)
    tokens = tuple(token for token, _ in kept)
    return TextRow(number, encoder.text_of(tokens), encoder.text_of(tokens[:start]) if start > 1 else None, tokens)


def _split(encoder: TrainingEncoder, row: TextRow, markup: Markup, arguments: Json | None) -> Example | None:
    """Split a row at its markup. `arguments` are the chat template's variables if that template wrote the markup."""
    bare = encoder.without_bos(row.text)
    bos = row.text[: len(row.text) - len(bare)]
    if (exchange := markup.split(encoder.without_bos(row.prompt or bare))) is None:
        return None
    prompt, values = bos + exchange.prompt, dict(exchange.fields)
    system = None if arguments is None else values.pop("system", None)
    question = Text(values.popitem()[1]) if len(values) == 1 else Text("", values)
    template = markup.template if system is None else fill(markup.template, {"system": system})
    reply = row.text[len(prompt) :].removesuffix(encoder.eos)
    reply = reply.partition(markup.end)[0] if markup.end else reply
    prompt_ids = encoder.encode(prompt)
    if bos and row.ids[: len(prompt_ids) - 1] != prompt_ids[:-1]:  # SentencePiece starts a text with a space
        prompt_ids = encoder.encode(bos) + encoder.encode(exchange.prompt)
    example = Example(row.number, question, prompt, reply, row.ids, prompt_ids, system, arguments or {}, template)
    opener = markup.pieces[-1].strip()
    return replace(example, has_more_turns=bool(opener) and opener in row.text[len(prompt) :])


def _chat_markups(encoder: TrainingEncoder) -> Iterator[tuple[Markup, Json]]:
    """Yield each way in which the chat template writes a first question, with the variables that select it."""
    if (template := encoder.templates.for_strings) is None:
        return
    question, found = Message(role="user", content=QUESTION), []
    for turns in ([question], [Message(role="system", content=SYSTEM), question]):
        for arguments in encoder.thinking_options:
            with suppress(InputError):
                text = encoder.without_bos(render(template, turns, None, arguments))
                if len(pieces := re.split(f"{SYSTEM}|{QUESTION}", text)) == len(turns) + 1 and pieces[-1]:
                    found.append((Markup(tuple(pieces), ("system", INPUT)[-len(turns) :]), arguments))
    # A markup with more fixed text fits fewer rows, so it is tried before those that would fit them too.
    yield from sorted(found, key=lambda each: -len("".join(each[0].pieces)))


def _with_served_fields(markup: Markup, texts: Sequence[str], served_template: str) -> Markup:
    """Return `markup` with the fields of the setting `prompt_template`, whose names the rows cannot tell."""
    if not (names := field_names(served_template)):
        return markup
    pieces = fill(served_template, dict.fromkeys(names, QUESTION)).split(QUESTION)
    served = Markup(tuple(pieces), names)
    if len(pieces) == len(names) + 1 and pieces[-1] and _covers(served, markup) and _fits(served, texts):
        return served
    return replace(markup, fields=names) if len(names) == len(markup.fields) else markup


def _covers(served: Markup, found: Markup) -> bool:
    """Return whether `served` leaves none of the markup to callers. It may divide the shared text into more fields."""
    if found.rivals:  # the user's template settles which of them opens the reply
        return any(mark in served.pieces[-1] for mark in found.rivals)
    if not served.pieces[-1].rstrip(" ").endswith(found.pieces[-1].rstrip(" ")):
        return False
    has_the_text = len("".join(served.pieces)) >= len("".join(found.pieces).rstrip(" "))
    return has_the_text or len(served.fields) > len(found.fields)


def _is_all_the_markup(markup: Markup, texts: Sequence[str]) -> bool:
    """Return whether the texts have this markup, and it does not take a system prompt for a part of the question."""
    questions = (found.fields[INPUT] for text in texts if (found := markup.split(text)))
    return 2 * sum(not question.lstrip().startswith("<<SYS>>") for question in questions) > len(texts)


def _fits(markup: Markup, texts: Sequence[str]) -> bool:
    return 2 * sum(markup.split(text) is not None for text in texts) > len(texts)
