"""A checked request, in tokens: all that the engine and the runners know of a caller."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """One reply's position in a grammar. The sampler advances it by each token that it picks."""

    @property
    def finished(self) -> bool:
        """Whether the text is complete and nothing but an end token may follow."""

    def allowed(self) -> NDArray[np.bool_]:
        """For each of the model's logits, whether that token may come next."""

    def advance(self, token: int) -> None: ...

    def forced(self) -> list[int]:
        """Tokens that spell the text which must come next. A draft: the model may spell it otherwise."""

    def fork(self) -> Self:
        """An independent copy at the same position."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick a token. The defaults are greedy and change no logit."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


@dataclass(frozen=True, slots=True)
class Request:
    """Invariant: the prompt is not empty, and with `max_new_tokens` it fits the context and the cache."""

    prompt: tuple[int, ...]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: frozenset[int] = frozenset()
    min_new_tokens: int = 0
    logprobs: bool = False
    top_tokens: int = 0
    prompt_logprobs: bool = False
    constraint: Constraint | None = None
