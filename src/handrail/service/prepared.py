"""A request after it has been checked and tokenised, and before it is submitted."""

from dataclasses import dataclass, field, replace
from typing import Self

from handrail.core.engine_request import EngineRequest
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.output import ReplyPart
from handrail.core.output_format import LabelTokens, OutputFormat, Region
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.protocols.hook_request import HookRequest


@dataclass(frozen=True, slots=True)
class HookState:
    """What a handler's hooks need in order to process one request's reply."""

    hook_request: HookRequest  # as `preprocess` left it, with anything that the hook stored on it
    withheld: frozenset[ReplyPart]  # the parts of the reply that the caller must not get


@dataclass(frozen=True)
class WorkerCall:
    """A call whose result a worker process keeps until the host drops this object: prepared requests, or a version."""

    number: int


@dataclass(frozen=True, slots=True)
class WorkerHandle:
    """Names one prepared request that a worker process keeps."""

    call: WorkerCall
    index: int


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    """All that is needed to make one reply. Submit it once, to the service that prepared it."""

    request: Request  # after any hook, and with the settings' defaults filled in
    engine_request: EngineRequest
    version: ModelVersion  # the model or adapter that answers, whose settings also shape the reply
    prompt_text: str = ""  # as the model sees it
    echo: str = ""  # what `return_full_text` puts before the new text
    output_format: OutputFormat = field(default_factory=OutputFormat)
    label_tokens: tuple[LabelTokens, ...] = ()  # each is scored by a sequence of its own
    chat_regions: tuple[Region, ...] = ()  # as `Service.chat_regions`, for this version's template
    hook_state: HookState | None = None  # set by HookedService; without it, no hook sees the reply
    # Set by RemoteService. The worker then runs its own `engine_request`, of which the one here is a partial copy.
    worker_handle: WorkerHandle | None = None

    @property
    def identity(self) -> Identity:
        return self.version.identity

    @property
    def params(self) -> SamplingParams:
        return self.engine_request.params

    @property
    def prompt_token_ids(self) -> tuple[int, ...]:
        return self.engine_request.prompt_token_ids

    @property
    def num_sequences(self) -> int:
        """Return how many sequences the engine runs for this reply."""
        return len(self.label_tokens) or self.params.best_of

    def with_stream(self, stream: bool) -> Self:
        """Return a copy that gives an output for each token if `stream` is true, and otherwise one in all."""
        return replace(self, request=replace(self.request, stream=stream))

    def with_nothing_withheld(self) -> Self:
        """Return a copy whose reply keeps every part, for the operator's own commands. Hooks still process its text."""
        return replace(self, hook_state=self.hook_state and replace(self.hook_state, withheld=frozenset()))
