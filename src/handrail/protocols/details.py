"""TGI's `details` object, which the handler's replies carry too."""

from typing import Any

from handrail.core.output import RequestOutput, Token


def token_json(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def details_json(completion: RequestOutput) -> dict[str, Any]:
    details: dict[str, Any] = {
        "finish_reason": completion.finish_reason,
        "generated_tokens": len(completion.tokens),
        "seed": completion.seed,
        "prefill": [{"id": token.id, "text": token.text, "logprob": token.logprob} for token in completion.prefill],
        "tokens": [token_json(token) for token in completion.tokens],
    }
    if any(token.top for token in completion.tokens):
        details["top_tokens"] = [[token_json(other) for other in token.top] for token in completion.tokens]
    if completion.runners_up:
        details["best_of_sequences"] = [
            {"generated_text": other.text, **details_json(other)} for other in completion.runners_up
        ]
    return details
