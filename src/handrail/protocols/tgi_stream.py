"""TGI's stream: an event for each token, the last of them with the whole text. The handler's route streams so too."""

from collections.abc import Callable

from handrail.core.errors import InputError
from handrail.core.output import RequestOutput
from handrail.core.sampling import SamplingParams
from handrail.protocols.details import token_json
from handrail.protocols.exchange import Json


class TokenStream:
    """A token's `text` is what it adds to the reply, so the texts join up to `final(completion)` in any client."""

    def __init__(self, asked: SamplingParams, final: Callable[[RequestOutput], str]) -> None:
        if asked.best_of > 1:
            raise InputError("best_of", "cannot be streamed, as the best is known only at the end. Remove it.")
        if asked.decoder_input_details:
            raise InputError("decoder_input_details", "cannot be streamed. Remove it.")
        self._details = asked.details
        self._final = final
        self._events = 0
        self._characters = 0

    def __call__(self, delta: RequestOutput, whole: RequestOutput | None) -> list[Json]:
        if not delta.tokens:
            return []
        return [self._closing(delta, whole) if whole else self._event(delta, delta.text)]

    def _event(self, delta: RequestOutput, text: str) -> Json:
        self._events += 1
        self._characters += len(text)
        # Clients skip special tokens, so an end token that releases held text must not be called one.
        token = token_json(delta.tokens[0]) | {"text": text, "special": delta.tokens[0].special and not text}
        top = {"top_tokens": [token_json(other) for other in delta.tokens[0].top]} if delta.tokens[0].top else {}
        return {"index": self._events, "token": token, **top, "generated_text": None, "details": None}

    def _closing(self, delta: RequestOutput, completion: RequestOutput) -> Json:
        text = self._final(completion)
        details = {
            "finish_reason": completion.finish_reason,
            "generated_tokens": len(completion.tokens),
            "seed": completion.seed,
            "input_length": completion.num_prompt_tokens,
        }
        ending = {"generated_text": completion.echo + text, "details": details if self._details else None}
        return self._event(delta, text[self._characters :]) | ending
