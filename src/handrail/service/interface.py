"""The interface of a loaded model, which the handler, the server and the commands use.

`LocalService` runs the model in this process and `RemoteService` runs it in a worker process. `HookedService` wraps
either of them in the hooks of a user's handler.
"""

import queue
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

from handrail.core.cancellation import check_cancelled
from handrail.core.classifier import Classifier
from handrail.core.identity import Identity
from handrail.core.json_values import Json
from handrail.core.model_version import ModelVersion
from handrail.core.output import RequestOutput
from handrail.core.output_format import Region
from handrail.core.request import Request
from handrail.core.rollout import Rollout, Routing, VersionSource
from handrail.core.settings import Settings
from handrail.engine.engine import EngineStatus
from handrail.outputs.processor import Listener
from handrail.prompts.privacy import VisiblePrompt
from handrail.prompts.tokenizer import TokenOffset
from handrail.service.prepared import PreparedRequest


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The facts about a loaded model that never change while it is served. A named adapter's prompts may differ."""

    name: str  # the name under which it answers when a request names no adapter
    revision: str | None
    runner: str
    plan: Mapping[str, Any]  # how it was loaded, as JSON
    vocab_size: int
    eos_token_ids: frozenset[int]
    eos_token_id: int | None  # the tokenizer's own
    context_length: int  # the model's own, or less if the KV cache is smaller
    max_input_tokens: int
    has_chat_template: bool
    takes_images: bool
    classifier: Classifier | None


@dataclass(frozen=True, slots=True)
class CustomCall:
    """A handler's overridden `__call__`, to which the handler's routes pass their payloads."""

    run: Callable[[Mapping[str, Any]], Any]  # calls it and waits for the reply, for a command
    start: Callable[[Mapping[str, Any]], Future[Any]]  # calls it on a thread of its own, for a server
    open_routes: tuple[str, ...]  # patterns of the routes that stay open although they skip `__call__`
    is_running: Callable[[], bool]  # whether the code that asks was itself called by it, through `run` or `start`


@dataclass(frozen=True, slots=True)
class Preprocessed:
    """One call's requests after the `preprocess` hook, with functions that continue without running the hook again."""

    requests: Sequence[Request]
    prepare: Callable[[], list[PreparedRequest]]
    tokenize: Callable[[], VisiblePrompt]  # for a call that has one request


class Service(Protocol):
    """One loaded model. Any thread may call any method."""

    settings: Settings  # the server's and the served model's; a named adapter's are in `find_version`
    info: ModelInfo
    custom: CustomCall | None
    hook_names: frozenset[str]  # the hooks that the handler defines, such as "preprocess"
    redact_capture: Callable[[Json], Json | None] | None = None  # the handler's hook for a server's captures

    # Answering requests.

    def start_preprocess(self, requests: Sequence[Request]) -> Future[Preprocessed] | None:
        """Start the `preprocess` hook on a thread of its own, or return None if there is no such hook.

        A server awaits this so that none of its threads waits for a user's code. Other callers need not use it,
        because `prepare` and `tokenize` run the hook themselves.
        """

    def check_fixed(self, request: Request) -> None:
        """Raise InputError if the request changes a setting that `fixed` names. `prepare` and `tokenize` do so too."""

    def prepare(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        """Check and tokenise one call's requests, and return one prepared request per reply.

        Raise InputError if bad.
        """

    def prepare_scoring(
        self, prepared: PreparedRequest, reply: str, eos_token_id: int | None
    ) -> PreparedRequest | None:
        """Prepare a request for the logprobs of `reply` as the answer to a prepared prompt, whose cache it shares.

        The logprobs are in its output's `prefill`, after the first token. They include that of the token which ends
        the reply: the chat template's, or else `eos_token_id`. No hook sees the output, so this is only for the
        operator's own commands. Returns None if the reply has no tokens or the model cannot read them all.
        """

    def submit(self, prepared: Sequence[PreparedRequest], listener: Listener) -> Callable[[], None]:
        """Queue the requests and return at once, or raise OverloadedError or ClosedError and queue none.

        `listener` gets each request's outputs in order, on another thread, and must not block. The function that is
        returned cancels the unfinished requests, which then end with the reason "cancelled".
        """

    def outputs(self, prepared: Sequence[PreparedRequest]) -> Generator[RequestOutput, None, None]:
        """Submit the requests and yield each output.

        Raise the first failure, and cancel the rest on it or on `close`.
        """
        outputs: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()
        cancel = self.submit(prepared, outputs.put)
        try:
            unfinished = len(prepared)
            while unfinished:
                check_cancelled()
                try:
                    output = outputs.get(timeout=0.1)
                except queue.Empty:
                    continue
                if output.error:
                    raise output.error
                unfinished -= output.finished
                yield output
        finally:
            cancel()

    def generate(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """Prepare requests that are not streamed, and return their replies in order."""
        with closing(self.outputs(self.prepare(requests))) as outputs:
            return sorted(outputs, key=lambda output: output.index)

    # Text and tokens.

    def tokenize(self, request: Request) -> VisiblePrompt:
        """Make a request's prompt as `prepare` would, except that it may be too long and no image is encoded."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the tokens, special tokens included."""

    def token_offsets(self, text: str, ids: tuple[int, ...]) -> tuple[TokenOffset, ...]:
        """Return each token with the bytes of `text` that it stands for."""

    def chat_regions(self) -> tuple[Region, ...]:
        """Return the regions that mark what is not the answer in a chat reply, such as the served model's thoughts."""

    # Names and their versions.

    def list_models(self) -> list[Identity]:
        """Return the live version of the model itself, and then that of each named adapter."""

    def find_version(
        self, adapter_id: str | None = None, model: str | None = None, routing: Routing = "live"
    ) -> ModelVersion:
        """Return the version, with its settings, that now answers a request with these names, or raise InputError.

        Put it in the request's `version`, so that the request is answered by the version whose settings parsed it.
        """

    def load_adapter(self, name: str, path: str, on_hub: bool = False) -> Identity:
        """Serve a folder or a Hub id under `name`, in place of all its versions, or raise and change nothing.

        With `on_hub`, `path` is never taken for a folder.
        """

    def unload_adapter(self, name: str) -> Identity:
        """Stop serving an adapter. The requests that were prepared with it still finish."""

    def list_rollouts(self) -> list[Rollout[VersionSource]]:
        """Return all the versions of each name, in the order of `list_models`, without waiting."""

    def load_candidate(self, name: str, path: str, on_hub: bool, share: float, shadow: bool) -> Rollout[VersionSource]:
        """Load an adapter beside the live version of `name`, which may be the model's own, or raise and change nothing.

        It replaces any earlier candidate, and gets `share` as in `promote`. Under a new name, it is live at once.
        """

    def promote(self, name: str, share: float) -> Rollout[VersionSource]:
        """Let the candidate answer this share of the name's requests. With a share of 1, it becomes live."""

    def roll_back(self, name: str) -> Rollout[VersionSource]:
        """Drop the candidate, or if there is none, make the previous version live again. This reads no file."""

    def restore_rollout(self, saved: Rollout[VersionSource]) -> None:
        """Load a name's versions as an earlier process listed them.

        If a version's files are gone or have changed, raise LoadError for the live one, and drop any other.
        """

    # Operating the service.

    def engine_status(self) -> EngineStatus:
        """Return the engine's counters without waiting. A worker's may be a tenth of a second old."""

    def check_health(self) -> None:
        """Raise ClosedError if the service can answer no more requests."""

    def probe(self) -> bool:
        """Generate one token from a trivial prompt, and return whether that worked. It raises as `submit` does."""

    def expect_grammars(self) -> None:
        """Prepare the vocabulary for grammars now. Otherwise the first grammar does, and pauses every stream."""

    def close(self) -> None:
        """Free the model and its threads. Unfinished requests fail."""
