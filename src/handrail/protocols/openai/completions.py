"""`/v1/completions`: raw prompts, as text or as token ids."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from handrail.core.errors import InputError
from handrail.core.output import RequestOutput, Token
from handrail.core.prompt import RawText, TokenIds
from handrail.core.request import Request
from handrail.core.validation import Positive, brief
from handrail.protocols.exchange import Context, Exchange, Json, parse_flag, parse_value
from handrail.protocols.messages import parse_text
from handrail.protocols.openai.envelope import Envelope, finish_reason, token_name
from handrail.protocols.openai.fields import TOP_COUNT, Common, parse_common

_FIELDS = ("prompt", "echo", "logprobs", "best_of")
_COUNT: TypeAdapter[int] = TypeAdapter(Positive)


def parse_completion(body: Mapping[str, Any], context: Context) -> Exchange:
    common = parse_common(body, context.settings, _FIELDS)
    prompts = _prompts(body.get("prompt"), context.settings.max_inputs // common.n)
    echo = parse_flag(body.get("echo"), "echo")
    top = None if body.get("logprobs") is False else parse_value(TOP_COUNT, body.get("logprobs"), "logprobs")
    scored = top is not None
    if echo and scored and common.stream:
        raise InputError("echo", "cannot be streamed together with logprobs. Remove one of the three.")
    parameters = common.parameters.replace(
        details=scored,
        top_n_tokens=top or 0,
        decoder_input_details=echo and scored,
        best_of=_best_of(body.get("best_of"), common) or 1,
    )
    queries = tuple(
        Request(prompt, parameters, common.grammar, common.n, "openai", common.stream, strip=False, field=field)
        for field, prompt in prompts.items()
    )
    envelope = Envelope(context, common, "cmpl")
    choices = _Choices([prompt for prompt in prompts.values() for _ in range(common.n)], context, echo, scored)

    def whole(completions: Sequence[RequestOutput]) -> Json:
        return envelope.whole("text_completion", [choices.whole(*pair) for pair in enumerate(completions)], completions)

    return Exchange(queries, whole, envelope.stream("text_completion", len(queries) * common.n, choices.part))


def _prompts(value: object, most: int) -> dict[str, RawText | TokenIds]:
    if not (isinstance(value, list) and value and isinstance(value[0], str | list)):
        return {"prompt": _prompt(value, "prompt")}
    if len(value) > most:
        raise InputError("prompt", f"has {len(value):,} prompts, and the limit (max_inputs, over n) is {most:,}.")
    return {f"prompt[{index}]": _prompt(item, f"prompt[{index}]") for index, item in enumerate(value)}


def _prompt(value: object, field: str) -> RawText | TokenIds:
    if isinstance(value, str):
        return RawText(parse_text(value, field))
    if isinstance(value, list) and set(map(type, value)) == {int}:
        return TokenIds(tuple(value))
    raise InputError(field, f"should be a string, a list of token ids, or a list of either; got {brief(value)}.")


def _best_of(value: object, common: Common) -> int | None:
    count: int | None = parse_value(_COUNT, value, "best_of")
    if count in (None, 1, common.n):
        return None
    if common.n > 1 or common.stream:
        raise InputError("best_of", "picks one whole reply, so it goes with neither n nor stream. Remove it.")
    return count


class _Choices:
    def __init__(self, prompts: Sequence[RawText | TokenIds], context: Context, echo: bool, scored: bool) -> None:
        self._prompts = prompts
        self._spell = context.spell
        self._echo = echo
        self._scored = scored
        self._rulers: dict[int, _Ruler] = {}  # for each choice that has begun

    def whole(self, index: int, completion: RequestOutput) -> Json:
        tokens = (*completion.prefill, *(token for token in completion.tokens if not token.special))
        return self._choice(index, completion.text, tokens) | {"finish_reason": finish_reason(completion)}

    def part(self, output: RequestOutput, whole: RequestOutput | None) -> list[Json]:
        tokens = [token for token in output.tokens if self._scored and not token.special]
        chunks = [self._choice(output.index, output.text, tokens)] if tokens or output.text else []
        if whole:
            chunks.append(self._choice(output.index, "", ()) | {"finish_reason": finish_reason(whole)})
        return chunks

    def _choice(self, index: int, text: str, tokens: Sequence[Token]) -> Json:
        if index not in self._rulers:
            self._rulers[index] = _Ruler()
            if self._echo:
                prompt = self._prompts[index]
                text = (prompt.text if isinstance(prompt, RawText) else self._spell(prompt.ids)) + text
        # A BOS that the tokenizer added is not in the text.
        added = int(bool(tokens) and tokens[0].special and not text.startswith(tokens[0].text))
        offsets = [0] * added + [self._rulers[index].place(token) for token in tokens[added:] if self._scored]
        logprobs = _logprobs(tokens, offsets) if self._scored else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}


class _Ruler:
    """Where each token starts, in characters. The tokens of a split character all start where it does."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def place(self, token: Token) -> int:
        start = self._length
        self._length += len(self._decoder.decode(token.utf8))
        return start if "\ufffd" in token.text else self._length - len(token.text)


def _logprobs(tokens: Sequence[Token], offsets: list[int]) -> Json:
    return {
        "tokens": [token_name(token) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            {token_name(other): other.logprob for other in (*token.top, token)} if token.top else None
            for token in tokens
        ],
        "text_offset": offsets,
    }
