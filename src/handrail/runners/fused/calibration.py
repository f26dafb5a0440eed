"""A sample text, and what it shows about each layer's inputs, so that int4 can round best where it matters."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

CALIBRATION_TOKENS = 192
_CALIBRATION_TEXT = """Question: How do I keep a sourdough starter alive while I travel?
Answer: Feed it, then put it in the fridge; it will last about 3 weeks.

def mean(values):
    return sum(values) / len(values)  # fails if empty

{"order": 4172, "status": "shipped", "total": 38.95}

Le train pour Lyon part à huit heures. Danke für Ihre Hilfe! 今天天气很好。
In 1869, after a decade of digging, the canal opened and shortened the voyage between Europe and Asia by thousands of \
miles. Critics had said that it would silt up, but trade grew quickly. "We were wrong," one of them admitted later.
1. Check whether the patient has a fever.
2. If x > 2y, explain why the result must be positive."""


def calibration_sample(tokenizer: Any, vocab_size: int) -> list[int]:
    return [token for token in tokenizer.encode(_CALIBRATION_TEXT) if token < vocab_size][:CALIBRATION_TOKENS] or [0]


def input_moments(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each input's variance and mean over the tokens in `rows`, as [input, 2].

    Each token is first scaled to the same norm, because the first token's values can be vastly larger than the rest.
    """
    scaled = rows / (np.sqrt(np.einsum("ti,ti->t", rows, rows) / rows.shape[1])[:, None] + 1e-30)
    scaled -= (mean := scaled.mean(axis=0))
    variance = np.einsum("ti,ti->i", scaled, scaled) / len(rows)
    # Every variance gets a floor, because an input that is small in this text may matter in another.
    return np.stack([variance + 0.25 * np.median(variance) + 1e-6, mean], axis=1, dtype=np.float32)
