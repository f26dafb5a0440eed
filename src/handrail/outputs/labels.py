"""`candidate_labels`: the engine scores each label as the end of a prompt, and the scores become one output."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from handrail.core.engine_request import EngineRequest
from handrail.core.errors import InputError
from handrail.core.output import Label, RequestOutput
from handrail.core.output_format import LabelTokens
from handrail.core.validation import brief
from handrail.outputs.processor import Listener


def spell_labels(
    labels: Sequence[str], encode: Callable[[str], Sequence[int]], eos_token_ids: Collection[int]
) -> tuple[LabelTokens, ...]:
    """Return each label's tokens.

    A label that is the start of another would always be the likelier, so it is scored with each end token after it.
    """
    spellings = [tuple(encode(label)) for label in labels]
    spelt = []
    for label, ids in zip(labels, spellings, strict=True):
        if not ids:
            raise InputError("candidate_labels", f"has {brief(label)}, which the tokenizer drops. Respell it.")
        if not any(len(other) > len(ids) and other[: len(ids)] == ids for other in spellings):
            spelt.append(LabelTokens(label, ids))
        elif eos_token_ids:
            spelt += [LabelTokens(label, (*ids, end)) for end in sorted(eos_token_ids)]
        else:
            problem = f"has {brief(label)}, which begins another label, and the model has no end token."
            raise InputError("candidate_labels", f"{problem} End each label with a line break.")
    return tuple(spelt)


def scoring_requests(request: EngineRequest, labels: Sequence[LabelTokens]) -> list[EngineRequest]:
    """Return a scoring request for each label. If the prompt's own logprobs are asked for, the first gives them too."""
    num_top_tokens = max(request.params.top_n_tokens, request.num_prompt_top_tokens)
    first, *others = (replace(request.scoring(label.ids), num_prompt_top_tokens=num_top_tokens) for label in labels)
    return [replace(first, score_start=0) if request.params.prompt_logprobs else first, *others]


class LabelRanker:
    """Collects the scores of one request's labels, and sends `listener` one output whose text is the best label."""

    def __init__(self, request: EngineRequest, labels: Sequence[LabelTokens], strip: bool, listener: Listener) -> None:
        self._request, self._labels, self._strip = request, labels, strip
        self._listener = listener
        self._outputs: dict[int, RequestOutput] = {}

    def add(self, number: int, output: RequestOutput) -> None:
        self._outputs[number] = output
        if len(self._outputs) == len(self._labels):
            unscored = next((one for one in self._outputs.values() if one.finish_reason != "length"), None)
            self._listener(replace(unscored, prefill=()) if unscored else self._ranked(output))

    def _ranked(self, last: RequestOutput) -> RequestOutput:
        request, first = self._request, self._outputs[0]
        names = [label.label for label in self._labels]
        tokens = [self._outputs[number].prefill[-len(label.ids) :] for number, label in enumerate(self._labels)]
        logprobs = [sum(token.logprob or 0 for token in own) for own in tokens]
        weights, highest = dict.fromkeys(names, 0.0), max(logprobs)
        summed = dict.fromkeys(names, -math.inf)  # a label may have several spellings
        for name, logprob in zip(names, logprobs, strict=True):
            summed[name] = float(np.logaddexp(summed[name], logprob))
            weights[name] += math.exp(logprob - highest)
        total = sum(weights.values())
        ranked = sorted(weights, key=lambda name: -weights[name])
        best, length = ranked[0], len(request.prompt_token_ids)
        return replace(
            first,
            tokens=tokens[names.index(best)],
            text=best.strip() if self._strip else best,
            labels=tuple(Label(label=name, score=weights[name] / total) for name in ranked),
            label_logprobs=tuple(summed[name] for name in ranked),
            finish_reason="eos_token",
            num_prompt_tokens=length,
            prefill=first.prefill[:length] if request.params.prompt_logprobs else (),
            seed=None,
            timing=replace(last.timing, started=first.timing.started),
        )
