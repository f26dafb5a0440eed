"""What a caller asks for, before any default is applied or any text is tokenised."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from handrail.core.classifier import Classification
from handrail.core.credential import CREDENTIAL
from handrail.core.model_version import ModelVersion
from handrail.core.prompt import Chat, Prompt
from handrail.core.sampling import Convention, SamplingParams


@dataclass(frozen=True, slots=True)
class Grammar:
    """What a reply must match. `value` is a schema, a pattern, strings to choose from, or Lark source."""

    kind: Literal["json_schema", "json_object", "regex", "choice", "lark"]
    value: Any = None
    field: str = "grammar"  # what the caller named it, for errors
    prefix: str = ""  # the start of the reply that the caller wrote, which the grammar continues


@dataclass(frozen=True, slots=True)
class HookInputs:
    """The parts of a payload that only a handler's hooks read. The service that runs the hooks takes them off."""

    user: str | None = None  # the end user, as the caller named them
    own_fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # keys that the protocol does not know
    # Advice for each of those keys that looks like a misspelt parameter. It is refused unless `preprocess` removes it.
    suspects: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Parses the payload again with the settings of the version that `preprocess` has chosen.
    reparse: "Callable[[ModelVersion], Request] | None" = None
    # Finds that version by `adapter_id` and `model`, at this call's place in the traffic.
    find_version: Callable[[str | None, str | None], ModelVersion] | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """What a caller asked of one prompt, in no protocol's terms. `Service.prepare` checks and tokenises it."""

    prompt: Prompt
    params: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    grammar: Grammar | None = None
    n: int = 1  # the number of replies; the prompt is prepared once for all of them
    convention: Convention = "handler"  # whose rules decide between greedy decoding and sampling
    stream: bool = False  # give an output for each token, instead of one for the whole reply
    strip: bool = True  # drop whitespace around the reply
    split_reasoning: bool = False  # report the model's thought apart from the text
    fill_context: bool = False  # if no token limit is given or set, allow the rest of the context instead of 512 tokens
    # What to do if the prompt and `max_new_tokens` together exceed the context.
    if_no_room: Literal["cut_reply", "cut_prompt", "refuse"] = "cut_reply"
    field: str = "inputs"  # what the caller named the prompt, for errors
    num_prompt_top_tokens: int = 0  # alternatives to report with each of the prompt's logprobs
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    credential: str = dataclasses.field(default_factory=CREDENTIAL.get)  # a digest of the caller's key
    user: str = ""  # the end user on whose behalf the caller asks
    candidate_labels: tuple[str, ...] = ()  # the reply is the likeliest of these
    free_text: bool = False  # do not apply the settings' `grammar` or `candidate_labels`
    classification: Classification | None = None  # required by a classifier, which refuses requests without it
    adapter_id: str | None = None  # the name of an adapter; an unknown name is refused
    model: str | None = None  # like `adapter_id`, but any name is accepted if no adapters are configured
    version: ModelVersion | None = None  # the version that answers; if None, those two names choose it in `prepare`
    hook_inputs: HookInputs | None = None
    is_background: bool = False  # no caller waits for it, as with a shadow
    is_row: bool = False  # it is one of a job's many rows, whose earlier replies give drafts for the later ones

    # These two are set once a `preprocess` hook has run, because the hook may have changed the request.
    preprocessed: bool = False  # the request was checked against `fixed` before the hook ran, and is not checked again
    sent_prompt: Prompt | None = None  # the caller's own prompt, if the hook has changed it

    @property
    def prompt_logprobs_field(self) -> str:
        """The name of the parameter with which the caller asks for the prompt's logprobs, for errors."""
        return "echo" if self.convention == "openai" else "decoder_input_details"

    @property
    def offers_tools(self) -> bool:
        use = self.prompt.tool_use if isinstance(self.prompt, Chat) else None
        return use is not None and use.choice != "none"
