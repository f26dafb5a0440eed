"""The one request type, which a protocol makes and the service prepares."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from handrail.core.classifier import Classification
from handrail.core.credential import CREDENTIAL
from handrail.core.engine_request import CacheDivision, Constraint, ImageSpan, LoadedAdapter
from handrail.core.output import ReplyPart
from handrail.core.prompt import Chat, Prompt, TokenIds, ToolUse
from handrail.core.sampling import Convention, SamplingParams


@dataclass(frozen=True, slots=True)
class Grammar:
    """What a reply must match. `value` is a schema, a pattern, strings to choose from, or Lark source."""

    kind: Literal["json_schema", "json_object", "regex", "choice", "lark"]
    value: Any = None
    field: str = "grammar"  # what the caller named it, for errors
    prefix: str = ""  # the start of the reply, which the caller wrote and the grammar goes on from


@dataclass(frozen=True, slots=True)
class Region:
    """A part of a reply, between matches of two regular expressions. A mark is just `open`, which gives no text.

    The fields up to `transform_each` mean what they do in the `response_template` of a transformers tokenizer.
    """

    kind: Literal["reasoning", "tool_calls", "mark"]
    open: str
    close: str = ""
    content: str = "text"
    content_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    transform: Any = None  # without one, the content is a call or, if `open` captures a name, its arguments
    transform_each: bool = False
    link: str = ""  # opens another call, straight after one in JSON
    leading: bool = False  # it cannot follow text
    streamed: bool = False  # its arguments are passed on as they come


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The grammar that a reply must follow, and how to parse it. The default is free text, passed on as it is."""

    grammar: Grammar | None = None
    exact: bool = False  # whitespace around the answer is part of what the grammar asked for
    continued: bool = False  # the reply goes on from the caller's text, so whitespace at its start is part of it
    regions: tuple[Region, ...] = ()  # of two that open at one place, the first counts
    opened: Region | None = None  # the thought that the prompt ends in
    answer_openings: tuple[str, ...] = ()  # a reply that starts with one of these has skipped that thought
    tool_use: ToolUse | None = None
    markup: frozenset[str] = frozenset()  # special tokens that count as text


@dataclass(frozen=True, slots=True)
class LabelTokens:
    """One way for a reply to be this label."""

    label: str
    ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt, in no protocol's terms. A door fills in the first fields, and `Service.prepare` the rest.

    Once prepared, its params are resolved, its prompt is not empty and with `max_new_tokens` fits the context and the
    KV cache, and it is for one reply. Submit it once: its constraint has state.
    """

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

    prompt_token_ids: tuple[int, ...] = ()
    turn_ends: tuple[int, ...] = ()  # lengths of the prompt that later prompts are likely to begin with
    prompt_text: str = ""  # as the model sees it
    echo: str = ""  # what `return_full_text` puts before the new text
    eos_token_ids: frozenset[int] = frozenset()
    output_format: OutputFormat = OutputFormat()
    constraint: Constraint | None = None
    label_tokens: tuple[LabelTokens, ...] = ()  # each is scored by a sequence of its own
    score_start: int = 0  # the prompt's logprobs are those of the tokens after this position
    adapter: LoadedAdapter | None = None  # in place of the checkpoint's own adapter, if that has one
    image_spans: tuple[ImageSpan, ...] = ()  # in order
    # [axes, prompt tokens], for multi-axis RoPE. On every axis, the reply's tokens go on from the highest.
    rope_positions: NDArray[np.int64] | None = dataclasses.field(default=None, compare=False)
    cache_divisions: tuple[CacheDivision, ...] = ()

    # What a user's hooks have made of it.
    preprocessed: bool = False  # it was checked against `fixed` as it was sent, and the hook may since have changed it
    sent_prompt: Prompt | None = None  # the caller's own, if `preprocess` has changed it
    withheld: frozenset[ReplyPart] = frozenset()  # the parts of its reply that the caller must not get
    hook_request: Any = None  # what the hooks see of it

    @property
    def offers_tools(self) -> bool:
        use = self.prompt.tool_use if isinstance(self.prompt, Chat) else None
        return use is not None and use.choice != "none"

    @property
    def num_sequences(self) -> int:
        return len(self.label_tokens) or self.params.best_of

    @classmethod
    def from_token_ids(cls, token_ids: Iterable[int], max_new_tokens: int = 1, **params: Any) -> Self:
        """Prepared already, for warm-ups and self-checks. No token ends it."""
        ids = tuple(token_ids)
        return cls(TokenIds(ids), SamplingParams(max_new_tokens=max_new_tokens, **params), prompt_token_ids=ids)

    def fork(self, number: int) -> Self:
        """The `number`th of several replies: with a seed that counts up, and a position of its own in the grammar."""
        params = self.params.replace(seed=(self.params.seed + number) % 2**64)
        return dataclasses.replace(self, params=params, n=1, constraint=self.constraint and self.constraint.fork())
