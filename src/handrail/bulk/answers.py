"""Answers many rows at once and yields them in order. A reply depends only on its row, the model and the settings."""

import hashlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from handrail.bulk import openai_batch
from handrail.bulk.row_requests import requests_for
from handrail.core.cancellation import check_cancelled, run_cancellable
from handrail.core.credential import REQUEST_ID
from handrail.core.errors import ClosedError, EngineError, HandrailError, HookError, InputError, OverloadedError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput, ToolCall
from handrail.core.request import Request
from handrail.data.rows import REPLY, TOOL_CALLS, Row, optional_keys
from handrail.protocols.handler import to_reply, unlisted
from handrail.protocols.messages import parse_arguments
from handrail.service.prepared import PreparedRequest

if TYPE_CHECKING:
    from handrail.service.interface import Service

T = TypeVar("T")
Answered = tuple[Row, Json]

# Both limits are multiplied by `max_batch_size`.
_MAX_SUBMITTED = 2  # the most sequences that are under way at once
_MAX_BUFFERED = 32  # the most rows that are kept, most of them finished and waiting behind a slow one
_CANCEL_SECONDS = 0.1  # how long a cancellation may go unnoticed
_IMAGES_PAUSE = 0.05  # seconds before a row is prepared again, if other rows' images left no memory for its own


def row_seed(seed: int, number: int, index: int) -> int:
    """Return the seed of a row's `index`th input.

    The formula must never change, or a resumed job would sample differently.
    """
    return int.from_bytes(hashlib.sha256(f"{seed} {number} {index}".encode()).digest()[:8]) >> 11


def request_id(row: Row) -> str:
    """Return the id that hooks see for a row, which is the same when a job resumes."""
    return f"req_{row.number}"


class RowProcessor:
    """Decides what is submitted for a row, and what is recorded of its outputs.

    This base class records the reply that the handler would give. `eval` overrides it to measure the loss too.
    """

    def requests(self, service: "Service", row: Row, prepared: list[PreparedRequest]) -> list[PreparedRequest]:
        return prepared

    def reply(
        self, service: "Service", row: Row, requests: list[PreparedRequest], outputs: list[RequestOutput]
    ) -> Json:
        if row.url:
            return openai_batch.to_reply(service, row, requests, outputs)
        replies = [_handler_reply(*pair) for pair in zip(requests, outputs, strict=True)]
        return {"replies": replies} if "replies" in optional_keys(row.payload) else _as_columns(replies[0])

    def custom_reply(self, service: "Service", row: Row, reply: Any) -> Json:
        """Return what is recorded of a reply from a handler's overridden `__call__`."""
        return _as_columns(reply)


AS_HANDLER = RowProcessor()


@dataclass(slots=True)
class _Slot:
    """A row's place in the order of the output."""

    row: Row
    sequences: int = 0  # how many of the row's sequences are in the engine
    cancel: Callable[[], object] | None = None
    reply: Json | None = None

    def finish(self, reply: Json) -> Self:
        """Store the reply, and drop the payload and images, which are large and may wait long behind a slow row."""
        self.row, self.reply, self.cancel = Row(self.row.number, self.row.own, {}), reply, None
        return self


# A function that the job's own thread calls to record one result of a row. It returns the row's reply once that is
# complete.
_Update = Callable[[], Json | None]
_Post = Callable[[_Update], None]


def answer(
    service: "Service", rows: Iterable[Row], seed: int, processor: RowProcessor = AS_HANDLER
) -> Generator[Answered, None, None]:
    """Yield each row with its reply, in order. Closing the generator cancels the unfinished rows.

    Several of these generators may run on one service at once.
    """
    size, remaining = service.settings.max_batch_size, iter(rows)
    slots: deque[_Slot] = deque()
    inbox: queue.SimpleQueue[tuple[_Slot, _Update]] = queue.SimpleQueue()
    threads = ThreadPoolExecutor(size, "handrail-row")  # it starts none unless there is a `__call__` or `preprocess`

    def start(slot: _Slot) -> _Slot:
        row = slot.row

        def post(update: _Update) -> None:
            inbox.put((slot, update))

        if row.fault:
            return slot.finish({"error": row.fault})
        if service.custom and not row.url:
            return _start_on_thread(threads, partial(_call, service, row, seed, processor), lambda it: it, slot, post)
        prepare, submit = partial(_prepare, service, row, seed), partial(_submit, service, processor, slot, post)
        if "preprocess" in service.hook_names:  # it may wait for a database, so many rows run it at once
            return _start_on_thread(threads, partial(_retry_on_overload, prepare, _IMAGES_PAUSE), submit, slot, post)
        return slot if (refusal := submit(prepare())) is None else slot.finish(refusal)

    try:
        # The loop must not open this block. Python 3.11 would raise a KeyboardInterrupt at `continue` outside it.
        submitted, postponed = 0, None
        while True:
            check_cancelled()
            while slots and (reply := slots[0].reply) is not None:
                yield slots.popleft().row, reply
            room = submitted < _MAX_SUBMITTED * size and len(slots) < _MAX_BUFFERED * size
            if room and inbox.empty() and (row := postponed or next(remaining, None)):
                slots.append(slot := _Slot(row))  # before it starts, so that an interrupt cancels this row too
                try:
                    start(slot)
                except OverloadedError:  # the images of unfinished rows fill their share of memory
                    postponed = slots.pop().row
                    time.sleep(_IMAGES_PAUSE)
                    continue
                postponed = None
                submitted += slot.sequences
            elif slots:
                try:
                    slot, update = inbox.get(timeout=_CANCEL_SECONDS)
                except queue.Empty:
                    continue
                submitted -= slot.sequences
                if (reply := update()) is None:
                    submitted += slot.sequences  # which changes when the update submits the row
                else:
                    slot.finish(reply)
                del update  # it holds the row's images, whose memory a postponed row may be waiting for
            else:
                return
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for slot in slots:
            if slot.cancel:
                slot.cancel()
        threads.shutdown()


def check_not_in_call(service: "Service") -> None:
    """Refuse to answer rows from inside the handler's own `__call__`, to which each row would go again without end."""
    if service.custom and service.custom.is_running():
        raise HookError(
            "The handler's __call__ uses map or evaluate, which pass every row to that same __call__. "
            'Inside it, use super().__call__({"inputs": prompts}).'
        )


def _prepare(service: "Service", row: Row, seed: int) -> list[PreparedRequest] | HandrailError:
    """Return a row's prepared requests, or the error with which it is refused. OverloadedError is raised."""
    token = REQUEST_ID.set(request_id(row))
    try:
        requests = enumerate(requests_for(service, row))
        return service.prepare([_seeded(request, row_seed(seed, row.number, index)) for index, request in requests])
    except OverloadedError:
        raise
    except HandrailError as error:
        return error
    finally:
        REQUEST_ID.reset(token)


def _submit(
    service: "Service", processor: RowProcessor, slot: _Slot, post: _Post, result: list[PreparedRequest] | HandrailError
) -> Json | None:
    """Submit a row's requests, which are the `result` of `_prepare`. If the row is refused, return its reply."""
    row, endings = slot.row, dict[int, RequestOutput]()
    if isinstance(result, HandrailError):
        return _failure(service, row, result)
    try:
        prepared = processor.requests(service, row, result)
    except HandrailError as error:
        return _failure(service, row, error)

    def add(ending: RequestOutput) -> Json | None:
        endings[ending.index] = ending
        if len(endings) < len(prepared):
            return None
        try:
            return processor.reply(service, row, prepared, [endings[index] for index in sorted(endings)])
        except HandrailError as error:
            return _failure(service, row, error)

    slot.sequences = sum(each.num_sequences for each in prepared)
    slot.cancel = _retry_on_overload(partial(service.submit, prepared, lambda ending: post(partial(add, ending))))
    return None


def _start_on_thread(
    threads: ThreadPoolExecutor, work: Callable[[], T], then: Callable[[T], Json | None], slot: _Slot, post: _Post
) -> _Slot:
    """Start `work`, which runs a handler's own code for a row and meanwhile counts as one sequence.

    The job's own thread passes its result to `then`, which returns the row's reply if that is complete.
    """
    cancelled = threading.Event()
    slot.sequences, slot.cancel = 1, cancelled.set
    future = threads.submit(run_cancellable, work, cancelled)
    future.add_done_callback(lambda done: post(lambda: then(done.result())))
    return slot


def _call(service: "Service", row: Row, seed: int, processor: RowProcessor) -> Json:
    assert service.custom
    REQUEST_ID.set(request_id(row))  # this thread answers only rows
    payload, parameters = row.payload | (row.tool_options or {}), row.payload.get("parameters") or {}
    if isinstance(parameters, Mapping) and "seed" not in payload:
        payload = payload | {"parameters": {"seed": row_seed(seed, row.number, 0), **parameters}}
    while True:
        check_cancelled()
        try:
            return processor.custom_reply(service, row, unlisted(service.custom.run(payload)))
        except OverloadedError:
            time.sleep(0.005)
        except HandrailError as error:
            return _failure(service, row, error)


def _as_columns(reply: Any) -> Json:
    """Return a reply as the row's output columns: a dict's own keys, or else the whole reply under `reply`.

    A dict with an empty `error` also goes under `reply`, because that key would mark the row as failed.
    """
    return reply if isinstance(reply, dict) and reply.get("error", True) else {REPLY: reply}


def _seeded(request: Request, seed: int) -> Request:
    if "seed" in request.params.given:
        return request
    # Under OpenAI's convention a seed asks for sampling, which the job's own seed must not. The handler's is otherwise
    # the same for one reply.
    if request.convention == "openai" and request.n == request.params.best_of == 1:
        request = replace(request, convention="handler")
    return replace(request, params=request.params.replace(seed=seed))


def _retry_on_overload(submit: Callable[[], T], pause: float = 0.005) -> T:
    """Call `submit` until it no longer raises OverloadedError, and return its result.

    The queue drains by itself, and `Service.prepare` has checked that one row's sequences fit in it.
    """
    while True:
        try:
            return submit()
        except OverloadedError:
            check_cancelled()
            time.sleep(pause)


def _handler_reply(request: PreparedRequest, output: RequestOutput) -> Any:
    if output.error:
        raise output.error
    settings = request.version.settings
    calls = {TOOL_CALLS: [_tool_call(call) for call in output.tool_calls]} if output.tool_calls else {}
    if calls and settings.reply_format == "json":
        return calls
    reply = to_reply(request.params, output, settings)
    if settings.reply_format != "json":
        reply.get("details", {}).pop("cached_tokens", None)  # it depends on where the job was resumed
    return reply | calls if calls else reply


def _tool_call(call: ToolCall) -> Json:
    """Return a call as data sets have it. Its id is left out, because it is random."""
    return {"type": "function", "function": {"name": call.name, "arguments": parse_arguments(call.arguments)}}


def _failure(service: "Service", row: Row, error: HandrailError) -> Json:
    """Return a row's error for the output, or raise if the engine now fails on any prompt, as after a CUDA fault.

    Raising keeps such rows out of the output, because a resumed job never retries a row whose error was written.
    """
    if isinstance(error, ClosedError):
        raise error
    if not isinstance(error, InputError) and not _retry_on_overload(service.probe):
        fix = "Load the model again. For a batch job, run the same command to resume."
        raise EngineError(f"{error}\nThe engine now fails on any prompt. {fix}")
    return openai_batch.to_error_reply(error) if row.url else {"error": str(error)}
