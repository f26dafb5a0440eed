"""The parts that chat and text completions share: a reply is a list of choices, and so is each chunk of a stream."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Literal, NotRequired, TypeVar

from pydantic import Field, ValidationInfo, field_validator
from typing_extensions import TypedDict

from handrail.core.errors import InputError
from handrail.core.output import RequestOutput
from handrail.core.request import Grammar
from handrail.core.validation import Positive, brief
from handrail.protocols.api import SAMPLING_NAMES
from handrail.protocols.base import RequestModel, StreamEncoder, Unsupported, encode_event
from handrail.protocols.grammars import ResponseFormat
from handrail.protocols.openai.base import DONE, OpenAIRequest

_UNSUPPORTED: Unsupported = {
    "suffix": (("",), "Write the model's fill-in-the-middle markers into the prompt."),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tool_choice."),
    "modalities": ((["text"],), "Only text is generated."),
    "audio": ((), "Only text is generated."),
    "web_search_options": ((), "Nothing is searched here. Offer a function of your own in tools."),
    "moderation": ((), ""),
    "verbosity": (("medium",), "Say so in the prompt."),  # only a chat request implements it
    "guided_json": ((), "Use response_format."),
    "tool_prompt": (("",), "Put it in a system message."),
}

ChoiceT = TypeVar("ChoiceT")
FinishReason = Literal["stop", "length", "tool_calls"]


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


class StreamOptions(RequestModel):
    include_usage: bool | None = None


class ChoicesRequest(OpenAIRequest):
    """The base class of the requests for chat completions and text completions."""

    sampling_names = {"max_completion_tokens": "max_new_tokens", "max_tokens": "max_new_tokens"} | SAMPLING_NAMES
    unsupported = _UNSUPPORTED
    id_prefix: ClassVar[str]

    n: Positive = 1
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    store: bool = Field(False, description="False keeps the request out of the operator's captures.")
    prediction: Any = None  # a hint, which changes no reply

    @field_validator("n")
    @classmethod
    def _check_n(cls, n: int, info: ValidationInfo) -> int:
        if info.context and n > (most := info.context.max_inputs):
            raise InputError("", f"is {brief(n)}, and the limit (max_inputs) is {most:,}.")
        return n

    def _grammar(self) -> Grammar | None:
        return self.response_format.to_grammar("response_format") if self.response_format else None

    def _response(self, kind: Any, model: str, fingerprint: str, choices: list[ChoiceT]) -> Response[ChoiceT]:
        return {
            "object": kind,
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": fingerprint,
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
        """Return a stream encoder that sends each choice from `choices_of` in its own copy of the chunk `empty`.

        Once `num_choices` choices have finished, the encoder sends the usage, if that was asked for, and then `[DONE]`.
        """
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
            return events + DONE

        return encode


def finish_reason_of(output: RequestOutput) -> FinishReason:
    if output.finish_reason == "length":
        return "length"
    return "tool_calls" if output.tool_calls else "stop"
