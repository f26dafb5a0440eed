"""Measures the loss on some training replies, after training's prompts and after those that callers get."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from handrail.check.training.rows import Example
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.service.interface import Service

MAX_ROWS = 16
MAX_TOKENS = 4096  # in all the rows together, beyond the first
MAX_REPLY_TOKENS = 256

Ids = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class ScoredRow:
    """The token ids of one reply, and of the two prompts that it is scored after."""

    trained_prompt: Ids
    served_prompt: Ids
    reply: Ids


def rows_to_score(
    examples: Sequence[Example], served: Sequence[Ids], eos_token_ids: frozenset[int], context_length: int
) -> list[ScoredRow]:
    """Choose rows from all over the sample. `served` has each example's prompt as callers get it, or no ids."""
    rows: list[ScoredRow] = []
    total = 0
    for example, prompt in list(zip(examples, served, strict=True))[:: max(1, len(examples) // MAX_ROWS)][:MAX_ROWS]:
        start = example.reply_start
        if example.ids[: len(prompt)] == prompt:
            start = max(start, len(prompt))
        rest = example.ids[start : start + MAX_REPLY_TOKENS]
        reply = rest[: next((at + 1 for at, token in enumerate(rest) if token in eos_token_ids), None)]
        length = max(start, len(prompt)) + len(reply)
        if start and prompt and reply and length < context_length and not example.has_images:
            if rows and (total := total + length) > MAX_TOKENS:
                break
            rows.append(ScoredRow(example.ids[:start], prompt, reply))
    return rows


def mean_loss(service: Service, pairs: Sequence[tuple[Ids, Ids]], adapter_id: str | None = None) -> float:
    """Return the mean cross-entropy over the tokens of the replies. Each pair is a prompt and its reply."""
    logprobs: list[float] = []
    for prompt, reply in pairs:
        params = SamplingParams().replace(max_new_tokens=0)
        [prepared] = service.prepare([Request(TokenIds(prompt), params, free_text=True, adapter_id=adapter_id)])
        scoring = replace(prepared, engine_request=prepared.engine_request.scoring(reply))
        with closing(service.outputs([scoring])) as outputs:
            logprobs += [token.logprob or 0.0 for output in outputs for token in output.prefill[1:]]
    return -sum(logprobs) / len(logprobs)
