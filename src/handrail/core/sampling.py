"""Sampling params, with the rules that fill in their defaults and choose between greedy decoding and sampling."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from handrail.core.errors import InputError
from handrail.core.validation import Integer, Number, Positive, Strings, TokenIdList, first_problem

MAX_TOP_TOKENS = 20
MAX_NGRAM_SIZE = 1024  # bounded because each step may scan the sequence once for each token of the n-gram

# Whose rules say whether a set of params asks for sampling. See `wants_sampling`.
Convention = Literal["handler", "openai", "tgi", "generation_config"]


class SamplingParams(BaseModel):
    """A request's options for generating a reply. The defaults decode greedily and change no logit.

    A protocol sets only what its caller gave, and `resolve` fills in the rest. A field with a description is also a
    setting, which gives its value for requests that leave it out.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_new_tokens: Positive = Field(512, description="Most tokens to generate. Unset: 512.")
    min_new_tokens: Integer = Field(0, ge=0, description="End tokens are ruled out until this many are made.")
    do_sample: bool = Field(
        False, description='Sample, rather than take the likeliest token. In a file, `"model"` lets the model decide.'
    )
    temperature: Number = Field(0.0, ge=0, description="Divides the logits. 0 is greedy.")
    top_k: Integer = Field(0, ge=-1, description="Keep this many likeliest tokens. 0 or -1: all.")
    top_p: Number = Field(1.0, ge=0, le=1, description="Keep the likeliest tokens that add up to this.")
    min_p: Number = Field(0.0, ge=0, le=1, description="Drop tokens below this share of the likeliest.")
    typical_p: Number = Field(1.0, gt=0, le=1, description="Keep the most typical tokens that add up to this.")
    repetition_penalty: Number = Field(1.0, gt=0, description="Above 1, weakens tokens in prompt or reply.")
    frequency_penalty: Number = Field(0.0, ge=-2, le=2, description="Subtracted for each use in the reply.")
    presence_penalty: Number = Field(0.0, ge=-2, le=2, description="Subtracted once if used in the reply.")
    no_repeat_ngram_size: Integer = Field(
        0, ge=0, le=MAX_NGRAM_SIZE, description="No run of this many tokens occurs twice. At most 1,024."
    )
    stop: Strings = Field((), description="Strings that end the reply.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the reply's text. Unset: true.")
    logit_bias: dict[Annotated[Integer, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]] = {}
    seed: Integer = Field(0, ge=-(2**63), lt=2**64)
    truncate: Positive | None = None
    top_n_tokens: Integer = Field(0, ge=0, le=MAX_TOP_TOKENS)
    best_of: Positive = 1
    ignore_eos: bool = False
    eos_token_id: TokenIdList = ()  # as in transformers, these replace the end tokens; the setting adds to them
    max_length: Positive | None = None  # the most tokens of prompt and reply together
    max_time: Annotated[Number, Field(ge=0)] | None = None  # seconds of work, after which the next token is the last
    details: bool = False
    decoder_input_details: bool = False
    return_full_text: bool = False

    @classmethod
    def parse(cls, values: Mapping[str, Any], names: Mapping[str, str] | None = None) -> Self:
        """Return validated params, or raise InputError.

        A value of None counts as not given. `names` maps our field names to the caller's, for the error message.
        """
        try:
            return cls.model_validate({name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            field, problem = first_problem(error)
            raise InputError((names or {}).get(field, field), problem) from None

    @property
    def given(self) -> dict[str, Any]:
        """The params that were set explicitly, by name."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def limits_total_length(self) -> bool:
        """Whether `max_length` applies to a request with these params. As in transformers, `max_new_tokens` wins."""
        return self.max_length is not None and "max_new_tokens" not in self.model_fields_set

    @property
    def logprobs(self) -> bool:
        return self.details or self.decoder_input_details or self.best_of > 1

    @property
    def shows_tokens(self) -> bool:
        """Whether the caller asks for tokens, and not only for text."""
        return self.details or self.decoder_input_details or self.top_n_tokens > 0

    @property
    def prompt_logprobs(self) -> bool:
        return self.decoder_input_details

    def replace(self, **values: Any) -> Self:
        """Return a copy with `values`, which count as given and are not validated."""
        return self.model_copy(update=values)

    def with_options(self, **values: Any) -> Self:
        """Return a copy with the `values` that differ from its own, so that one that asks for nothing is not given."""
        return self.replace(**{name: value for name, value in values.items() if value != getattr(self, name)})

    def resolve(
        self, defaults: Mapping[str, Any], clamp: Mapping[str, tuple[float, float]], convention: Convention, n: int = 1
    ) -> Self:
        """Return the params with the settings' `defaults` filled in and the ranges in `clamp` applied.

        The result always has a seed, and its temperature is 0 exactly if decoding is greedy. Every route is greedy
        unless the request or the settings ask for sampling. Under OpenAI's convention, a seed or several replies count
        as asking, unless the settings say otherwise.
        """
        given = self.given
        values = {**defaults, **given}
        values |= {name: min(max(values[name], low), high) for name, (low, high) in clamp.items() if name in values}
        samples = wants_sampling(given, convention)
        if samples is None:
            wants_variety = n > 1 or self.best_of > 1 or "seed" in given
            samples = defaults.get("do_sample", convention == "openai" and wants_variety)
        values["do_sample"] = samples
        values["temperature"] = (values.get("temperature") or 1.0) if samples else 0.0
        values["top_k"] = max(values.get("top_k", 0), 0)
        values["stop"] = tuple(filter(None, values.get("stop", ())))
        # 53 bits, so that a JavaScript client can send the reported seed back unchanged.
        values["seed"] = values["seed"] % 2**64 if "seed" in values else secrets.randbits(53)
        return self.replace(**values)


def wants_sampling(given: Mapping[str, Any], convention: Convention) -> bool | None:
    """Return True if the given params ask for sampling, False if for greedy decoding, and None if for neither.

    `given` holds the params of one request, or of one source of settings.
    """
    if given.get("temperature") == 0:
        return False
    if convention == "generation_config":  # as in transformers, a temperature alone does not turn sampling on
        return bool(given.get("do_sample")) if given else None
    if convention == "tgi":  # TGI's client always sends `do_sample: false`, so a param such as `top_p` outweighs it
        shaping = ("temperature", "top_p", "typical_p")
        shaped = given.get("top_k", 0) > 0 or given.get("min_p") or any(given.get(name, 1) != 1 for name in shaping)
        if shaped or given.get("do_sample"):
            return True
        return False if given.keys() & {"do_sample", "top_k", *shaping} else None
    if "do_sample" in given:
        return bool(given["do_sample"])
    shaped = given.keys() & {"temperature", "top_p", "top_k"} or given.get("min_p") or given.get("typical_p", 1) != 1
    return True if shaped else None
