"""A service with a user's own code around it. Every route and command is given this one, so none can skip a hook."""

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
from handrail.core.credential import CREDENTIAL
from handrail.core.errors import InputError
from handrail.core.output import ReplyPart
from handrail.core.request import Request
from handrail.media.budget import ImageBudget, count_images
from handrail.outputs.processor import Listener
from handrail.prompts.images import images_in
from handrail.prompts.privacy import VisiblePrompt
from handrail.protocols.base import end_user
from handrail.protocols.hook_request import HookRequest, copied, to_hook_request, with_changes
from handrail.service.hooks.methods import Hooks, hook_errors
from handrail.service.hooks.replies import Replies
from handrail.service.hooks.threads import HookThreads, result_of
from handrail.service.local import Service

T = TypeVar("T")

MIN_THREADS = 256
_HUNG_SECONDS = 10.0
_UNSEEN = (
    "is not available, as {} would not pass through this handler's postprocess. Remove it, or ask the handler's "
    'owner to add "{}" to its `unfiltered`.'
)

# Set by the `__call__` that runs on this thread, once it has asked the model.
_has_generated: ContextVar[threading.Event | None] = ContextVar("has_generated", default=None)


class HookedService(Service):
    """All that it does not define is the inner service's, which may be in another process.

    `cleanup` is given what stops its threads. That holds no hook, and so does not keep the handler alive.
    """

    def __init__(self, inner: Service, hooks: Hooks, cleanup: ExitStack) -> None:
        self._inner, self._hooks = inner, hooks
        self.custom = self._call_and_wait if hooks.custom else None
        self._has_server_calls = False
        self.open_routes = hooks.open_routes
        settings = inner.settings
        limit = max(MIN_THREADS, 4 * settings.max_batch_size)
        self._threads = HookThreads(limit, min(_HUNG_SECONDS, settings.request_timeout))
        # A `__call__` waits for the model and for the hooks, so it must not take the threads that those need.
        self._call_threads = HookThreads(limit, settings.request_timeout, partial(_is_busy, inner))
        cleanup.callback(self._threads.close)
        cleanup.callback(self._call_threads.close)
        self._images = ImageBudget()
        allowed = hooks.unfiltered | ({"labels"} if "labels" in settings.reply_keys else set())
        parts = get_args(ReplyPart) if hooks.filters_replies else ()
        self._withheld: frozenset[ReplyPart] = frozenset(parts) - allowed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def start_preprocess(self, requests: Sequence[Request]) -> Future[list[Request]] | None:
        if self._hooks.preprocess is None:
            return None
        self._inner.check_health()  # after a fork, the threads are gone too
        return self._start("preprocess", lambda: list(map(self._preprocess, requests)), True)

    def start_call(self, payload: Mapping[str, Any]) -> Future[Any]:
        self._has_server_calls = True
        return self._call_threads.submit("__call__", partial(self._call, payload))

    def prepare(self, requests: Sequence[Request]) -> list[Request]:
        """What the hooks see stays in this process: they may have put anything on it."""
        requests = self._preprocessed(requests)
        if self._has_server_calls:
            # A `__call__` that asks from a thread of its own has lost its caller, so it shares its prompt with nobody.
            unknown = secrets.token_hex(16)
            requests = [replace(request, credential=request.credential or unknown) for request in requests]
        for request in requests:
            _check_withheld(request)
        prepared = self._inner.prepare([replace(request, hook_request=None) for request in requests])
        seen = (request.hook_request for request in requests for _ in range(request.n))
        return [replace(request, hook_request=shown) for request, shown in zip(prepared, seen, strict=True)]

    def tokenize(self, request: Request) -> VisiblePrompt:
        [request] = self._preprocessed([request])
        return self._inner.tokenize(replace(request, hook_request=None))

    def submit(self, prepared: Sequence[Request], listener: Listener) -> Callable[[], None]:
        """`listener` may also be called from the hooks' threads, in order for each request."""
        if has_generated := _has_generated.get():
            has_generated.set()
        bare = [replace(request, hook_request=None) for request in prepared]
        if not (self._hooks.filters_replies or any(request.withheld for request in prepared)):
            return self._inner.submit(bare, listener)
        if self._hooks.postprocess and not self._hooks.postprocess_stream:
            bare = [replace(request, stream=False) for request in bare]
        replies = Replies(prepared, self._hooks, self._start, listener)
        replies.follow(self._inner.submit(bare, replies.hear))
        return replies.cancel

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

    def _call_and_wait(self, payload: Mapping[str, Any]) -> Any:
        """For a command, which has no deadline of its own. Time in which the model is working does not count."""
        work = partial(self._call, payload)
        return result_of(self._call_threads.submit("__call__", work, self.settings.request_timeout))

    def _call(self, payload: Mapping[str, Any]) -> Any:
        """Runs in a context of its own. The class may build a new payload, so the caller's names go round it."""
        assert self._hooks.custom
        parameters = payload.get("parameters")
        salt = parameters.get("cache_salt") if isinstance(parameters, Mapping) else None
        CREDENTIAL.set(CREDENTIAL.get() + end_user(payload.get("user"), payload.get("cache_salt"), salt))
        _has_generated.set(has_generated := threading.Event())
        with hook_errors("__call__", "payload", has_generated.is_set):
            return self._hooks.custom(payload)

    def _preprocessed(self, requests: Sequence[Request]) -> list[Request]:
        if all(request.preprocessed for request in requests):
            return list(requests)
        started = self.start_preprocess(requests)
        return result_of(started) if started else list(map(self._preprocess, requests))

    def _preprocess(self, sent: Request) -> Request:
        check_cancelled()
        if self.settings.fixed:
            self._inner.check_fixed(sent)
        if not sent.adapter_id and any(each.name == sent.model for each in self.adapters.identities()[1:]):
            sent = replace(sent, adapter_id=sent.model, model=None)  # a hook need look in only one place
        request = sent
        shown = before = to_hook_request(sent, self._inner.prompter.own_text, self.settings)
        if self._hooks.preprocess:
            with hook_errors("preprocess", sent.field, lambda: False):
                shown = self._hooks.preprocess(given := copied(before)) or given
                if not isinstance(shown, HookRequest):
                    raise TypeError(f"it should return the request, and returned a {type(shown).__name__}")
                request = with_changes(sent, before, shown, self.settings)
            count_images(image.source for image in images_in(request.prompt))
        withheld = self._withheld
        if sent.params.shows_tokens and not request.params.shows_tokens:  # the hook has taken `details` out
            withheld |= {"tokens"}
        sent_prompt = None if request.prompt == sent.prompt else sent.prompt
        return replace(request, preprocessed=True, sent_prompt=sent_prompt, withheld=withheld, hook_request=shown)


def _is_busy(service: Service) -> bool:
    now = service.engine.scheduler_stats
    return bool(now.running or now.waiting)


def _check_withheld(request: Request) -> None:
    """Refuse a request for a part of the reply that would be withheld."""
    params = request.params
    if "tokens" in request.withheld and params.shows_tokens:
        asked = (name for name in ("decoder_input_details", "top_n_tokens", "details") if getattr(params, name))
        field = "logprobs" if request.convention == "openai" else next(asked)
        raise InputError(field, _UNSEEN.format("the reply's tokens", "tokens"))
    if "tool_calls" in request.withheld and request.offers_tools:
        raise InputError("tools", _UNSEEN.format("a call", "tool_calls"))
