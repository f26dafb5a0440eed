"""The request that the engine and the runners read. It holds token ids, and knows nothing of prompts or text."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from handrail.core.classifier import Classification
from handrail.core.draft_table import DraftTable
from handrail.core.identity import Identity
from handrail.core.sampling import SamplingParams

# "generate" samples tokens after the prompt. "score" returns the logprobs of given tokens that continue a prompt.
# "classify" returns the scores that a classifier's head gives the prompt.
Task = Literal["generate", "score", "classify"]


class Constraint(Protocol):
    """One reply's position in a grammar. The sampler advances it by each token that it picks."""

    @property
    def finished(self) -> bool:
        """Whether the text is complete and nothing but an end token may follow."""

    def allowed(self) -> NDArray[np.bool_]:
        """Return a mask over the model's logits that is true for each token that may come next."""

    def advance(self, token: int) -> None: ...

    def forced(self) -> list[int]:
        """Return tokens for the text that must come next. They are a draft, as the model may split it otherwise."""

    def fork(self) -> Self:
        """Return an independent copy at the same position in the grammar."""


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """One version of a named adapter. Its memory is freed once it is unloaded and its last request has gone."""

    identity: Identity
    weights: Any  # from the runner's `load_adapter`, and only for that runner to read

    @property
    def digest(self) -> str:
        return self.identity.digest


@dataclass(frozen=True, slots=True, eq=False)
class ImageSpan:
    """Consecutive tokens of a prompt that stand for an image, or for one tile or row of it."""

    digest: str  # a hash of everything that decides the embeddings
    start: int
    embeddings: NDArray[np.float32]  # [tokens, hidden]: the first layer's input, with any scale applied
    deepstack: NDArray[np.float32] | None = None  # [layers, tokens, hidden]: added to the first layers' outputs
    # The span's tokens also attend to its later tokens, in layers where the model allows that.
    bidirectional: bool = False

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)


@dataclass(frozen=True, eq=False)
class ImageInputs:
    """What the model's own processor made of a whole prompt with images, for a family that has no `ImageSpan`.

    Such a request runs through the model's own `generate`, with a cache that the model makes for it. So it shares no
    prefix and gets no draft. Its first work feeds all of `token_ids`, and each later work feeds one token.
    """

    token_ids: tuple[int, ...]  # the request's prompt, without any continuation that is scored
    values: Mapping[str, Any]  # the other arguments of `generate`, such as `pixel_values`
    # Returns a context in which the given transformers model has its vision tower, with the request's adapter.
    with_tower: Callable[[Any], AbstractContextManager[None]]


@dataclass(frozen=True, slots=True)
class CacheDivision:
    """From the token at `start` on, a prompt shares the prefix cache only with prompts of the same owner."""

    start: int
    owner: str


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One sequence for the engine to run. Submit it only once, because its constraint has state.

    Its params are resolved, and its prompt is not empty. The prompt and `max_new_tokens` together fit the context and
    the KV cache.
    """

    prompt_token_ids: tuple[int, ...]
    params: SamplingParams
    task: Task = "generate"
    field: str = "inputs"  # what the caller named the prompt, for errors

    # How a reply is generated.
    eos_token_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    draft_table: DraftTable | None = None  # from `handrail tune`, for the version that answers
    is_background: bool = False  # no caller waits for it, so its prompt is read in steps that keep nobody waiting
    learns_drafts: bool = False  # its reply teaches a table, from which the same caller's later requests are drafted

    # Which scores are returned.
    score_start: int = 0  # the prompt's logprobs are those of the tokens after this position
    num_prompt_top_tokens: int = 0  # alternatives to report with each of the prompt's logprobs
    classification: Classification | None = None  # for the task "classify": how the head's logits become scores

    # What the model reads besides the token ids.
    adapter: LoadedAdapter | None = None  # in place of the checkpoint's own adapter, if that has one
    image_spans: tuple[ImageSpan, ...] = ()  # in order
    # [axes, prompt tokens], for multi-axis RoPE. On every axis, the reply's tokens go on from the highest.
    rope_positions: NDArray[np.int64] | None = dataclasses.field(default=None, compare=False)
    image_inputs: ImageInputs | None = None  # in place of `image_spans` and `rope_positions`

    # How the prompt is shared in the prefix cache.
    cache_salt: str | None = None  # only requests with the same salt share cached prefixes
    cache_divisions: tuple[CacheDivision, ...] = ()
    turn_ends: tuple[int, ...] = ()  # lengths of the prompt that later prompts are likely to begin with

    @classmethod
    def from_token_ids(cls, token_ids: Iterable[int], max_new_tokens: int = 1, **params: Any) -> Self:
        """Make a request that no end token stops, for a warm-up or a self-check."""
        return cls(tuple(token_ids), SamplingParams(max_new_tokens=max_new_tokens, **params))

    def scoring(self, continuation: tuple[int, ...]) -> "EngineRequest":
        """Return a request for the logprobs of `continuation` after this prompt, which shares the prompt's cache."""
        return dataclasses.replace(
            self,
            prompt_token_ids=self.prompt_token_ids + continuation,
            params=SamplingParams(decoder_input_details=True).replace(max_new_tokens=0),
            task="score",
            eos_token_ids=frozenset(),
            constraint=None,
            score_start=len(self.prompt_token_ids) - 1,
        )

    def fork(self, number: int) -> Self:
        """Return a copy for one of several replies, with `number` added to its seed and a constraint of its own."""
        params = self.params.replace(seed=(self.params.seed + number) % 2**64)
        return dataclasses.replace(self, params=params, constraint=self.constraint and self.constraint.fork())
