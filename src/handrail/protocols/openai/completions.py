"""The request, the response and the stream of `/v1/completions`, which evaluation harnesses use to score prompts."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, Tag, ValidationInfo, field_validator
from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput, Token
from handrail.core.prompt import RawText, TokenIds
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.core.validation import Positive
from handrail.protocols.base import PreparedPrompt, StreamEncoder, String, one_of
from handrail.protocols.openai.base import TopCount, token_name
from handrail.protocols.openai.choices import ChoicesRequest, FinishReason, Response, finish_reason_of


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


def _prompt_type(value: object) -> str | None:
    if isinstance(value, str):
        return "<string>"
    return "<ids>" if isinstance(value, list) and set(map(type, value)) == {int} else None


def _is_batch(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | list)


_PROMPTS = "a string, a list of token ids, or a list of either"
RawPrompt = Annotated[
    Annotated[String, Tag("<string>")] | Annotated[list[int], Field(min_length=1), Tag("<ids>")],
    one_of(_PROMPTS, _prompt_type),
]
RawPrompts = Annotated[
    Annotated[RawPrompt, Tag("<one>")]
    | Annotated[list[RawPrompt], Field(min_length=1, fail_fast=True), Tag("<batch>")],
    one_of(_PROMPTS, lambda value: "<batch>" if _is_batch(value) else "<one>"),
]


class CompletionRequest(ChoicesRequest):
    """A request to continue raw prompts, which are given as text or as token ids."""

    response_model = event_model = Response[CompletionChoice]
    id_prefix = "cmpl"
    allows_no_tokens = True
    example: ClassVar[Json] = {"prompt": "Once upon a time", "max_tokens": 20}

    prompt: RawPrompts
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Positive = 1

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if given.get("logprobs") is False:  # a chat request's way to ask for no logprobs
            del given["logprobs"]
        return super().normalize(given, settings)

    @field_validator("prompt", mode="before")
    @classmethod
    def _check_count(cls, prompt: Any, info: ValidationInfo) -> Any:
        """Refuse too many prompts, before any time is spent on validating them."""
        if info.context and _is_batch(prompt):
            most = info.context.max_inputs // info.data.get("n", 1)
            if len(prompt) > most:
                raise InputError("", f"has {len(prompt):,} prompts, and the limit (max_inputs, over n) is {most:,}.")
        return prompt

    def to_requests(self, settings: Settings) -> list[Request]:
        scored, best_of = self.logprobs is not None, 1 if self.best_of == self.n else self.best_of
        if self.echo and scored and self.stream:
            raise InputError("echo", "cannot be streamed together with logprobs. Remove one of the three.")
        if best_of > 1 and (self.n > 1 or self.stream):
            raise InputError("best_of", "picks one whole reply, so it goes with neither n nor stream. Remove it.")
        params = self.params.with_options(
            details=scored,
            top_n_tokens=self.logprobs or 0,
            decoder_input_details=self.echo and scored,
            return_full_text=self.echo,
            best_of=best_of,
        )
        requests, grammar = [], self._grammar()
        options = {"n": self.n, "strip": False, "num_prompt_top_tokens": params.top_n_tokens if self.echo else 0}
        for field, given in self._prompts().items():
            prompt = RawText(given) if isinstance(given, str) else TokenIds(tuple(given))
            requests.append(self._request(prompt, params, grammar, field=field, **options))
        return requests

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Response[CompletionChoice]:
        choices = []
        for index, output in enumerate(outputs):
            writer = _ChoiceWriter(index, output.echo, self.logprobs is not None)
            tokens = [*output.prefill, *(token for token in output.tokens if not token.special)]
            # A scoring harness asks for one token and always drops the last entry, so an end token needs an entry too.
            if output.prefill and output.tokens and output.tokens[-1].special:
                tokens.append(output.tokens[-1])
            choices.append(writer.write(output.text, tokens, finish_reason_of(output)))
        response = self._response("text_completion", outputs[0].model, outputs[0].fingerprint, choices)
        return {**response, "usage": self._usage(outputs)}

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
        writers = [_ChoiceWriter(index, one.echo, self.logprobs is not None) for index, one in enumerate(prepared)]

        def choices_of(output: RequestOutput, whole: RequestOutput | None) -> list[CompletionChoice]:
            writer = writers[output.index]
            tokens = [token for token in output.tokens if self.logprobs is not None and not token.special]
            choices = [writer.write(output.text, tokens)] if tokens or output.text else []
            if whole:
                choices.append(writer.write("", (), finish_reason_of(whole)))
            return choices

        model = prepared[0].identity
        return self._chunks(
            self._response("text_completion", model.name, model.fingerprint, []), len(writers), choices_of
        )

    def _prompts(self) -> dict[str, Any]:
        """Return the prompts, each under the name that error messages use for it, such as `prompt[2]`."""
        if _is_batch(self.prompt):
            return {f"prompt[{index}]": prompt for index, prompt in enumerate(self.prompt)}
        return {"prompt": self.prompt}


def _top_logprobs(token: Token) -> dict[str, float | None]:
    """Return the logprobs of a token and its alternatives, by their text.

    If two tokens have the same text, the likelier is kept, so that the highest value is always the greedy token's.
    """
    top: dict[str, float | None] = {}
    for other in (*token.top, token):
        top.setdefault(token_name(other), other.logprob)
    return top


class _ChoiceWriter:
    """A builder of one choice of a text completion, either at once or piece by piece for a stream."""

    def __init__(self, index: int, echo: str, scored: bool) -> None:
        self._index = index
        self._echo = echo
        self._scored = scored
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_characters = 0

    def write(self, text: str, tokens: Sequence[Token], finish_reason: FinishReason | None = None) -> CompletionChoice:
        text, self._echo = self._echo + text, ""
        logprobs = self._logprobs(text, tokens) if self._scored else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, text: str, tokens: Sequence[Token]) -> CompletionLogprobs:
        # A BOS that the tokenizer added is not in the text.
        if tokens and tokens[0].special and not text.startswith(tokens[0].text):
            offsets = [0, *map(self._offset, tokens[1:])]
        else:
            offsets = list(map(self._offset, tokens))
        return {
            "tokens": [token_name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_top_logprobs(token) if token.top else None for token in tokens],
            "text_offset": offsets,
        }

    def _offset(self, token: Token) -> int:
        """Return the character offset at which the token starts, and advance past the token.

        If a character is split over several tokens, all of them start where the character does.
        """
        start = self._num_characters
        self._num_characters += len(self._decoder.decode(token.utf8))
        return start if "\ufffd" in token.text else self._num_characters - len(token.text)
