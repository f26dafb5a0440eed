"""The worker process, which loads a `LocalService` and runs the host's calls on it."""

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
from typing import TYPE_CHECKING, Any

from handrail.core.cancellation import Cancelled, run_cancellable
from handrail.core.errors import HandrailError, InputError, LoadError
from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.service.prepared import PreparedRequest, WorkerCall, WorkerHandle
from handrail.service.worker.channel import Channel, Kind, WorkerStatus

if TYPE_CHECKING:  # these import the newer libraries, whose failure `_load` must report
    from handrail.service.interface import ModelInfo
    from handrail.service.local import LocalService

_STATUS_SECONDS = 0.1

logger = logging.getLogger("handrail.service.worker")


class ServiceWorker:
    def __init__(self, channel: Channel, host: int) -> None:
        self._channel = channel
        self._host = host
        self._service: LocalService | None = None
        self._cancels: dict[int, Callable[[], None]] = {}
        self._kept_results: dict[int, Any] = {}  # the prepared requests or the version of each call
        self._sent_status: WorkerStatus | None = None
        self._status_lock = threading.Lock()  # so that an older status is never sent after a newer one

    def run(self) -> None:
        """Load the service and answer the host, until the host kills this process or is gone. It never returns."""
        messages = self._channel.receive()
        threading.Thread(target=self._listen, name="handrail-listener", daemon=True).start()
        for _, call, data in messages:
            self._answer(call, partial(self._load, *pickle.loads(data)))
        while True:
            time.sleep(_STATUS_SECONDS)
            self._send_status()

    def _load(self, path: str, arguments: Mapping[str, Any], log_level: int) -> "tuple[Settings, ModelInfo]":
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
        self._send_status()
        return self._service.settings, self._service.info

    def _send_status(self) -> None:
        """Send the host a `WorkerStatus` if it has changed."""
        if self._service is None:
            return
        with self._status_lock:
            status = WorkerStatus(self._service.engine_status(), self._service.list_rollouts())
            if status != self._sent_status:
                self._channel.send("status", value=status)
                self._sent_status = status

    def _listen(self) -> None:
        """Act on the host's messages, and exit once the host is gone.

        A fork of the host can keep the connection open, so the parent's process id is watched too.
        """
        try:
            while os.getppid() == self._host:
                if not self._channel.connection.poll(1):
                    continue
                if not (messages := self._channel.receive()):
                    break
                for kind, call, data in messages:
                    if kind == "release":
                        self._cancels.pop(call, lambda: None)()
                        self._kept_results.pop(call, None)
                    elif kind == "submit":
                        self._answer(call, partial(self._submit, call, data))
                    else:
                        self._start_call(kind, call, data)
        finally:
            os._exit(1)

    def _start_call(self, kind: Kind, call: int, data: bytes) -> None:
        cancelled = threading.Event()
        self._cancels[call] = cancelled.set
        work = partial(run_cancellable, partial(self._call, kind, call, data), cancelled)
        threading.Thread(target=self._answer, args=(call, work), name="handrail-call", daemon=True).start()

    def _call(self, kind: Kind, call: int, data: bytes) -> Any:
        assert self._service
        try:
            value = pickle.loads(data)
        except Exception as error:  # for example, on an object of a class that the user's handler.py defines
            raise InputError("payload", f"should hold only JSON's types. {error}") from None
        if kind == "prepare":
            return self._keep(call, self._service.prepare(list(map(self._with_own_version, value))))
        if kind == "prepare_scoring":
            handle, reply, eos_token_id = value
            scoring = self._service.prepare_scoring(self._kept(handle), reply, eos_token_id)
            return self._keep(call, [scoring] if scoring else [])
        if kind == "find_version":
            version = self._service.find_version(*value)
            kept = self._hold(call, version)
            return kept, replace(version, loaded=kept)
        method, arguments = value
        result = method(self._service, *map(self._with_own_version, arguments))
        self._send_status()  # ahead of the result, so that whoever has loaded an adapter then finds it listed
        return result

    def _keep(self, call: int, prepared: list[PreparedRequest]) -> tuple[WorkerCall, list[PreparedRequest]]:
        """Keep prepared requests until the host releases them, and return copies that the host can read."""
        kept = self._hold(call, prepared)
        return kept, [_for_host(each, WorkerHandle(kept, index)) for index, each in enumerate(prepared)]

    def _hold(self, call: int, result: Any) -> WorkerCall:
        self._kept_results[call] = result
        if call not in self._cancels:  # the host released the call while it ran
            self._kept_results.pop(call, None)
        return WorkerCall(call)

    def _with_own_version(self, value: Any) -> Any:
        """Return a request with the version that the host's copy stands for. Return any other value unchanged."""
        if isinstance(value, Request) and value.version:
            return replace(value, version=self._kept_results[value.version.loaded.number])
        return value

    def _kept(self, handle: WorkerHandle) -> PreparedRequest:
        prepared: PreparedRequest = self._kept_results[handle.call.number][handle.index]
        return prepared

    def _submit(self, call: int, data: bytes) -> None:
        assert self._service
        prepared = [self._kept(handle).with_stream(stream) for handle, stream in pickle.loads(data)]
        self._cancels[call] = self._service.submit(prepared, partial(self._channel.send, "output", call))

    def _answer(self, call: int, work: Callable[[], Any]) -> None:
        try:
            with suppress(Cancelled):
                self._channel.send("result", call, work())
        except HandrailError as error:
            self._channel.send("error", call, error)
        except Exception as error:  # the host's libraries may lack this error's class
            logger.exception("A call failed in the worker.")
            self._channel.send("error", call, RuntimeError(f"{type(error).__name__}: {error}"))


class _HostLog(QueueHandler):
    """Sends each log record to the host, whose logging decides how it is shown."""

    def __init__(self, channel: Channel) -> None:
        logging.Handler.__init__(self)
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send("log", value=record)


def _for_host(prepared: PreparedRequest, handle: WorkerHandle) -> PreparedRequest:
    """Return a copy for the host, with `handle` and without the constraint, the images and what the version has loaded.

    Only the worker can use those, and not all of them can be pickled.
    """
    described = replace(prepared.engine_request, constraint=None, draft_table=None, adapter=None)
    described = replace(described, image_spans=(), rope_positions=None, image_inputs=None)
    request, version = replace(prepared.request, version=None), replace(prepared.version, loaded=None)
    return replace(prepared, request=request, engine_request=described, version=version, worker_handle=handle)


if __name__ == "__main__":
    ServiceWorker(Channel(Connection(int(sys.argv[1]))), host=int(sys.argv[2])).run()
