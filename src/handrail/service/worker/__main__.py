"""The worker's side: loads a service, and does with it what the host asks."""

import inspect
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

from handrail.core.cancellation import Cancelled, run_cancellable
from handrail.core.errors import HandrailError, InputError, LoadError
from handrail.core.identity import Identity
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.service.worker.channel import Channel, EngineStatus, Held, Preparation

if TYPE_CHECKING:
    from handrail.service.local import Service

_STATUS_SECONDS = 0.1
_PLAIN = (str, int, float, type(None), tuple, frozenset, Mapping, Settings, Identity)

logger = logging.getLogger("handrail.service.worker")


class Worker:
    _service: "Service"

    def __init__(self, channel: Channel, host: int) -> None:
        self._channel = channel
        self._host = host
        self._cancels: dict[int, Callable[[], None]] = {}
        self._prepared: dict[int, list[Request]] = {}

    def run(self) -> None:
        """Never returns: the host kills the worker, or the worker sees that the host is gone."""
        messages = self._channel.receive()
        threading.Thread(target=self._listen, name="handrail-listener", daemon=True).start()
        for _, call, data in messages:
            self._answer(call, partial(self._load, *pickle.loads(data)))
        sent = None
        while True:
            time.sleep(_STATUS_SECONDS)
            if hasattr(self, "_service") and (status := self._status()) != sent:
                self._channel.send("status", value=(sent := status))

    def _load(self, path: str, arguments: Mapping[str, Any], log_level: int) -> Any:
        """Returns the service's plain attributes, and the names of its methods and of its parts' methods."""
        logs = logging.getLogger("handrail")
        logs.setLevel(log_level)
        logs.addHandler(_HostLog(self._channel))
        logs.propagate = False
        try:
            from handrail.service.assembly import load_service

            self._service = load_service(path, arguments)
        except HandrailError:
            raise
        except Exception as error:
            logger.exception("The worker failed to start.")
            cause = error.__cause__ or error  # transformers wraps whatever fails one of its imports
            raise LoadError(f"The newer libraries fail on this host. {type(cause).__name__}: {cause}") from None
        values = {name: value for name, value in vars(self._service).items() if isinstance(value, _PLAIN)}
        parts = {name: _methods(part) for name, part in vars(self._service).items() if name not in values}
        self._channel.send("status", value=self._status())
        return values, _methods(self._service), parts

    def _status(self) -> EngineStatus:
        engine, identities = self._service.engine, self._service.adapters.identities()
        return EngineStatus(
            engine.healthy, engine.capabilities, replace(engine.stats), engine.scheduler_stats, identities
        )

    def _listen(self) -> None:
        """A fork of the host can hold its end of the connection open, so the parent is watched too."""
        try:
            while os.getppid() == self._host:
                if not self._channel.connection.poll(1):
                    continue
                if not (messages := self._channel.receive()):
                    break
                for kind, call, data in messages:
                    if kind == "call":
                        self._start_call(call, data)
                    elif kind == "submit":
                        self._answer(call, partial(self._submit, call, data))
                    else:
                        self._cancels.pop(call, lambda: None)()
                        self._prepared.pop(call, None)
        finally:
            os._exit(1)

    def _start_call(self, call: int, data: bytes) -> None:
        cancelled = threading.Event()
        self._cancels[call] = cancelled.set
        work = partial(run_cancellable, partial(self._call, call, data), cancelled)
        threading.Thread(target=self._answer, args=(call, work), name="handrail-call", daemon=True).start()

    def _call(self, call: int, data: bytes) -> Any:
        try:
            method, arguments, keywords = pickle.loads(data)
        except Exception as error:  # such as an object of a class that the user's handler.py defines
            raise InputError("payload", f"should hold only JSON's types. {error}") from None
        result = attrgetter(method)(self._service)(*arguments, **keywords)
        if method.startswith("adapters."):  # ahead of the result, so that the caller then sees the change
            self._channel.send("status", value=self._status())
        return self._hold(call, result) if method == "prepare" else result

    def _hold(self, call: int, prepared: list[Request]) -> tuple[Preparation, list[Request]]:
        self._prepared[call] = prepared
        if call not in self._cancels:  # released meanwhile
            self._prepared.pop(call, None)
        preparation = Preparation(call)
        return preparation, [_for_host(one, Held(preparation, index)) for index, one in enumerate(prepared)]

    def _submit(self, call: int, data: bytes) -> None:
        prepared = list(map(self._from_host, pickle.loads(data)))
        self._cancels[call] = self._service.submit(prepared, partial(self._channel.send, "output", call))

    def _from_host(self, request: Request) -> Request:
        if not isinstance(held := cast(object, request.constraint), Held):
            return request
        own = self._prepared[held.prepared_by.call][held.index]
        return replace(request, constraint=own.constraint, adapter=own.adapter, image_spans=own.image_spans)

    def _answer(self, call: int, work: Callable[[], Any]) -> None:
        try:
            with suppress(Cancelled):
                self._channel.send("result", call, work())
        except HandrailError as error:
            self._channel.send("error", call, error)
        except Exception as error:  # of a class that the host's libraries may lack
            logger.exception("A call failed in the worker.")
            self._channel.send("error", call, RuntimeError(f"{type(error).__name__}: {error}"))


class _HostLog(QueueHandler):
    """The host's logging decides how a record is shown."""

    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send("log", value=record)


def _for_host(request: Request, held: Any) -> Request:
    adapter = request.adapter and replace(request.adapter, weights=None, vision=None)
    return replace(request, constraint=held, adapter=adapter, image_spans=())


def _methods(value: object) -> list[str]:
    return [name for name, _ in inspect.getmembers(type(value), inspect.isfunction) if not name.startswith("_")]


if __name__ == "__main__":
    Worker(Channel(Connection(int(sys.argv[1]))), host=int(sys.argv[2])).run()
