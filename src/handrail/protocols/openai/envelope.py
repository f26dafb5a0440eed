"""What surrounds the choices of a reply, whole or in chunks."""

from collections.abc import Sequence

from handrail.core.output import RequestOutput, Token
from handrail.core.version import VERSION
from handrail.protocols.exchange import Context, Json, Stream
from handrail.protocols.openai.fields import Common

END_OF_STREAM = "[DONE]"


class Envelope:
    def __init__(self, context: Context, common: Common, prefix: str) -> None:
        self._common = common
        self._head = {
            "id": f"{prefix}-{context.id}",
            "created": context.created,
            "model": context.model,
            "system_fingerprint": f"handrail-{VERSION}",
        }

    def whole(self, kind: str, choices: list[Json], completions: Sequence[RequestOutput]) -> Json:
        return {"object": kind, **self._head, "choices": choices, "usage": self._usage(completions)}

    def stream(self, kind: str, count: int, choices: Stream) -> Stream | None:
        """A chunk for each choice that `choices` gives, and the ending after the last of `count` queries."""
        head = {"object": kind, **self._head} | ({"usage": None} if self._common.include_usage else {})
        finished: dict[int, RequestOutput] = {}

        def chunks(output: RequestOutput, whole: RequestOutput | None) -> list[Json | str]:
            found: list[Json | str] = [head | {"choices": [choice]} for choice in choices(output, whole)]
            if whole:
                finished[output.index] = whole
            if len(finished) < count:
                return found
            if self._common.include_usage:
                found.append(self.whole(kind, [], [finished[index] for index in range(count)]))
            return [*found, END_OF_STREAM]

        return chunks if self._common.stream else None

    def _usage(self, completions: Sequence[RequestOutput]) -> Json:
        prompts = completions[:: self._common.n]  # a prompt counts once, however many choices it has
        read = sum(completion.num_prompt_tokens for completion in prompts)
        written = sum(len(one.tokens) for completion in completions for one in (completion, *completion.runners_up))
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(completion.num_cached_tokens for completion in prompts)},
        }


def finish_reason(completion: RequestOutput) -> str:
    if completion.finish_reason == "length":
        return "length"
    return "tool_calls" if completion.tool_calls else "stop"


def token_name(token: Token) -> str:
    """Parts of characters would all read U+FFFD, and so could not be told apart."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
