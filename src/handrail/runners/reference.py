"""The self-check's yardstick: transformers' own logits for two short texts, and how near a runner must come."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.loading.faults import describe
from handrail.runners import SelfCheckError
from handrail.runners.transformers_model import Model, devices, threads_for, use_threads

LENGTHS = (21, 12)
# Relative errors. Rounding stays well below them, and a lost or misplaced cache entry lands well above.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.12}
# A quantised model may differ from itself by more. It is allowed a multiple of that, short of what a lost entry costs.
_ROUNDING_MARGIN = 2.5
_WIDEST_TOLERANCE = 0.28


@dataclass(frozen=True, slots=True)
class Reference:
    texts: tuple[tuple[int, ...], ...]
    logits: tuple[torch.Tensor, ...]
    tolerance: float

    @classmethod
    def of(cls, model: Model, settings: Settings, vocab_size: int, context_length: int) -> Self:
        use_threads(threads_for(model, settings))
        logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_news)
        chance = random.Random(0)
        # Low ids are common, well-trained tokens in most vocabularies, after the control tokens.
        ids = range(vocab_size // 8, vocab_size) if vocab_size < 4000 else range(1000, 4000)
        texts = tuple(tuple(chance.choices(ids, k=min(length, context_length))) for length in LENGTHS)
        try:
            logits = tuple(plain_logits(model, text) for text in texts)
            tolerance = _tolerance(model, texts, logits)
        except Exception as error:
            raise LoadError(f"The model's own forward pass fails: {describe(error)}") from error
        if any(rows.isnan().any() or rows.isposinf().any() for rows in logits):
            raise LoadError(
                f"The model's own forward pass gives logits that are not numbers in {model.dtype}. "
                "Set dtype to bfloat16 or float32; if that does not help, the weights are damaged."
            )
        return cls(texts, logits, tolerance)

    def check(self, text: int, start: int, logits: torch.Tensor) -> float:
        """Raise unless these are the logits of the given text's positions from `start` on. Returns the error."""
        error = distance(logits, self.logits[text][start : start + len(logits)])
        if not error <= self.tolerance:
            raise SelfCheckError(
                f"its logits differ from transformers' own by {error:.1%} in the self-check, and rounding explains "
                f"at most {self.tolerance:.1%}"
            )
        return error


def _tolerance(model: Model, texts: Sequence[tuple[int, ...]], logits: Sequence[torch.Tensor]) -> float:
    if not getattr(model, "is_quantized", False):
        return TOLERANCES.get(model.dtype, TOLERANCES[torch.bfloat16])
    # Quantised layers round their inputs, LLM.int8 differently according to what else is in the batch. So the
    # model is compared with itself, alone and beside another text.
    rounding = max(
        distance(plain_logits(model, text, text[::-1]), alone) for text, alone in zip(texts, logits, strict=True)
    )
    return min(max(TOLERANCES[torch.bfloat16], _ROUNDING_MARGIN * rounding), _WIDEST_TOLERANCE)


@torch.inference_mode()
def plain_logits(model: Model, text: tuple[int, ...], *beside: tuple[int, ...]) -> torch.Tensor:
    """`beside` are texts of the same length that share its batch."""
    ids = torch.tensor([text, *beside], device=devices(model)[0])
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True)
    logits: torch.Tensor = output.logits[0, -len(text) :].float().cpu()
    return logits


def distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Each row's error as a share of its spread, averaged. An offset common to a row changes no probability."""
    kept = (expected > -1e4).all(0)  # some models rule tokens out with a huge negative number
    logits, expected = logits.float().cpu()[:, kept], expected[:, kept]
    return float(((logits - expected).std(-1) / expected.std(-1).clamp_min(1e-6)).mean())


def _is_news(record: logging.LogRecord) -> bool:
    """bitsandbytes says that it casts its inputs to float16 at each call of each 8-bit layer."""
    return "inputs will be cast" not in str(record.msg)
