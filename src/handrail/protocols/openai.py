"""OpenAI's protocol: `/v1/chat/completions`, `/v1/completions` and `/v1/models`."""

import codecs
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, NotRequired, Self, TypeVar

from pydantic import Field, Tag, ValidationInfo, field_validator, model_validator
from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.output import RequestOutput, Token, ToolCall
from handrail.core.prompt import Chat, Prompt, RawText, ReasoningEffort, TokenIds
from handrail.core.request import Request
from handrail.core.sampling import MAX_TOP_TOKENS, SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import Integer, Positive, brief
from handrail.core.version import VERSION
from handrail.protocols.base import (
    ErrorFormat,
    ErrorInfo,
    GenerationRequest,
    Json,
    RequestModel,
    SamplingModel,
    ServedModel,
    StreamEncoder,
    String,
    encode_event,
    expect,
    one_of,
)
from handrail.protocols.grammars import ResponseFormat, ToolOptions
from handrail.protocols.messages import Messages, to_messages

MAX_TEMPERATURE = 2
_DONE = b"data: [DONE]\n\n"

# Those that OpenAI lacks come through the SDK's `extra_body`.
_SAMPLING_NAMES = {
    "max_completion_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    **{
        name: name
        for name in SamplingParams.model_fields
        if name not in ("top_n_tokens", "best_of", "details", "decoder_input_details", "return_full_text")
    },
}
_UNSUPPORTED: Mapping[str, tuple[tuple[object, ...], str]] = {
    "store": ((False,), "Nothing is stored. Remove it."),
    "suffix": (("",), "Write the model's fill-in-the-middle markers into the prompt."),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tool_choice."),
    "modalities": ((["text"],), "Only text is generated."),
    "verbosity": (("medium",), "Say so in a system message."),
    "add_generation_prompt": ((True,), "End the chat with an assistant message to have it continued."),
    "guided_json": ((), "Use response_format."),
    "tool_prompt": (("",), "Put it in a system message."),
}

ChoiceT = TypeVar("ChoiceT")
FinishReason = Literal["stop", "length", "tool_calls"]
TopCount = Annotated[Integer, Field(ge=0, le=MAX_TOP_TOKENS)]


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Response(TypedDict, Generic[ChoiceT]):
    """A whole reply, or a chunk of a stream."""

    object: Literal["chat.completion", "chat.completion.chunk", "text_completion"]
    id: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChoiceT]
    usage: NotRequired[Usage | None]


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class ResponseFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ResponseToolCall(TypedDict):
    """In a stream, each piece has `index`, and only the first has `id`, `type` and the name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: ResponseFunction


class ResponseMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    tool_calls: list[ResponseToolCall]


class ChatChoice(TypedDict):
    index: int
    message: ResponseMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatChunkChoice(TypedDict):
    index: int
    delta: ResponseMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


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


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class ErrorObject(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: ErrorObject
    error_type: str  # for huggingface_hub


class OpenAIErrorFormat(ErrorFormat):
    response_model = OpenAIError
    statuses: ClassVar[Mapping[int, int]] = {422: 400, 424: 500}

    def to_response(self, error: ErrorInfo) -> OpenAIError:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
        return {
            "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code},
            "error_type": error.error_type,
        }

    def to_event(self, error: ErrorInfo) -> bytes:
        return super().to_event(error) + _DONE


ERRORS = OpenAIErrorFormat()


class StreamOptions(RequestModel):
    include_usage: bool | None = None


class OpenAIRequest(SamplingModel, GenerationRequest):
    """What chat and text completions share."""

    errors = ERRORS
    sampling_names = _SAMPLING_NAMES
    unsupported = _UNSUPPORTED
    member = "a field of this request"
    id_prefix: ClassVar[str]

    n: Positive = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    # Labels and hints that cannot change a reply, so any value is honoured.
    model: Any = None
    user: Any = None
    metadata: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None

    @classmethod
    def extend_schema(cls, schema: Json) -> None:
        super().extend_schema(schema)
        schema["properties"]["temperature"]["maximum"] = MAX_TEMPERATURE

    @field_validator("n")
    @classmethod
    def _check_n(cls, n: int, info: ValidationInfo) -> int:
        if info.context and n > (most := info.context.max_inputs):
            raise InputError("", f"is {brief(n)}, and the limit (max_inputs) is {most:,}.")
        return n

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if (temperature := self.params.temperature) > MAX_TEMPERATURE:
            raise InputError("temperature", f"should be from 0 to {MAX_TEMPERATURE}; got {temperature}.")
        return self

    def _request(self, prompt: Prompt, params: SamplingParams, **options: Any) -> Request:
        grammar = self.response_format.to_grammar("response_format") if self.response_format else None
        return Request(prompt, params, grammar, n=self.n, convention="openai", stream=self.stream, **options)

    def _response(self, kind: Any, model: ServedModel, choices: list[ChoiceT]) -> Response[ChoiceT]:
        return {
            "object": kind,
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": f"handrail-{VERSION}",
            "choices": choices,
        }

    def _usage(self, outputs: Sequence[RequestOutput]) -> Usage:
        prompts = outputs[:: self.n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(output.num_prompt_tokens for output in prompts)
        completion_tokens = sum(len(one.tokens) for output in outputs for one in (output, *output.runners_up))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in prompts)},
        }

    def _chunks(
        self,
        empty: Response[ChoiceT],
        num_choices: int,
        choices_of: Callable[[RequestOutput, RequestOutput | None], list[ChoiceT]],
    ) -> StreamEncoder:
        """A copy of `empty` for each choice that `choices_of` gives, and the stream's end once all have finished."""
        include_usage = self.stream_options and self.stream_options.include_usage
        if include_usage:
            empty["usage"] = None
        finished: dict[int, RequestOutput] = {}

        def encode(output: RequestOutput, whole: RequestOutput | None) -> bytes:
            events = b"".join(encode_event({**empty, "choices": [choice]}) for choice in choices_of(output, whole))
            if whole:
                finished[output.index] = whole
            if len(finished) < num_choices:
                return events
            if include_usage:
                usage = self._usage([finished[index] for index in range(num_choices)])
                events += encode_event({**empty, "usage": usage})
            return events + _DONE

        return encode


class ChatCompletionRequest(OpenAIRequest, ToolOptions):
    """A chat, for the model's own template."""

    response_model = Response[ChatChoice]
    event_model = Response[ChatChunkChoice]
    id_prefix = "chatcmpl"
    example: ClassVar[Json] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}

    messages: Messages
    chat_template_kwargs: Annotated[Json, expect(Mapping, "an object")] | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def to_requests(self, settings: Settings) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs", "needs logprobs. Set logprobs to true.")
        chat = Chat(
            to_messages(self.messages),
            self.to_tool_use(),
            self.chat_template_kwargs or {},
            self.reasoning_effort,
            continue_final_message=self.continue_final_message is not False,
        )
        if not chat.is_continued and (self.continue_final_message or not self.add_generation_prompt):
            field = "continue_final_message" if self.continue_final_message else "add_generation_prompt"
            raise InputError(field, "asks to go on with a final assistant message, and there is none to go on with.")
        params = self.params.replace(details=self.logprobs, top_n_tokens=self.top_logprobs)
        return [self._request(chat, params, split_reasoning=True, fill_context=True, field="messages")]

    def to_response(self, outputs: Sequence[RequestOutput], model: ServedModel) -> Response[ChatChoice]:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        return {**self._response("chat.completion", model, choices), "usage": self._usage(outputs)}

    def stream_encoder(self, model: ServedModel) -> StreamEncoder:
        # The SDK joins repeated strings, so the role is sent once. It also needs the choices to appear in order, so
        # all of them open with the first token of any.
        opening: ResponseMessage = {"role": "assistant", "content": None if self.tools else ""}
        unsent = [_chunk(index, opening, _chat_logprobs(()) if self.logprobs else None) for index in range(self.n)]

        def choices_of(output: RequestOutput, whole: RequestOutput | None) -> list[ChatChunkChoice]:
            nonlocal unsent
            choices, unsent = unsent, []
            scored = self.logprobs and any(not token.special for token in output.tokens)
            if (delta := _delta(output)) or scored:
                choices.append(_chunk(output.index, delta, _chat_logprobs(output.tokens) if scored else None))
            if whole:
                last = _chunk(output.index, {} if whole.text or whole.tool_calls else {"content": ""})
                choices.append({**last, "finish_reason": _finish_reason(whole)})
            return choices

        return self._chunks(self._response("chat.completion.chunk", model, []), self.n, choices_of)

    def _choice(self, index: int, output: RequestOutput) -> ChatChoice:
        message: ResponseMessage = {"role": "assistant", "content": output.text or (None if output.tool_calls else "")}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in output.tool_calls]
        logprobs = _chat_logprobs(output.tokens) if self.logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": _finish_reason(output)}


def _chunk(index: int, delta: ResponseMessage, logprobs: ChatLogprobs | None = None) -> ChatChunkChoice:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": None}


def _delta(output: RequestOutput) -> ResponseMessage:
    delta: ResponseMessage = {}
    if output.reasoning:
        delta["reasoning_content"] = output.reasoning
    if output.text:
        delta["content"] = output.text
    if output.tool_calls:
        delta["tool_calls"] = [{**_tool_call(piece), "index": piece.index} for piece in output.tool_calls]
    return delta


def _tool_call(call: ToolCall) -> ResponseToolCall:
    if not call.id:  # a later piece of a streamed call
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _chat_logprobs(tokens: Sequence[Token]) -> ChatLogprobs:
    def scored(token: Token) -> TopLogprob:
        return {"token": _token_name(token), "logprob": token.logprob, "bytes": list(token.utf8)}

    shown = (token for token in tokens if not token.special)
    return {"content": [{**scored(token), "top_logprobs": list(map(scored, token.top))} for token in shown]}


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


class CompletionRequest(OpenAIRequest):
    """Raw prompts, as text or as token ids."""

    response_model = event_model = Response[CompletionChoice]
    id_prefix = "cmpl"
    example: ClassVar[Json] = {"prompt": "Once upon a time", "max_tokens": 20}

    prompt: RawPrompts
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Positive = 1

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if given.get("logprobs") is False:  # as a chat says it
            del given["logprobs"]
        return super().normalize(given, settings)

    @field_validator("prompt", mode="before")
    @classmethod
    def _check_count(cls, prompt: Any, info: ValidationInfo) -> Any:
        """Before any work is done on each."""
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
        params = self.params.replace(
            details=scored, top_n_tokens=self.logprobs or 0, decoder_input_details=self.echo and scored, best_of=best_of
        )
        requests = []
        for field, given in self._prompts().items():
            prompt = RawText(given) if isinstance(given, str) else TokenIds(tuple(given))
            requests.append(self._request(prompt, params, strip=False, field=field))
        return requests

    def to_response(self, outputs: Sequence[RequestOutput], model: ServedModel) -> Response[CompletionChoice]:
        choices = []
        for writer, output in zip(self._writers(model), outputs, strict=True):
            tokens = (*output.prefill, *(token for token in output.tokens if not token.special))
            choices.append(writer.write(output.text, tokens, _finish_reason(output)))
        return {**self._response("text_completion", model, choices), "usage": self._usage(outputs)}

    def stream_encoder(self, model: ServedModel) -> StreamEncoder:
        writers = self._writers(model)

        def choices_of(output: RequestOutput, whole: RequestOutput | None) -> list[CompletionChoice]:
            writer = writers[output.index]
            tokens = [token for token in output.tokens if self.logprobs is not None and not token.special]
            choices = [writer.write(output.text, tokens)] if tokens or output.text else []
            if whole:
                choices.append(writer.write("", (), _finish_reason(whole)))
            return choices

        return self._chunks(self._response("text_completion", model, []), len(writers), choices_of)

    def _prompts(self) -> dict[str, Any]:
        """By the name that errors give each."""
        if _is_batch(self.prompt):
            return {f"prompt[{index}]": prompt for index, prompt in enumerate(self.prompt)}
        return {"prompt": self.prompt}

    def _writers(self, model: ServedModel) -> list["_ChoiceWriter"]:
        echoes = [_text_of(prompt, model) if self.echo else "" for prompt in self._prompts().values()]
        scored = self.logprobs is not None
        return [_ChoiceWriter(index, echoes[index // self.n], scored) for index in range(len(echoes) * self.n)]


def _text_of(prompt: str | list[int], model: ServedModel) -> str:
    if isinstance(prompt, str):
        return prompt
    return b"".join(model.vocabulary.token(id).utf8 for id in prompt).decode(errors="replace")


class _ChoiceWriter:
    """Words one choice of a text completion, at once or piece by piece."""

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
            "tokens": [_token_name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {_token_name(other): other.logprob for other in (*token.top, token)} if token.top else None
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def _offset(self, token: Token) -> int:
        """Where the token starts, in characters. The tokens of a split character all start where it does."""
        start = self._num_characters
        self._num_characters += len(self._decoder.decode(token.utf8))
        return start if "\ufffd" in token.text else self._num_characters - len(token.text)


def _finish_reason(output: RequestOutput) -> FinishReason:
    if output.finish_reason == "length":
        return "length"
    return "tool_calls" if output.tool_calls else "stop"


def _token_name(token: Token) -> str:
    """Parts of characters would all read U+FFFD, and so could not be told apart."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
