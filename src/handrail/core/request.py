"""What a caller asks for, before any default is applied or any text is tokenised."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from handrail.core.classifier import Classification
from handrail.core.credential import CREDENTIAL
from handrail.core.prompt import Chat, Prompt
from handrail.core.sampling import Convention, SamplingParams


@dataclass(frozen=True, slots=True)
class Grammar:
    """What a reply must match. `value` is a schema, a pattern, strings to choose from, or Lark source."""

    kind: Literal["json_schema", "json_object", "regex", "choice", "lark"]
    value: Any = None
    field: str = "grammar"  # what the caller named it, for errors
    prefix: str = ""  # the start of the reply, which the caller wrote and the grammar goes on from


@dataclass(frozen=True, slots=True)
class Request:
    """What a caller asked of one prompt, in no protocol's terms. `Service.prepare` checks and tokenises it."""

    prompt: Prompt
    params: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    grammar: Grammar | None = None
    n: int = 1  # replies, which share the work of preparing
    convention: Convention = "handler"
    stream: bool = False  # give an output for each token, not one for all
    strip: bool = True  # drop whitespace around the reply
    split_reasoning: bool = False  # report the model's thought apart from the text
    fill_context: bool = False  # with no token limit given or set, use all the room left rather than 512
    if_no_room: Literal["cut_reply", "cut_prompt", "refuse"] = "cut_reply"  # for all the tokens that it asks for
    field: str = "inputs"  # what the caller named the prompt, for errors
    num_prompt_top_tokens: int = 0  # alternatives to report with each of the prompt's logprobs
    cache_salt: str | None = None  # only requests with the same one share cached prefixes
    credential: str = dataclasses.field(default_factory=CREDENTIAL.get)  # a digest of the caller's key
    user: str = ""  # the end user on whose behalf the caller asks
    candidate_labels: tuple[str, ...] = ()  # the reply is the likeliest of these
    free_text: bool = False  # the settings' grammar and candidate_labels do not stand in for missing ones
    classification: Classification | None = None  # for a classifier, which takes no other requests
    adapter_id: str | None = None  # the name of an adapter, which is refused if there is none such
    model: str | None = None  # the same, but where no adapters are configured it may be any name

    # A `preprocess` hook asks in its caller's place. These two say what the caller itself sent.
    preprocessed: bool = False  # it was checked against `fixed` as it was sent, and the hook may since have changed it
    sent_prompt: Prompt | None = None  # the caller's own prompt, if the hook has changed it

    @property
    def offers_tools(self) -> bool:
        use = self.prompt.tool_use if isinstance(self.prompt, Chat) else None
        return use is not None and use.choice != "none"
