"""Generation parameters as a caller gives them. None means "not given"."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from handrail.core.errors import InputError
from handrail.core.validation import Integer, Number, Positive, Strings, first_problem

MAX_TOP_TOKENS = 20
MAX_NGRAM_SIZE = 1024  # each step may pass over the history once for each token of it


class Defaults(BaseModel):
    """The parameters that are also settings, where they give the value for requests that leave them out."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_new_tokens: Positive | None = Field(None, description="Most tokens to generate. Unset: 512.")
    min_new_tokens: Integer | None = Field(None, ge=0, description="End tokens are ruled out until this many are made.")
    do_sample: bool | None = Field(
        None, description='Sample, rather than take the likeliest token. In a file, `"model"` lets the model decide.'
    )
    temperature: Number | None = Field(None, ge=0, description="Divides the logits. 0 is greedy.")
    top_k: Integer | None = Field(None, ge=-1, description="Keep this many likeliest tokens. 0 or -1: all.")
    top_p: Number | None = Field(None, ge=0, le=1, description="Keep the likeliest tokens that add up to this.")
    min_p: Number | None = Field(None, ge=0, le=1, description="Drop tokens below this share of the likeliest.")
    typical_p: Number | None = Field(None, gt=0, le=1, description="Keep the most typical tokens that add up to this.")
    repetition_penalty: Number | None = Field(None, gt=0, description="Above 1, weakens tokens in prompt or reply.")
    frequency_penalty: Number | None = Field(None, ge=-2, le=2, description="Subtracted for each use in the reply.")
    presence_penalty: Number | None = Field(None, ge=-2, le=2, description="Subtracted once if used in the reply.")
    no_repeat_ngram_size: Integer | None = Field(
        None, ge=0, le=MAX_NGRAM_SIZE, description="No run of this many tokens occurs twice. At most 1,024."
    )
    stop: Strings | None = Field(None, description="Strings that end the reply.")


class Parameters(Defaults):
    """Everything about a request but its prompt, whichever dialect it came in."""

    logit_bias: dict[Annotated[Integer, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]] | None = None
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    truncate: Positive | None = None
    top_n_tokens: Integer | None = Field(None, ge=0, le=MAX_TOP_TOKENS)
    best_of: Positive | None = None
    ignore_eos: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    return_full_text: bool | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any], names: Mapping[str, str] | None = None) -> Self:
        """Validate `values`. `names` maps our names to the caller's, for the error message."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            field, problem = first_problem(error)
            raise InputError((names or {}).get(field, field), problem) from None


def wants_sampling(given: Defaults) -> bool | None:
    """Whether one source of parameters asks for sampling or greedy decoding; None if it is silent."""
    if given.do_sample is False or given.temperature == 0:
        return False
    shaped = (given.temperature, given.top_p, given.top_k) != (None, None, None)
    if given.do_sample or shaped or given.min_p or given.typical_p not in (None, 1):
        return True
    return None
