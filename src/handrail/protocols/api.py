"""The fields and rules that OpenAI's and Anthropic's requests under `/v1` share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from handrail.core.json_values import Json
from handrail.core.prompt import Chat, Prompt, ReasoningEffort
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.protocols.base import EndUser, GenerationRequest, SamplingModel, end_user, expect
from handrail.protocols.hints import field_hint, with_advice
from handrail.protocols.tgi import OTHER_NAMES

# Maps a caller's name for a sampling param to ours. An SDK sends the params that its API lacks through `extra_body`.
SAMPLING_NAMES = {
    "min_tokens": "min_new_tokens",
    **{
        name: name
        for name in SamplingParams.model_fields
        if name not in ("top_n_tokens", "best_of", "details", "decoder_input_details", "return_full_text")
    },
}
# Fields of other routes, each with the value that asks for nothing. Every route accepts these values, because a client
# that supports several APIs may send them to any route.
_NEUTRAL: Json = {
    "n": 1,
    "num_return_sequences": 1,
    "best_of": 1,
    "echo": False,
    "add_generation_prompt": True,
    "logprobs": False,
    "top_logprobs": 0,
    "tools": [],
    "stop_sequences": [],
    "include": [],
    "store": False,
    "response_format": {"type": "text"},
}

TemplateArguments = Annotated[Json, expect(Mapping, "an object")]


class TokenCount(TypedDict):
    input_tokens: int
    object: NotRequired[Literal["response.input_tokens"]]  # only in OpenAI's response


def effort_field(effort: ReasoningEffort | None, name: str) -> str | None:
    """Return the field to name in a refusal if the template cannot apply `effort`, or None to ignore the effort then.

    Only the effort "none" is refused. Agents ask for some effort whatever the model is, and a model that does not
    reason stays within any effort.
    """
    return name if effort == "none" else None


class APIRequest(SamplingModel, GenerationRequest):
    """The base class of the request bodies under `/v1` that generate text."""

    member = "a field of this request"

    stream: bool = False

    model: Any = Field(None, description="The served name, or an adapter's. Without adapters, any name.")

    user: EndUser = None
    safety_identifier: EndUser = None
    metadata: Any = Field(None, description="Its `user_id` names the end user, as `user` does.")

    # This hint cannot change a reply, so any value is accepted.
    service_tier: Any = None

    @classmethod
    def to_token_count(cls, count: int) -> TokenCount:
        return {"input_tokens": count}

    @classmethod
    def own_keys(cls, payload: Mapping[str, Any], settings: Settings) -> dict[str, str]:
        known = cls.known_names()
        own = with_advice(payload, {*known, *cls.unsupported, *_NEUTRAL}, known)
        return own | {name: field_hint(name, known) for name in OTHER_NAMES.intersection(own)}

    @classmethod
    def _check_neutral(cls, name: str, value: object) -> None:
        if name not in _NEUTRAL or value != _NEUTRAL[name]:
            super()._check_neutral(name, value)

    def _request(self, prompt: Prompt, params: SamplingParams, grammar: Grammar | None, **options: Any) -> Request:
        """Build a `Request` for one prompt, with the options that all routes under `/v1` share."""
        if isinstance(prompt, Chat):
            options |= {"split_reasoning": True, "fill_context": True}
        options |= {"adapter_id": self.adapter_id, "model": None if self.model in (None, "") else str(self.model)}
        user_id = self.metadata.get("user_id") if isinstance(self.metadata, Mapping) else None
        options["user"] = end_user(self.user, self.safety_identifier, user_id)
        return Request(
            prompt, params, grammar, convention="openai", stream=self.stream, cache_salt=self.cache_salt, **options
        )
