"""Rows through the engine: many at once, answered in order, and by nothing but the row, the model and the settings."""

import hashlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from handrail.core.cancellation import check_cancelled, run_cancellable
from handrail.core.errors import ClosedError, EngineError, HandrailError, InputError, OverloadedError
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.request import Request
from handrail.data.rows import REPLY, Row, optional_keys
from handrail.protocols.classification import protocol_for
from handrail.protocols.handler import HandlerRequest, parse_payload, to_reply, unlisted
from handrail.service.prepared import PreparedRequest

if TYPE_CHECKING:
    from handrail.service.interface import Service

T = TypeVar("T")
Answered = tuple[Row, Json]

# In batches: the sequences handed to the engine, and the rows that may be finished behind a slow one.
_SUBMITTED, _HELD = 2, 32


def row_seed(seed: int, number: int, index: int) -> int:
    """Part of the stored format: a job that an older release began must go on with the same draws."""
    return int.from_bytes(hashlib.sha256(f"{seed} {number} {index}".encode()).digest()[:8]) >> 11


class Wording:
    """What is asked of the engine for a row, and how its reply is worded. This one does as the handler does."""

    def requests(self, service: "Service", row: Row, prepared: list[PreparedRequest]) -> list[PreparedRequest]:
        return prepared

    def reply(
        self, service: "Service", row: Row, requests: list[PreparedRequest], outputs: list[RequestOutput]
    ) -> Json:
        replies = [_worded(service, *pair) for pair in zip(requests, outputs, strict=True)]
        return {"replies": replies} if "replies" in optional_keys(row.payload) else _spread(replies[0])

    def custom_reply(self, service: "Service", row: Row, reply: Any) -> Json:
        return _spread(reply)


AS_HANDLER = Wording()


@dataclass(slots=True)
class _Slot:
    row: Row
    prepared: list[PreparedRequest] = field(default_factory=list)
    cancel: Callable[[], None] | None = None
    endings: dict[int, RequestOutput] = field(default_factory=dict)
    reply: Json | None = None

    @property
    def sequences(self) -> int:
        return sum(one.num_sequences for one in self.prepared)

    def finish(self, reply: Json) -> Self:
        """It may wait long behind a slow row, and its tokens and pictures outweigh the reply many times."""
        self.row, self.reply = _emptied(self.row), reply
        self.prepared, self.cancel, self.endings = [], None, {}
        return self


def answer(
    service: "Service", rows: Iterable[Row], seed: int, wording: Wording = AS_HANDLER
) -> Generator[Answered, None, None]:
    """Several may run on one service at once. Closing the generator cancels what is unfinished."""
    if service.custom:
        yield from _answer_by_calls(service, rows, seed, wording)
        return
    size, remaining = service.settings.max_batch_size, iter(rows)
    slots: deque[_Slot] = deque()
    inbox: queue.SimpleQueue[tuple[_Slot, RequestOutput]] = queue.SimpleQueue()
    submitted, postponed = 0, None

    def hear(slot: _Slot, output: RequestOutput) -> None:
        inbox.put((slot, output))

    try:
        while True:
            while slots and (reply := slots[0].reply) is not None:
                yield slots.popleft().row, reply
            room = submitted < _SUBMITTED * size and len(slots) < _HELD * size
            if room and inbox.empty() and (row := postponed or next(remaining, None)):
                try:
                    slots.append(slot := _prepare(service, row, seed, wording))
                except OverloadedError:  # the pictures of unfinished rows fill their share of memory
                    postponed = row
                    time.sleep(0.05)
                    continue
                postponed = None
                if slot.prepared:
                    slot.cancel = _when_there_is_room(partial(service.submit, slot.prepared, partial(hear, slot)))
                    submitted += slot.sequences
            elif slots:
                slot, ending = inbox.get()
                slot.endings[ending.index] = ending
                if len(slot.endings) == len(slot.prepared):
                    submitted -= slot.sequences
                    slot.finish(_reply(service, slot, wording))
            else:
                return
    finally:
        for slot in slots:
            if slot.cancel:
                slot.cancel()


def _emptied(row: Row) -> Row:
    return replace(row, payload={}, pictures=())


def _answer_by_calls(
    service: "Service", rows: Iterable[Row], seed: int, wording: Wording
) -> Generator[Answered, None, None]:
    """A handler's own `__call__` blocks, so it takes a thread for each row of a batch."""
    size, cancelled = service.settings.max_batch_size, threading.Event()
    calls: deque[tuple[Row, Future[Json]]] = deque()
    pool = ThreadPoolExecutor(size, "handrail-custom")
    room = threading.Semaphore(_SUBMITTED * size)
    try:
        for row in rows:
            room.acquire()
            call = pool.submit(run_cancellable, partial(_call, service, row, seed, wording), cancelled)
            call.add_done_callback(lambda _: room.release())
            calls.append((_emptied(row), call))
            while calls and (calls[0][1].done() or len(calls) >= _HELD * size):
                yield calls[0][0], calls.popleft()[1].result()
        yield from ((row, call.result()) for row, call in calls)
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def _call(service: "Service", row: Row, seed: int, wording: Wording) -> Json:
    assert service.custom
    if row.fault:
        return {"error": row.fault}
    payload, parameters = row.payload, row.payload.get("parameters") or {}
    if isinstance(parameters, Mapping) and "seed" not in payload:
        payload = payload | {"parameters": {"seed": row_seed(seed, row.number, 0), **parameters}}
    while True:
        check_cancelled()
        try:
            return wording.custom_reply(service, row, unlisted(service.custom.run(payload)))
        except OverloadedError:
            time.sleep(0.005)
        except HandrailError as error:
            return _failure(service, error)


def _spread(reply: Any) -> Json:
    """An object's keys become the row's, unless its `error` would pass for a failure when it is none."""
    return reply if isinstance(reply, dict) and reply.get("error", True) else {REPLY: reply}


def _prepare(service: "Service", row: Row, seed: int, wording: Wording) -> _Slot:
    if row.fault:
        return _Slot(row).finish({"error": row.fault})
    try:
        queries = parse_payload(row.payload, service.settings, protocol_for(HandlerRequest, service.info.classifier))
        seeded = [_seeded(query, row_seed(seed, row.number, index)) for index, query in enumerate(queries)]
        return _Slot(row, wording.requests(service, row, service.prepare(seeded)))
    except OverloadedError:
        raise
    except HandrailError as error:
        return _Slot(row).finish(_failure(service, error))


def _seeded(query: Request, seed: int) -> Request:
    if "seed" in query.params.given:
        return query
    return replace(query, params=query.params.replace(seed=seed))


def _when_there_is_room(submit: Callable[[], T]) -> T:
    """Try again while the queue is full. It empties by itself, and `prepare` has checked that a row fits it."""
    while True:
        try:
            return submit()
        except OverloadedError:
            time.sleep(0.005)


def _reply(service: "Service", slot: _Slot, wording: Wording) -> Json:
    try:
        return wording.reply(service, slot.row, slot.prepared, [slot.endings[at] for at in sorted(slot.endings)])
    except HandrailError as error:
        return _failure(service, error)


def _worded(service: "Service", query: PreparedRequest, completion: RequestOutput) -> Any:
    if completion.error:
        raise completion.error
    reply = to_reply(query.params, completion, service.settings)
    if service.settings.reply_format != "json":
        reply.get("details", {}).pop("cached_tokens", None)  # it depends on where the job was resumed
    return reply


def _failure(service: "Service", error: HandrailError) -> Json:
    """An error that is written stays. So if the engine fails on any prompt, as after a CUDA fault, stop instead."""
    if isinstance(error, ClosedError):
        raise error
    if not isinstance(error, InputError) and not _when_there_is_room(service.probe):
        raise EngineError(f"{error}\nThe engine now fails on any prompt. Run the same command to resume.")
    return {"error": str(error)}
