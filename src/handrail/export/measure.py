"""Measures what an export's rounding changed, by running the served model and then the written weights in Handrail."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.output import Token
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.sampling import MAX_TOP_TOKENS, SamplingParams
from handrail.core.settings import GenerationSettings, Settings
from handrail.export.samples import Sample
from handrail.service.assembly import start

MAX_REPLY_TOKENS = 48
_MAX_PROMPT_TOKENS = 8192  # in all the samples together, beyond the first
_RESET = (
    *GenerationSettings.model_fields,
    "fixed",
    "clamp",
    "dtype",
    "draft_model",
    "max_input_tokens",
    "max_top_tokens",
)
_TINY = 1e-9


@dataclass(frozen=True, slots=True)
class Difference:
    """How the written weights differ from the served model, along the served model's greedy replies."""

    replies: int
    same_replies: int
    tokens: int
    same_tokens: int  # the positions at which both have the same likeliest token
    kl: float  # the mean for a token, in nats

    def __str__(self) -> str:
        return (
            f"{self.same_replies} of {self.replies} greedy replies stay the same, and the likeliest token does at "
            f"{self.same_tokens:,} of {self.tokens:,} positions. KL from the served model is {self.kl:.2g} a token."
        )


def measure(whole: Checkpoint, adapter_id: str | None, written: Checkpoint, samples: Sequence[Sample]) -> Difference:
    """Load one model after the other, so that only one is in memory. Raise LoadError if they do not fit."""
    prompts, total = [samples[0].ids], 0
    prompts += [each.ids for each in samples[1:] if (total := total + len(each.ids)) <= _MAX_PROMPT_TOKENS]
    named = {
        name: replace(it, settings=_plain(it.settings)) for name, it in whole.adapters.items() if name == adapter_id
    }
    settings = _plain(whole.settings)
    params = SamplingParams().replace(max_new_tokens=MAX_REPLY_TOKENS, top_n_tokens=MAX_TOP_TOKENS, details=True)
    with closing(start(replace(whole, settings=settings, adapters=named, draft=None, tower=None))) as service:
        replies = [
            reply.tokens
            for reply in service.generate([Request(TokenIds(ids), params, adapter_id=adapter_id) for ids in prompts])
        ]
    with closing(start(replace(written, settings=settings, adapters={}, draft=None, tower=None))) as service:
        scoring = []
        for prepared, reply in zip(service.prepare([Request(TokenIds(ids)) for ids in prompts]), replies, strict=True):
            request = prepared.engine_request.scoring(tuple(token.id for token in reply))
            scoring.append(replace(prepared, engine_request=replace(request, num_prompt_top_tokens=MAX_TOP_TOKENS)))
        with closing(service.outputs(scoring)) as outputs:
            scored = [output.prefill[1:] for output in sorted(outputs, key=lambda output: output.index)]
    pairs = [list(zip(reply, scores, strict=True)) for reply, scores in zip(replies, scored, strict=True)]
    same = [[ours.id == theirs.top[0].id for ours, theirs in reply] for reply in pairs]
    divergences = [_kl(ours, theirs) for reply in pairs for ours, theirs in reply]
    count = len(divergences)
    return Difference(len(pairs), sum(map(all, same)), count, sum(map(sum, same)), sum(divergences) / count)


def _plain(settings: Settings) -> Settings:
    """Return settings under which only the weights decide a reply, and nothing rounds them further."""
    defaults = {name: Settings.model_fields[name].default for name in _RESET}
    return settings.model_copy(update=defaults | {"quantize": "none", "max_inputs": 256, "images": False})


def _kl(ours: Token, theirs: Token) -> float:
    """Return the KL divergence over the tokens that both list as likely, with all other tokens counted as one."""
    other = {token.id: math.exp(token.logprob or 0.0) for token in theirs.top}
    pairs = [(math.exp(token.logprob or 0.0), other[token.id]) for token in ours.top if token.id in other]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    # The terms q - p add up to zero. They keep each term positive, so that float32's rounding cannot outweigh it.
    return sum(p * math.log(p / q) + q - p for p, q in ((max(p, _TINY), max(q, _TINY)) for p, q in pairs))
