"""A service with a user's own code around it. Every door is given this one, so none can go round the hooks."""

import json
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from handrail.core.cancellation import Cancelled, check_cancelled
from handrail.core.errors import HandrailError, HookError, InputError
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.core.validation import brief
from handrail.outputs.processor import Listener
from handrail.prompts.truncation import TokenizedPrompt
from handrail.protocols.hook_request import HookRequest, copied, to_hook_request, with_changes
from handrail.service import CustomCall, Service

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Hooks:
    """Methods of a subclass of EndpointHandler, or None for those that it does not define."""

    close: Callable[[], None]
    custom: CustomCall | None = None
    preprocess: Callable[[HookRequest], HookRequest | None] | None = None
    postprocess: Callable[[HookRequest, str], Any] | None = None
    postprocess_stream: Callable[[HookRequest, Iterator[str]], Iterable[str]] | None = None


class HookedService(Service):
    """All that it does not define is the inner service's, which may be in another process."""

    def __init__(self, inner: Service, hooks: Hooks) -> None:
        self._inner, self._hooks = inner, hooks
        self.custom = hooks.custom and partial(_call_custom, hooks.custom)
        # A stream holds a thread while it runs, and as many again are left for whole replies.
        self._pool = ThreadPoolExecutor(2 * inner.settings.max_batch_size, "handrail-hook")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def preprocess(self, request: Request) -> Request:
        check_cancelled()
        if not request.adapter_id and any(each.name == request.model for each in self.adapters.identities()[1:]):
            request = replace(request, adapter_id=request.model, model=None)  # a hook need look in only one place
        before = to_hook_request(request, self._inner.prompter.echo, self.settings)
        if self._hooks.preprocess is None:
            return replace(request, hook_request=before)
        with _as_hook("preprocess", request.field):
            given = copied(before)
            after = self._hooks.preprocess(given) or given
            if not isinstance(after, HookRequest):
                raise TypeError(f"it should return the request, and returned {brief(after)}")
            return replace(with_changes(request, before, after, self.settings), hook_request=after)

    def prepare(self, requests: Sequence[Request]) -> list[Request]:
        """What the hooks see stays in this process: they may have put anything on it."""
        requests = list(map(self.preprocess, requests))
        prepared = self._inner.prepare([replace(request, hook_request=None) for request in requests])
        seen = (request.hook_request for request in requests for _ in range(request.n))
        return [replace(request, hook_request=shown) for request, shown in zip(prepared, seen, strict=True)]

    def tokenize(self, request: Request, limit: int, truncate: bool) -> TokenizedPrompt:
        return self._inner.tokenize(replace(request, hook_request=None), limit, truncate)

    def submit(self, prepared: Sequence[Request], listener: Listener) -> Callable[[], None]:
        """`listener` may also be called from the hooks' threads, in order for each request."""
        hooks, submitted = self._hooks, threading.Event()
        bare = [replace(request, hook_request=None) for request in prepared]
        if not (hooks.postprocess or hooks.postprocess_stream):
            return self._inner.submit(bare, listener)
        if not hooks.postprocess_stream:
            bare = [replace(request, stream=False) for request in bare]
        streams: dict[int, _Stream] = {}

        def stop_early() -> None:
            if len(prepared) == 1:  # requests are only cancelled together
                submitted.wait()
                cancel()

        def hear(output: RequestOutput) -> None:
            request, stream = prepared[output.index], streams.get(output.index)
            if stream is None and output.finished:
                self._pool.submit(lambda: listener(self._whole(request, output)))
                return
            if stream is None:
                stream = streams[output.index] = _Stream(output.index, listener, stop_early)
                self._pool.submit(stream.run, partial(self._pieces, request.hook_request), request.field)
            stream.outputs.put(output)

        cancel = self._inner.submit(bare, hear)
        submitted.set()
        return cancel

    def expect_grammars(self) -> None:
        self._inner.expect_grammars()

    def check_health(self) -> None:
        self._inner.check_health()

    def close(self) -> None:
        self._hooks.close()

    def _whole(self, request: Request, output: RequestOutput) -> RequestOutput:
        """Where there is no reply, as after a failure, or only calls of tools, there is nothing to process."""
        is_reply = (
            (output.tokens or output.labels)
            and output.finish_reason != "cancelled"
            and (output.text or not output.tool_calls)
        )
        if request.hook_request is None or not is_reply:
            return output
        shown = copy(request.hook_request)
        shown.labels, shown.finish_reason = deepcopy(list(output.labels)), output.finish_reason
        postprocess = None if request.stream and self._hooks.postprocess_stream else self._hooks.postprocess
        try:
            with _as_hook("postprocess" if postprocess else "postprocess_stream", request.field):
                if postprocess:
                    text = _as_text(postprocess(shown, output.text))
                else:
                    text = "".join(self._pieces(shown, iter([output.text])))
        except HandrailError as error:
            return RequestOutput(output.index, finish_reason="error", error=error)
        others = tuple(self._whole(request, other) for other in output.runners_up)
        return next((other for other in others if other.error), replace(output, text=text, runners_up=others))

    def _pieces(self, shown: HookRequest, pieces: Iterator[str]) -> Iterator[str]:
        assert self._hooks.postprocess_stream
        return map(_as_text, self._hooks.postprocess_stream(copy(shown), pieces))


class _Stream:
    """Passes the text of one streamed reply through a generator. The rest of each output goes on as it is."""

    def __init__(self, index: int, listener: Listener, stop_early: Callable[[], None]) -> None:
        self.outputs: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()
        self._index, self._listener, self._stop_early = index, listener, stop_early
        self._held: RequestOutput | None = None  # the latest, in case the generator gives text for it
        self._final: RequestOutput | None = None

    def run(self, transform: Callable[[Iterator[str]], Iterator[str]], field: str) -> None:
        try:
            with suppress(Cancelled), _as_hook("postprocess_stream", field):
                for text in transform(self._texts()):
                    self._send(text)
        except HandrailError as error:
            self._stop_early()
            self._listener(RequestOutput(self._index, finish_reason="error", error=error))
        else:
            self._send("")
            self._listener(replace(self._final, text="") if self._final else self._early_ending())

    def _texts(self) -> Iterator[str]:
        while self._final is None:
            self._send("")
            output = self.outputs.get()
            self._held, self._final = (None, output) if output.finished else (output, None)
            if output.finish_reason in ("cancelled", "error"):
                raise Cancelled
            if output.text:
                yield output.text

    def _send(self, text: str) -> None:
        held, self._held = self._held, None
        if held or text:
            self._listener(replace(held or RequestOutput(self._index), text=text))

    def _early_ending(self) -> RequestOutput:
        """The generator has returned, so the reply is complete."""
        self._stop_early()
        while not (output := self.outputs.get()).finished:
            pass
        if output.error:
            return output
        return replace(
            output, tokens=(), text="", reasoning="", tool_calls=(), finish_reason="eos_token", stop_string=""
        )


@contextmanager
def _as_hook(name: str, field: str) -> Iterator[None]:
    try:
        yield
    except HandrailError:
        raise
    except ValueError as error:  # how a handler says that the input is bad
        raise InputError(field, str(error)) from error
    except (Exception, SystemExit) as error:  # nobody foresaw it, so its text is the operator's to read
        logger.exception("The handler's %s failed.", name)
        raise HookError(f"The handler's {name} failed with {type(error).__name__}. The log has the rest.") from error


def _call_custom(custom: CustomCall, payload: Mapping[str, Any]) -> Any:
    with _as_hook("__call__", "payload"):
        return custom(payload)


def _as_text(value: object) -> str:
    if value is None:
        raise TypeError("it should return text, or a value that JSON can hold, and returned None")
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError as error:  # no fault of the caller's
        raise TypeError(f"it returned what JSON cannot hold: {error}") from None
