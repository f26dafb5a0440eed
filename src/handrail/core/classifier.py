"""A model whose output layer is a head of labels: what is known of it, and how its logits become scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from handrail.core.errors import EngineError
from handrail.core.output import Label

ScoreFunction = Literal["sigmoid", "softmax", "none"]


class Classifier(NamedTuple):
    labels: tuple[str, ...]
    function_to_apply: ScoreFunction  # for requests that name none
    pad_token_id: int | None

    def unpadded(self, ids: tuple[int, ...]) -> tuple[int, ...]:
        """The head reads the last token that is not padding, which nothing after it can change."""
        return ids[: next((length for length in range(len(ids), 0, -1) if ids[length - 1] != self.pad_token_id), 1)]


@dataclass(frozen=True, slots=True)
class Classification:
    """Stands in a request for the head's scores. `Service.prepare` adds the labels, and a function if none is named."""

    function_to_apply: ScoreFunction | None = None
    top_k: int | None = None
    labels: tuple[str, ...] = ()

    def rank(self, logits: Sequence[float]) -> tuple[Label, ...]:
        if not all(map(math.isfinite, logits)):
            raise EngineError("The model's logits are not finite. Check the weights for NaN, or try another dtype.")
        scores = np.array(logits)
        if self.function_to_apply == "sigmoid":
            scores = np.exp(-np.logaddexp(0, -scores))
        elif self.function_to_apply == "softmax":
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        best = sorted(range(len(logits)), key=lambda index: -logits[index])[: self.top_k]
        return tuple(Label(label=self.labels[index], score=float(scores[index])) for index in best)
