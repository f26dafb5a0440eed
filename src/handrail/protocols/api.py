"""What the requests under `/v1` share, be they OpenAI's or Anthropic's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from handrail.core.prompt import Chat, Prompt
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.protocols.base import GenerationRequest, Json, SamplingModel, expect

# Those that an API lacks come through its SDK's `extra_body`.
SAMPLING_NAMES = {
    "min_tokens": "min_new_tokens",
    **{
        name: name
        for name in SamplingParams.model_fields
        if name not in ("top_n_tokens", "best_of", "details", "decoder_input_details", "return_full_text")
    },
}

TemplateArguments = Annotated[Json, expect(Mapping, "an object")]


class TokenCount(TypedDict):
    input_tokens: int
    object: NotRequired[Literal["response.input_tokens"]]  # OpenAI's


class APIRequest(SamplingModel, GenerationRequest):
    member = "a field of this request"

    stream: bool = False

    # Labels and hints that cannot change a reply, so any value is honoured.
    model: Any = None
    metadata: Any = None
    service_tier: Any = None

    @classmethod
    def to_token_count(cls, count: int) -> TokenCount:
        return {"input_tokens": count}

    def _request(self, prompt: Prompt, params: SamplingParams, grammar: Grammar | None, **options: Any) -> Request:
        if isinstance(prompt, Chat):
            options |= {"split_reasoning": True, "fill_context": True}
        return Request(
            prompt, params, grammar, convention="openai", stream=self.stream, cache_salt=self.cache_salt, **options
        )
