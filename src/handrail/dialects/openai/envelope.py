"""What surrounds the choices of a reply, whole or in chunks."""

from collections.abc import Sequence

from handrail.core.events import Completion, Delta, Done, TextToken
from handrail.core.version import VERSION
from handrail.dialects.exchange import Context, Json, Stream
from handrail.dialects.openai.fields import Common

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

    def whole(self, kind: str, choices: list[Json], completions: Sequence[Completion]) -> Json:
        return {"object": kind, **self._head, "choices": choices, "usage": self._usage(completions)}

    def stream(self, kind: str, count: int, choices: Stream) -> Stream | None:
        """A chunk for each choice that `choices` gives, and the ending after the last of `count` queries."""
        head = {"object": kind, **self._head} | ({"usage": None} if self._common.include_usage else {})
        finished: dict[int, Completion] = {}

        def chunks(event: Delta | Done) -> list[Json | str]:
            found: list[Json | str] = [head | {"choices": [choice]} for choice in choices(event)]
            if isinstance(event, Done):
                finished[event.index] = event.completion
            if len(finished) < count:
                return found
            if self._common.include_usage:
                found.append(self.whole(kind, [], [finished[index] for index in range(count)]))
            return [*found, END_OF_STREAM]

        return chunks if self._common.stream else None

    def _usage(self, completions: Sequence[Completion]) -> Json:
        prompts = completions[:: self._common.n]  # a prompt counts once, however many choices it has
        read = sum(completion.prompt_tokens for completion in prompts)
        written = sum(len(one.tokens) for completion in completions for one in (completion, *completion.runners_up))
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(completion.cached_tokens for completion in prompts)},
        }


def finish_reason(completion: Completion) -> str:
    if completion.finish_reason == "length":
        return "length"
    return "tool_calls" if completion.tool_calls else "stop"


def token_name(token: TextToken) -> str:
    """Parts of characters would all read U+FFFD, and so could not be told apart."""
    try:
        return token.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
