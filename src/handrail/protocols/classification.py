"""The handler's payloads and replies for a classifier, as in Hugging Face's task text-classification."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from handrail.core.classifier import Classification, Classifier, ScoreFunction
from handrail.core.errors import InputError, suggest
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.core.validation import Integer, Positive
from handrail.protocols.api import TemplateArguments
from handrail.protocols.base import (
    AdapterId,
    CacheSalt,
    StrictModel,
    String,
    Unsupported,
    end_user,
)
from handrail.protocols.handler import HandlerRequest, is_batch

_WHOLE_CONTEXT = 2**31


class ClassificationParameters(StrictModel):
    """The `parameters` of a payload for a classifier."""

    member = "a parameter of this model, which is a classifier and writes no text"
    unsupported: ClassVar[Unsupported] = {
        "return_all_scores": ((True,), "Send top_k."),
        "padding": ((True, False, "longest", "max_length"), ""),  # no kind of padding changes a score
        "return_full_text": ((True, False), ""),
    }

    function_to_apply: Annotated[ScoreFunction, BeforeValidator(lambda name: str(name).lower())] | None = None
    top_k: Positive | None = None
    truncate: Positive | None = None
    truncation: bool = False  # this and `max_length` are how transformers' pipeline spells `truncate`
    max_length: Positive | None = None
    system_prompt: String | None = None
    chat_template_kwargs: TemplateArguments | None = None
    cache_salt: CacheSalt | None = None
    adapter_id: AdapterId = None
    seed: Integer | None = None  # has no effect, but a batch job sends a seed with each row

    @property
    def params(self) -> SamplingParams:
        truncate = self.truncate or self.max_length or (_WHOLE_CONTEXT if self.truncation else None)
        return SamplingParams.parse({"truncate": truncate})

    @classmethod
    def _hint(cls, name: object) -> str:
        return suggest(str(name), cls.known_names()) or " It takes function_to_apply, top_k and truncate."


class ClassificationRequest(HandlerRequest):
    """A handler's payload for a classifier, which answers with labels and their scores."""

    parameter_names = ClassificationParameters.known_names()
    reads_model = False

    parameters: ClassificationParameters = ClassificationParameters.model_validate({})  # type: ignore[assignment]

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        if is_batch(inputs := given.get("inputs")):
            given["inputs"] = list(map(_as_pair, inputs))
        return super().normalize(given, settings)

    @property
    def num_replies(self) -> int:
        return 1

    def to_requests(self, settings: Settings) -> list[Request]:
        if self.stream or self.to_tool_use():
            problem = "is not available, as this model is a classifier and writes no text. Remove it."
            raise InputError("stream" if self.stream else "tools", problem)
        given = self.parameters
        return [
            Request(
                replace(prompt, system_prompt=given.system_prompt, template_arguments=given.chat_template_kwargs or {}),
                given.params,
                field=field,
                cache_salt=given.cache_salt,
                user=end_user(self.user),
                adapter_id=given.adapter_id,
                classification=Classification(given.function_to_apply, given.top_k),
            )
            for field, prompt in self._prompts(settings).items()
        ]

    def to_mixed_response(self, outputs: Sequence[RequestOutput], settings: Sequence[Settings]) -> Any:
        # A list of scores has no place for the text that a `postprocess` hook has made.
        if settings[0].reply_format != "objects" or settings[0].reply_keys or outputs[0].postprocessed:
            return super().to_mixed_response(outputs, settings)
        return [list(output.labels) for output in outputs]


def protocol_for(protocol: Any, classifier: Classifier | None) -> Any:
    """Return the classifier's variant of `protocol` if the model is a classifier, and otherwise `protocol` itself.

    A protocol with no such variant is returned unchanged too, and the service then refuses its requests.
    """
    return ClassificationRequest if classifier and protocol is HandlerRequest else protocol


def _as_pair(item: object) -> object:
    """Turn a list of two strings into the fields `text` and `text_pair`. Return any other item unchanged."""
    match item:
        case [str(text), str(text_pair)]:
            return {"text": text, "text_pair": text_pair}
    return item
