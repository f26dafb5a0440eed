"""What a layer's inputs are like, learnt from a short built-in text, so that int4 rounds with care where it matters."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

TOKENS = 192

_TEXT = """Question: How do I keep a sourdough starter alive while I travel?
Answer: Feed it, then put it in the fridge; it will last about 3 weeks.

def mean(values):
    return sum(values) / len(values)  # fails if empty

{"order": 4172, "status": "shipped", "total": 38.95}

Le train pour Lyon part à huit heures. Danke für Ihre Hilfe! 今天天气很好。
In 1869, after a decade of digging, the canal opened and shortened the voyage between Europe and Asia by thousands of \
miles. Critics had said that it would silt up, but trade grew quickly. "We were wrong," one of them admitted later.
1. Check whether the patient has a fever.
2. If x > 2y, explain why the result must be positive."""


def sample(tokenizer: Any, vocab_size: int) -> list[int]:
    return [token for token in tokenizer.encode(_TEXT) if token < vocab_size][:TOKENS] or [0]


def input_moments(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """[input, (variance, mean)]. Each token counts alike, though the first one's values can be vastly larger."""
    scaled = rows.astype(np.float64)
    scaled /= np.sqrt(np.square(scaled).mean(axis=1, keepdims=True)) + 1e-30
    variance = scaled.var(axis=0)
    # An input that this text leaves quiet may matter to another.
    return np.stack([variance + 0.25 * np.median(variance) + 1e-6, scaled.mean(axis=0)], axis=1).astype(np.float32)
