"""The service that wraps another in a user's hooks. Every route and command uses the wrapper, so none skips a hook."""

import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, get_args

from handrail.core.cancellation import check_cancelled
from handrail.core.credential import CREDENTIAL, REQUEST_ID
from handrail.core.errors import InputError
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.output import ReplyPart
from handrail.core.output_format import Region
from handrail.core.request import Request
from handrail.core.rollout import Rollout, Routing, VersionSource
from handrail.engine.engine import EngineStatus
from handrail.media.budget import ImageBudget
from handrail.outputs.processor import Listener
from handrail.prompts.privacy import VisiblePrompt
from handrail.prompts.tokenizer import TokenOffset
from handrail.protocols.base import end_user
from handrail.service.hooks.methods import Hooks, hook_errors
from handrail.service.hooks.preprocess import preprocess
from handrail.service.hooks.replies import ReplyPostprocessor
from handrail.service.hooks.threads import HookThreads, result_of
from handrail.service.interface import CustomCall, Preprocessed, Service
from handrail.service.prepared import HookState, PreparedRequest
from handrail.service.routing import VERSION_CHOICE, VersionChoice, named_user

T = TypeVar("T")

MIN_THREADS = 256
_HUNG_SECONDS = 10.0
_UNSEEN = (
    "is not available, as {} would not pass through this handler's postprocess. Remove it, or ask the handler's "
    'owner to add "{}" to its `unfiltered`.'
)

# An event that `submit` sets once the `__call__` running on this thread has asked the model for a reply.
_has_generated: ContextVar[threading.Event | None] = ContextVar("has_generated", default=None)
# The service whose handler's `__call__` is running on this thread.
_caller: ContextVar["HookedService | None"] = ContextVar("caller", default=None)


class HookedService(Service):
    """Runs a handler's hooks around `inner`, which may be in another process. The hooks' objects stay in this one.

    The functions that stop its threads are added to `cleanup`. They refer to no hook, so the handler can still be
    garbage-collected.
    """

    def __init__(self, inner: Service, hooks: Hooks, cleanup: ExitStack) -> None:
        self._inner, self._hooks = inner, hooks
        self.settings, self.info, self.hook_names = inner.settings, inner.info, hooks.names
        custom = CustomCall(self._call_and_wait, self._start_call, hooks.open_routes, lambda: _caller.get() is self)
        self.custom = custom if hooks.custom else None
        self.redact_capture = hooks.redact_capture
        self._has_server_calls = False
        settings = inner.settings
        limit = max(MIN_THREADS, 4 * settings.max_batch_size)
        self._threads = HookThreads(limit, min(_HUNG_SECONDS, settings.request_timeout))
        # A `__call__` waits for the model and for the hooks, so it must not take the threads that those need.
        self._call_threads = HookThreads(limit, settings.request_timeout, partial(_is_busy, inner))
        cleanup.callback(self._threads.close)
        cleanup.callback(self._call_threads.close)
        self._images = ImageBudget()

    def start_preprocess(self, requests: Sequence[Request]) -> Future[Preprocessed] | None:
        if self._hooks.preprocess is None:
            return None
        self._inner.check_health()  # after a fork, the threads are gone too
        return self._start("preprocess", partial(self._preprocess_all, requests), True)

    def check_fixed(self, request: Request) -> None:
        self._inner.check_fixed(request)

    def prepare(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        return self._wait_for_preprocess(requests).prepare()

    def prepare_scoring(
        self, prepared: PreparedRequest, reply: str, eos_token_id: int | None
    ) -> PreparedRequest | None:
        return self._inner.prepare_scoring(prepared, reply, eos_token_id)

    def submit(self, prepared: Sequence[PreparedRequest], listener: Listener) -> Callable[[], None]:
        """Submit the requests, with their replies passing through the hooks. Hook threads may call `listener` too."""
        if has_generated := _has_generated.get():
            has_generated.set()
        if choice := VERSION_CHOICE.get():
            choice.note_answering(each.identity for each in prepared)
        if not (self._hooks.filters_replies or any(each.hook_state and each.hook_state.withheld for each in prepared)):
            return self._inner.submit(prepared, listener)
        replies = ReplyPostprocessor(prepared, self._hooks, self._start, listener)
        if self._hooks.postprocess and not self._hooks.postprocess_stream:
            prepared = [each.with_stream(False) for each in prepared]
        replies.set_cancel(self._inner.submit(prepared, replies.on_output))
        return replies.cancel

    def tokenize(self, request: Request) -> VisiblePrompt:
        return self._wait_for_preprocess([request]).tokenize()

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(ids)

    def token_offsets(self, text: str, ids: tuple[int, ...]) -> tuple[TokenOffset, ...]:
        return self._inner.token_offsets(text, ids)

    def chat_regions(self) -> tuple[Region, ...]:
        return self._inner.chat_regions()

    def list_models(self) -> list[Identity]:
        return self._inner.list_models()

    def find_version(
        self, adapter_id: str | None = None, model: str | None = None, routing: Routing = "live"
    ) -> ModelVersion:
        return self._inner.find_version(adapter_id, model, routing)

    def load_adapter(self, name: str, path: str, on_hub: bool = False) -> Identity:
        return self._inner.load_adapter(name, path, on_hub)

    def unload_adapter(self, name: str) -> Identity:
        return self._inner.unload_adapter(name)

    def list_rollouts(self) -> list[Rollout[VersionSource]]:
        return self._inner.list_rollouts()

    def load_candidate(self, name: str, path: str, on_hub: bool, share: float, shadow: bool) -> Rollout[VersionSource]:
        return self._inner.load_candidate(name, path, on_hub, share, shadow)

    def promote(self, name: str, share: float) -> Rollout[VersionSource]:
        return self._inner.promote(name, share)

    def roll_back(self, name: str) -> Rollout[VersionSource]:
        return self._inner.roll_back(name)

    def restore_rollout(self, saved: Rollout[VersionSource]) -> None:
        self._inner.restore_rollout(saved)

    def engine_status(self) -> EngineStatus:
        return self._inner.engine_status()

    def probe(self) -> bool:
        return self._inner.probe()

    def expect_grammars(self) -> None:
        self._inner.expect_grammars()

    def check_health(self) -> None:
        self._inner.check_health()
        self._threads.check_health()
        self._call_threads.check_health()

    def close(self) -> None:
        self._hooks.close()

    def _start(self, name: str, work: Callable[[], T], is_timed: bool) -> Future[T]:
        timeout = self.settings.request_timeout if is_timed else None
        return self._threads.submit(name, partial(self._images.run, work), timeout)

    def _start_call(self, payload: Mapping[str, Any]) -> Future[Any]:
        self._has_server_calls = True
        return self._call_threads.submit("__call__", partial(self._call, payload))

    def _call_and_wait(self, payload: Mapping[str, Any]) -> Any:
        """Run `__call__` within `request_timeout`, not counting the time in which the model is working."""
        work = partial(self._call, payload)
        return result_of(self._call_threads.submit("__call__", work, self.settings.request_timeout))

    def _call(self, payload: Mapping[str, Any]) -> Any:
        """Run the handler's `__call__` on `payload`, in this thread's own context.

        The handler may build a new payload, so the caller's user and cache salt are kept in `CREDENTIAL`, and its
        place in the traffic in `VERSION_CHOICE`.
        """
        assert self._hooks.custom
        parameters = payload.get("parameters")
        salt = parameters.get("cache_salt") if isinstance(parameters, Mapping) else None
        CREDENTIAL.set(CREDENTIAL.get() + end_user(payload.get("user"), payload.get("cache_salt"), salt))
        VERSION_CHOICE.set((VERSION_CHOICE.get() or VersionChoice()).for_user(named_user(payload)))
        _caller.set(self)
        _has_generated.set(has_generated := threading.Event())
        with hook_errors("__call__", "payload", has_generated.is_set):
            return self._hooks.custom(payload)

    def _wait_for_preprocess(self, requests: Sequence[Request]) -> Preprocessed:
        started = self.start_preprocess(requests)
        return result_of(started) if started else self._preprocess_all(requests)

    def _preprocess_all(self, sent: Sequence[Request]) -> Preprocessed:
        id = REQUEST_ID.get() or secrets.token_hex(8)
        requests, states = zip(*(self._preprocess(each, id) for each in sent), strict=True)
        return Preprocessed(
            requests, partial(self._prepare, requests, states), partial(self._inner.tokenize, requests[0])
        )

    def _prepare(self, requests: Sequence[Request], states: Sequence[HookState]) -> list[PreparedRequest]:
        if self._has_server_calls:
            # If `__call__` submits from a thread of its own, the caller's credential is lost. A random one keeps that
            # prompt from being shared in the cache.
            unknown = secrets.token_hex(16)
            requests = [replace(request, credential=request.credential or unknown) for request in requests]
        pairs = list(zip(requests, states, strict=True))
        for request, state in pairs:
            _check_withheld(request, state.withheld)
        prepared = self._inner.prepare(requests)
        for_replies = (state for request, state in pairs for _ in range(request.n))
        return [replace(each, hook_state=state) for each, state in zip(prepared, for_replies, strict=True)]

    def _preprocess(self, sent: Request, id: str) -> tuple[Request, HookState]:
        """Let `preprocess` change a request, and work out which parts of its reply the caller must not get."""
        check_cancelled()
        request, shown = preprocess(self._inner, self._hooks, sent, id)
        assert request.version
        allowed = self._hooks.unfiltered | ({"labels"} if "labels" in request.version.settings.reply_keys else set())
        withheld: frozenset[ReplyPart] = frozenset(get_args(ReplyPart) if self._hooks.filters_replies else ()) - allowed
        if sent.params.shows_tokens and not request.params.shows_tokens:  # the hook has taken `details` out
            withheld |= {"tokens"}
        return request, HookState(shown, withheld)


def _is_busy(service: Service) -> bool:
    now = service.engine_status().scheduler_stats
    return bool(now.running or now.waiting)


def _check_withheld(request: Request, withheld: frozenset[ReplyPart]) -> None:
    """Refuse a request for a part of the reply that would be withheld."""
    params = request.params
    if "tokens" in withheld and params.shows_tokens:
        asked = (name for name in ("decoder_input_details", "top_n_tokens", "details") if getattr(params, name))
        field = "logprobs" if request.convention == "openai" else next(asked)
        raise InputError(field, _UNSEEN.format("the reply's tokens", "tokens"))
    if "tool_calls" in withheld and request.offers_tools:
        raise InputError("tools", _UNSEEN.format("a call", "tool_calls"))
