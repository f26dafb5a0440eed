"""The reference for the runners' self-checks: transformers' own logits for two short texts, and a tolerance."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from handrail.core.errors import LoadError
from handrail.core.faults import describe
from handrail.core.settings import Settings
from handrail.runners import SelfCheckError
from handrail.runners.gpu.transformers_model import Model, devices, threads_for, unwrapped, use_threads

LENGTHS = (21, 12)
_FEW_LOGITS = 16
# A runner may be off by a multiple of the model's own rounding, short of what a lost or misplaced cache entry costs.
_ROUNDING_MARGIN = 3.0
_WIDEST_TOLERANCE = 0.28
# Two short texts may show little rounding by chance. And a host may let torch multiply float32 in TensorFloat-32.
_LEAST_TOLERANCES = {torch.float32: 2e-3, torch.float16: 0.01, torch.bfloat16: 0.04}


@dataclass(frozen=True, slots=True)
class Reference:
    """Two random texts, the logits of transformers' plain forward pass for each, and how near a runner must come."""

    texts: tuple[tuple[int, ...], ...]
    logits: tuple[torch.Tensor, ...]
    tolerance: float

    @classmethod
    def of(cls, model: Model, settings: Settings, vocab_size: int, context_length: int) -> Self:
        """Run the model on the texts, and measure its rounding to set the tolerance. Raise LoadError if it fails."""
        use_threads(threads_for(model, settings))
        logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_news)
        chance = random.Random(0)
        # Low ids are common, well-trained tokens in most vocabularies, after the control tokens.
        ids = range(vocab_size // 8, vocab_size) if vocab_size < 4000 else range(1000, 4000)
        texts = tuple(tuple(chance.choices(ids, k=min(length, context_length))) for length in LENGTHS)
        try:
            logits = tuple(plain_logits(model, text) for text in texts)
            again = _rounded_otherwise(model, texts)
        except Exception as error:
            raise LoadError(f"The model's own forward pass fails: {describe(error)}") from error
        if any(rows.isnan().any() or rows.isposinf().any() for rows in (*logits, *again)):
            raise LoadError(
                f"The model's own forward pass gives logits that are not numbers in {model.dtype}. "
                "Set dtype to bfloat16 or float32; if that does not help, the weights are damaged."
            ) from FloatingPointError()  # so that a load in float16 is tried again in a wider type
        return cls(texts, logits, _tolerance(model, max(map(distance, again, logits))))

    def check(self, text: int, start: int, logits: torch.Tensor) -> float:
        """Compare `logits` with the reference's for text number `text`, from position `start` on.

        Return their `distance`, or raise SelfCheckError if it is beyond the tolerance.
        """
        error = distance(logits, self.logits[text][start : start + len(logits)], self.logits[text])
        if not error <= self.tolerance:
            raise SelfCheckError(
                f"its logits differ from transformers' own by {error:.1%} in the self-check, and rounding explains "
                f"at most {self.tolerance:.1%}"
            )
        return error


def _rounded_otherwise(model: Model, texts: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    """Return the model's logits after a change in the last bit of some of its embeddings' values.

    Every later operation then rounds differently, as it does in a runner. Each text is batched with a second one, since
    LLM.int8 rounds according to what else is in the batch.
    """
    chance = torch.Generator().manual_seed(0)

    def nudge(_: torch.nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        change = (torch.rand(output.shape, generator=chance) - 0.5) * torch.finfo(output.dtype).eps
        return (output * (1 + change.to(output.device))).to(output.dtype)

    with unwrapped(model).get_input_embeddings().register_forward_hook(nudge):
        return [plain_logits(model, text, text[::-1]) for text in texts]


def _tolerance(model: Model, rounding: float) -> float:
    # A quantised layer may have a kernel for few rows, which rounds more than the one that these texts met.
    kind = torch.bfloat16 if getattr(model, "is_quantized", False) else model.dtype
    least = _LEAST_TOLERANCES.get(kind, _LEAST_TOLERANCES[torch.bfloat16])
    return min(max(least, _ROUNDING_MARGIN * rounding), _WIDEST_TOLERANCE)


@torch.inference_mode()
def plain_logits(model: Model, text: tuple[int, ...], *beside: tuple[int, ...]) -> torch.Tensor:
    """Return the logits of `text` from one forward pass without a cache.

    The texts in `beside` have the same length, and only fill the rest of the batch.
    """
    ids = torch.tensor([text, *beside], device=devices(model)[0])
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, return_dict=True)
    logits: torch.Tensor = output.logits[0, -len(text) :].float().cpu()
    return logits


def distance(logits: torch.Tensor, expected: torch.Tensor, whole: torch.Tensor | None = None) -> float:
    """Return how far `logits` are from `expected`: each row's error as a share of its spread, averaged.

    An offset common to a row is ignored, as it changes no probability. A classifier has too few logits in a row to
    measure a spread, so the spread across the positions of `whole`, the whole text's logits, is used instead.
    """
    if expected.shape[-1] < _FEW_LOGITS:
        spread = (expected if whole is None else whole).std(0).mean().clamp_min(1e-6)
        return float((logits.float().cpu() - expected).abs().mean() / spread)
    kept = (expected > -1e4).all(0)  # some models rule tokens out with a huge negative number
    logits, expected = logits.float().cpu()[:, kept], expected[:, kept]
    return float(((logits - expected).std(-1) / expected.std(-1).clamp_min(1e-6)).mean())


def _is_news(record: logging.LogRecord) -> bool:
    """Return False for bitsandbytes' message about casting to float16, which every call of an 8-bit layer logs."""
    return "inputs will be cast" not in str(record.msg)
