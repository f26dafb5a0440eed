"""The passing of replies through `postprocess` or `postprocess_stream`. No reply text skips those hooks."""

import json
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial

from handrail.core.cancellation import Cancelled, check_cancelled
from handrail.core.errors import HandrailError
from handrail.core.output import ReplyPart, RequestOutput, Token
from handrail.outputs.processor import Listener
from handrail.protocols.hook_request import HookRequest
from handrail.service.hooks.methods import Hooks, hook_errors
from handrail.service.prepared import PreparedRequest

THREADS_FOR_ONE_CALL = 16  # so that a call for many replies cannot take every thread
_BLANK = Token(0, special=True)

# A function that starts a hook on a thread. It takes the hook's name, the work, and whether `request_timeout` applies.
Start = Callable[[str, Callable[[], RequestOutput], bool], Future[RequestOutput]]


class ReplyPostprocessor:
    """Passes the engine's outputs for one call through the hooks, and sends the results to `listener`."""

    def __init__(self, prepared: Sequence[PreparedRequest], hooks: Hooks, start: Start, listener: Listener) -> None:
        self._prepared, self._hooks, self._start, self._listener = prepared, hooks, start, listener
        self._streams: dict[int, _Stream] = {}
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, Callable[[], Future[RequestOutput]]]] = deque()
        self._running: set[Future[RequestOutput]] = set()
        self._is_cancelled = False
        self._cancel_generation: Future[Callable[[], None]] = Future()

    def set_cancel(self, cancel_generation: Callable[[], None]) -> None:
        """Store the function that cancels the requests, which exists only once the engine has accepted them."""
        self._cancel_generation.set_result(cancel_generation)

    def on_output(self, output: RequestOutput) -> None:
        """Take one output from the engine. This runs on the engine's thread, so it never blocks."""
        index, stream = output.index, self._streams.get(output.index)
        prepared = self._prepared[index]
        state = prepared.hook_state  # None only from `prepare_scoring`, with which a command measures the model
        if state is None or not self._hooks.filters_replies:
            self._send(output)
        elif stream:
            stream.outputs.put(output)
        elif output.finished:
            name = self._hook_for_whole(prepared.request.stream)
            work = partial(self._whole, name, _with_length(state.hook_request, prepared), output)
            self._enqueue(index, partial(self._start, name, work, True))
        else:
            stream = self._streams[index] = _Stream(index, self._send, self._stop_early)
            stream.outputs.put(output)
            work = partial(stream.run, partial(self._pieces, _with_length(state.hook_request, prepared)))
            self._enqueue(index, partial(self._start, "postprocess_stream", work, False))

    def cancel(self) -> None:
        """End the generation and the hooks. A generator stops at its next piece, and waiting hooks never run."""
        self._cancel_generation.result()()
        with self._lock:
            self._is_cancelled, running = True, list(self._running)
        for future in running:
            future.cancel()

    def _enqueue(self, index: int, start: Callable[[], Future[RequestOutput]]) -> None:
        self._waiting.append((index, start))
        self._start_waiting()

    def _start_waiting(self) -> None:
        while True:
            with self._lock:
                if not self._waiting or len(self._running) >= THREADS_FOR_ONE_CALL:
                    return
                index, start = self._waiting.popleft()
                future = None if self._is_cancelled else start()
                if future and not future.done():
                    self._running.add(future)
            if future and future in self._running:
                future.add_done_callback(partial(self._on_hook_done, index))
            else:
                self._end(index, future)

    def _on_hook_done(self, index: int, future: Future[RequestOutput]) -> None:
        with self._lock:
            self._running.remove(future)
        self._end(index, future)
        self._start_waiting()

    def _end(self, index: int, future: Future[RequestOutput] | None) -> None:
        if future is None or future.cancelled():
            self._send(RequestOutput(index, finish_reason="cancelled"))
        elif error := future.exception():
            failure = error if isinstance(error, HandrailError) else HandrailError(type(error).__name__)
            self._send(RequestOutput(index, finish_reason="error", error=failure))
        else:
            self._send(future.result())

    def _send(self, output: RequestOutput) -> None:
        state = self._prepared[output.index].hook_state
        self._listener(_without(state.withheld, output) if state else output)

    def _stop_early(self) -> None:
        if len(self._prepared) == 1:  # a call's requests can only be cancelled all together
            self._cancel_generation.result()()

    def _hook_for_whole(self, stream: bool) -> str:
        """Return the name of the hook for a reply that came in one output.

        If the handler defines both, a streamed request gets `postprocess_stream` and any other gets `postprocess`.
        """
        hooks = self._hooks
        streams = hooks.postprocess_stream and (stream or not hooks.postprocess)
        return "postprocess_stream" if streams else "postprocess"

    def _whole(self, name: str, request: HookRequest, output: RequestOutput) -> RequestOutput:
        """Pass a whole reply through the hook `name`, unless it failed, was cancelled or holds only tool calls."""
        has_reply = (output.tokens or output.labels) and (output.text or not output.tool_calls)
        if not has_reply or output.finish_reason == "cancelled":
            return replace(output, text="", runners_up=())
        shown = copy(request)
        shown.labels, shown.finish_reason = deepcopy(list(output.labels)), output.finish_reason
        shown.generated_tokens = len(output.tokens)
        shown.label_logprobs = dict(zip((each["label"] for each in output.labels), output.label_logprobs, strict=False))
        with hook_errors(name):
            if name == "postprocess" and self._hooks.postprocess:
                text = _as_text(self._hooks.postprocess(shown, output.text))
            else:
                text = "".join(self._pieces(shown, iter([output.text])))
        others = tuple(self._whole(name, request, other) for other in output.runners_up)
        output = replace(output, postprocessed=True, rewritten=text != output.text)
        return replace(output, text=text, stop_string="", grammar_prefix="", runners_up=others)

    def _pieces(self, request: HookRequest, pieces: Iterator[str]) -> Iterator[str]:
        assert self._hooks.postprocess_stream
        for piece in self._hooks.postprocess_stream(copy(request), pieces):
            check_cancelled()
            yield _as_text(piece)


class _Stream:
    """Passes the text of one streamed reply through the `postprocess_stream` generator."""

    def __init__(self, index: int, send: Listener, stop_early: Callable[[], None]) -> None:
        self.outputs: queue.SimpleQueue[RequestOutput] = queue.SimpleQueue()
        self._index, self._send, self._stop_early = index, send, stop_early
        # The latest output, held so that the generator's next text can be sent with it.
        self._held: RequestOutput | None = None
        self._final: RequestOutput | None = None
        self._given: list[str] = []

    def run(self, transform: Callable[[Iterator[str]], Iterator[str]]) -> RequestOutput:
        """Run `transform` over the reply's text. Send every output but the last, and return that one."""
        made = []
        try:
            with suppress(Cancelled), hook_errors("postprocess_stream"):
                for text in transform(self._texts()):
                    made.append(text)
                    self._release(text)
        except HandrailError:
            self._stop_early()
            raise
        check_cancelled()
        self._release("")
        if self._final is None:
            return replace(self._early_ending(), rewritten=True)
        return replace(self._final, text="", stop_string="", rewritten="".join(made) != "".join(self._given))

    def _texts(self) -> Iterator[str]:
        while self._final is None:
            self._release("")
            output = self.outputs.get()
            check_cancelled()
            self._held, self._final = (None, output) if output.finished else (output, None)
            if output.finish_reason in ("cancelled", "error"):
                raise Cancelled
            if output.text:
                self._given.append(output.text)
                yield output.text

    def _release(self, text: str) -> None:
        held, self._held = self._held, None
        if held or text:
            self._send(replace(held or RequestOutput(self._index), text=text))

    def _early_ending(self) -> RequestOutput:
        """Stop generating, and return the final output of a reply whose hook returned before the model had finished."""
        self._stop_early()
        while not (output := self.outputs.get()).finished:
            pass
        if output.error:
            return output
        return replace(
            output, tokens=(), text="", reasoning="", tool_calls=(), finish_reason="eos_token", stop_string=""
        )


def _with_length(request: HookRequest, prepared: PreparedRequest) -> HookRequest:
    shown = copy(request)
    shown.input_length = len(prepared.prompt_token_ids)
    return shown


def _without(withheld: frozenset[ReplyPart], output: RequestOutput) -> RequestOutput:
    """Return `output` without the withheld parts. Withheld tokens become blanks, so that usage is still counted."""
    if "tokens" in withheld:
        output = replace(output, tokens=(_BLANK,) * len(output.tokens), prefill=(), tokens_withheld=True)
    return replace(
        output,
        reasoning="" if "reasoning" in withheld else output.reasoning,
        tool_calls=() if "tool_calls" in withheld else output.tool_calls,
        labels=() if "labels" in withheld else output.labels,
        label_logprobs=() if "labels" in withheld else output.label_logprobs,
        runners_up=tuple(_without(withheld, other) for other in output.runners_up),
    )


def _as_text(value: object) -> str:
    if value is None:
        raise TypeError("it should return text, or a value that JSON can hold, and returned None")
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError as error:
        raise TypeError(f"it returned what JSON cannot hold: {error}") from None
