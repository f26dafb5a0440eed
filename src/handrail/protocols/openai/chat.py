"""The request, the response and the stream of `/v1/chat/completions`."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NotRequired

from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput, Token, ToolCall
from handrail.core.prompt import Chat, ReasoningEffort
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.protocols.api import TemplateArguments
from handrail.protocols.base import PreparedPrompt, StreamEncoder
from handrail.protocols.messages import Messages, to_messages
from handrail.protocols.openai.base import TokenLogprob, TopCount, token_logprobs
from handrail.protocols.openai.choices import ChoicesRequest, FinishReason, Response, finish_reason_of
from handrail.protocols.openai.verbosity import VERBOSITY_SENTENCES, Verbosity
from handrail.protocols.tools import ToolOptions


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class ResponseFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class ResponseToolCall(TypedDict):
    """A tool call in a reply. In a stream each piece has `index`, and only the first has `id`, `type` and the name."""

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


class ChatCompletionRequest(ChoicesRequest, ToolOptions):
    """A request to answer a chat, which is formatted with the model's own chat template."""

    response_model = Response[ChatChoice]
    event_model = Response[ChatChunkChoice]
    id_prefix = "chatcmpl"
    example: ClassVar[Json] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}

    messages: Messages
    chat_template_kwargs: TemplateArguments | None = None
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Verbosity = "medium"
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def to_requests(self, settings: Settings) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs", "needs logprobs. Set logprobs to true.")
        chat = Chat(
            to_messages(self.messages, "messages"),
            self.to_tool_use(),
            self.chat_template_kwargs or {},
            self.reasoning_effort,
            continue_final_message=self.continue_final_message is not False,
            system_suffix=VERBOSITY_SENTENCES[self.verbosity],
        )
        if not chat.is_continued and (self.continue_final_message or not self.add_generation_prompt):
            field = "continue_final_message" if self.continue_final_message else "add_generation_prompt"
            raise InputError(field, "asks to go on with a final assistant message, and there is none to go on with.")
        params = self.params.with_options(details=self.logprobs, top_n_tokens=self.top_logprobs)
        return [self._request(chat, params, self._grammar(), n=self.n, field="messages")]

    def to_response(self, outputs: Sequence[RequestOutput], settings: Settings) -> Response[ChatChoice]:
        choices = [self._choice(index, output) for index, output in enumerate(outputs)]
        response = self._response("chat.completion", outputs[0].model, outputs[0].fingerprint, choices)
        return {**response, "usage": self._usage(outputs)}

    def stream_encoder(self, prepared: Sequence[PreparedPrompt]) -> StreamEncoder:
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
                choices.append({**last, "finish_reason": finish_reason_of(whole)})
            return choices

        model = prepared[0].identity
        return self._chunks(
            self._response("chat.completion.chunk", model.name, model.fingerprint, []), self.n, choices_of
        )

    def _choice(self, index: int, output: RequestOutput) -> ChatChoice:
        message: ResponseMessage = {"role": "assistant", "content": output.text or (None if output.tool_calls else "")}
        if output.reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = [_tool_call(call) for call in output.tool_calls]
        logprobs = _chat_logprobs(output.tokens) if self.logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish_reason_of(output)}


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
    return {"content": token_logprobs(tokens)}
