"""TGI's `parameters`, which the handler's protocol extends."""

from collections.abc import Mapping

from handrail.core.errors import InputError
from handrail.core.json_values import Json
from handrail.core.request import Grammar
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.protocols.base import (
    SamplingModel,
    Unsupported,
)
from handrail.protocols.grammars import ResponseFormat

ALIASES = {"max_tokens": "max_new_tokens", "stop_sequences": "stop", "stop_strings": "stop"}
# Parameters that transformers, TGI or another route has, and that are not implemented here.
_UNSUPPORTED: Unsupported = {
    "num_beams": ((1,), "Beam search is not available; best_of picks the likeliest of several samples."),
    "num_beam_groups": ((1,), ""),
    "diversity_penalty": ((0,), ""),
    "length_penalty": ((1,), ""),
    "num_return_sequences": ((1,), "This route gives one reply. Post to the handler's route, /."),
    "n": ((1,), "Send num_return_sequences to the handler's route, /."),
    "min_length": ((0,), "Use min_new_tokens."),
    "penalty_alpha": ((0,), ""),
    "epsilon_cutoff": ((0,), "Use min_p."),
    "eta_cutoff": ((0,), "Use min_p."),
    "guidance_scale": ((1,), ""),
    "encoder_repetition_penalty": ((1,), ""),
    "bad_words_ids": (([],), "Use logit_bias."),
    "suppress_tokens": (([],), "Use logit_bias."),
    "candidate_labels": (([],), "Post to the handler's route, /."),
    "watermark": ((False,), ""),
    "use_cache": ((True,), ""),
    "return_text": ((True,), ""),
    "return_tensors": ((False,), "Use details for the token ids."),
    "clean_up_tokenization_spaces": ((False,), ""),
    "tools": (([],), "This route takes a raw prompt. Post to / or /v1/chat/completions."),
    "tool_choice": (("none",), "This route takes a raw prompt. Post to / or /v1/chat/completions."),
    "chat_template_kwargs": (({},), "This route takes a raw prompt. Post to / or /v1/chat/completions."),
    "system_prompt": (("",), "This route takes a raw prompt. Post to /."),
    "response_format": (({"type": "text"},), "Send it as grammar."),
    "system": (("",), "This route takes a raw prompt. Post to /."),
    "truncation": ((False,), "Use truncate."),
}
# Nothing is ever padded and there is no beam search, so these have no effect at any value.
_NO_EFFECT = ("pad_token_id", "early_stopping")


class Parameters(SamplingModel):
    """The sampling params and the grammar of a request, under TGI's names."""

    sampling_names = ALIASES | {name: name for name in SamplingParams.model_fields}
    unsupported = _UNSUPPORTED
    member = "a parameter"

    grammar: ResponseFormat | None = None

    @classmethod
    def normalize(cls, given: Json, settings: Settings) -> Json:
        for name in _NO_EFFECT:
            given.pop(name, None)
        if given.get("truncate") is False:
            del given["truncate"]
        return super().normalize(given, settings)

    def to_grammar(self) -> Grammar | None:
        return self.grammar.to_grammar("grammar") if self.grammar else None


NO_PARAMETERS = Parameters.model_validate({})
PARAMETER_NAMES = Parameters.known_names()
# The names that are understood as parameters, although none of them is implemented.
OTHER_NAMES = frozenset({*_UNSUPPORTED, *_NO_EFFECT})


def drop_unknown(parameters: object) -> object:
    """Return the parameters without the unknown ones. Return a non-object unchanged, for validation to refuse."""
    if not isinstance(parameters, Mapping):
        return parameters
    return {name: value for name, value in parameters.items() if name in PARAMETER_NAMES}


def check_streamable(params: SamplingParams) -> None:
    if params.best_of > 1:
        raise InputError("best_of", "cannot be streamed, as the best is known only at the end. Remove it.")
    if params.decoder_input_details:
        raise InputError("decoder_input_details", "cannot be streamed. Remove it.")
