"""Sequence classification: the facts about a classifier's head, and how its logits become scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from handrail.core.errors import EngineError
from handrail.core.output import Label

ScoreFunction = Literal["sigmoid", "softmax", "none"]


class Classifier(NamedTuple):
    """The facts about a model that ends in a classification head instead of a language model's head."""

    labels: tuple[str, ...]
    function_to_apply: ScoreFunction  # the default, for requests that name no function
    pad_token_id: int | None

    def unpadded(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """Return `ids` without trailing pad tokens, but keep at least one token.

        The head reads the last token that is not padding, and in a causal model later tokens cannot change its scores.
        """
        return ids[: next((length for length in range(len(ids), 0, -1) if ids[length - 1] != self.pad_token_id), 1)]


@dataclass(frozen=True, slots=True)
class Classification:
    """A request's options for turning a classifier's logits into scored labels.

    `Service.prepare` fills in `labels`, and the model's default function if the request names none.
    """

    function_to_apply: ScoreFunction | None = None
    top_k: int | None = None
    labels: tuple[str, ...] = ()

    def rank(self, logits: Sequence[float]) -> tuple[Label, ...]:
        """Return the `top_k` labels with their scores, best first. Raise EngineError if a logit is not finite."""
        if not all(map(math.isfinite, logits)):
            raise EngineError("The model's logits are not finite. Check the weights for NaN, or try another dtype.")
        scores = np.array(logits)
        if self.function_to_apply == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        elif self.function_to_apply == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        best = sorted(range(len(logits)), key=lambda index: -logits[index])[: self.top_k]
        return tuple(Label(label=self.labels[index], score=float(scores[index])) for index in best)
