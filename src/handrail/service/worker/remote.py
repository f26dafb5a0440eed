"""The host's side of the worker: a `Service` whose work is done in another process."""

import itertools
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple, cast

from handrail.core.cancellation import check_cancelled
from handrail.core.errors import ClosedError, InputError, LoadError
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.output import RequestOutput
from handrail.core.output_format import Region
from handrail.core.request import Request
from handrail.core.rollout import Rollout, Routing, VersionSource
from handrail.engine.engine import EngineStatus
from handrail.outputs.processor import Listener
from handrail.prompts.privacy import VisiblePrompt
from handrail.prompts.tokenizer import TokenOffset
from handrail.service.interface import Service
from handrail.service.local import LocalService
from handrail.service.prepared import PreparedRequest
from handrail.service.worker.channel import Channel, HostKind, Kind, WorkerStatus

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

logger = logging.getLogger(__name__)


@dataclass
class _PendingCall:
    number: int
    answer: Future[Any] = field(default_factory=Future)
    listener: Listener | None = None
    unfinished: set[int] = field(default_factory=set)  # the indices of the submitted requests that have not ended


class RemoteService(Service):
    """Starts a worker process with a LocalService in it, and forwards each method to that.

    Prepared requests stay in the worker. The host gets a copy of each to read, and submits it by its handle.
    """

    def __init__(self, path: str, arguments: Mapping[str, Any], site: Path) -> None:
        """Start the worker and load the model. The worker imports from `site` first, and then as the host does."""
        self._numbers = itertools.count(1)
        self._calls: dict[int, _PendingCall] = {}
        self._lock = threading.Lock()  # so that no call begins unseen while the others are being failed
        self._stopped: str | None = None
        self._status: WorkerStatus | None = None  # the worker sends the first before it answers `load`
        self.custom, self.hook_names = None, frozenset()
        ours, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "handrail.service.worker", str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a signal to the host's group must leave it running while the host drains
            )
        self._channel = Channel(ours)
        self._reader = threading.Thread(target=self._read, name="handrail-worker", daemon=True)
        self._reader.start()
        try:
            self.settings, self.info = self._ask("load", (path, dict(arguments), logger.getEffectiveLevel()))
        except BaseException as error:
            self.close()
            if isinstance(error, ClosedError):
                raise LoadError(f"The model failed to load. {error}") from None
            raise

    def start_preprocess(self, requests: Sequence[Request]) -> None:
        return None

    def check_fixed(self, request: Request) -> None:
        self._call(LocalService.check_fixed, request)

    def prepare(self, requests: Sequence[Request]) -> list[PreparedRequest]:
        return self._prepare("prepare", requests)

    def prepare_scoring(
        self, prepared: PreparedRequest, reply: str, eos_token_id: int | None
    ) -> PreparedRequest | None:
        return next(iter(self._prepare("prepare_scoring", (prepared.worker_handle, reply, eos_token_id))), None)

    def submit(self, prepared: Sequence[PreparedRequest], listener: Listener) -> Callable[[], None]:
        """Queue the requests in the worker. `listener` is called on the thread that reads the worker's messages."""
        handles = [(each.worker_handle, each.request.stream) for each in prepared]
        call = self._begin("submit", handles, listener, len(prepared))
        try:
            call.answer.result()
        except KeyboardInterrupt:  # the caller never gets the function that cancels
            self._release(call.number)
            raise
        return partial(self._channel.send, "release", call.number)

    def tokenize(self, request: Request) -> VisiblePrompt:
        return self._call(LocalService.tokenize, request)

    def decode(self, ids: Sequence[int]) -> str:
        return self._call(LocalService.decode, ids)

    def token_offsets(self, text: str, ids: tuple[int, ...]) -> tuple[TokenOffset, ...]:
        return self._call(LocalService.token_offsets, text, ids)

    def chat_regions(self) -> tuple[Region, ...]:
        return self._call(LocalService.chat_regions)

    def list_models(self) -> list[Identity]:
        return [rollout.live.identity for rollout in self.list_rollouts()]

    def find_version(
        self, adapter_id: str | None = None, model: str | None = None, routing: Routing = "live"
    ) -> ModelVersion:
        return cast(ModelVersion, self._borrow("find_version", (adapter_id, model, routing)))

    def load_adapter(self, name: str, path: str, on_hub: bool = False) -> Identity:
        return self._call(LocalService.load_adapter, name, path, on_hub)

    def unload_adapter(self, name: str) -> Identity:
        return self._call(LocalService.unload_adapter, name)

    def list_rollouts(self) -> list[Rollout[VersionSource]]:
        assert self._status
        return self._status.rollouts

    def load_candidate(self, name: str, path: str, on_hub: bool, share: float, shadow: bool) -> Rollout[VersionSource]:
        return self._call(LocalService.load_candidate, name, path, on_hub, share, shadow)

    def promote(self, name: str, share: float) -> Rollout[VersionSource]:
        return self._call(LocalService.promote, name, share)

    def roll_back(self, name: str) -> Rollout[VersionSource]:
        return self._call(LocalService.roll_back, name)

    def restore_rollout(self, saved: Rollout[VersionSource]) -> None:
        self._call(LocalService.restore_rollout, saved)

    def engine_status(self) -> EngineStatus:
        assert self._status
        return self._status.engine

    def check_health(self) -> None:
        self._check_running()
        self.engine_status().check_health()

    def probe(self) -> bool:
        return self._call(LocalService.probe)

    def expect_grammars(self) -> None:
        self._call(LocalService.expect_grammars)

    def close(self) -> None:
        self._stopped = self._stopped or "The handler is closed."
        self._process.kill()  # it holds nothing that needs saving
        if threading.current_thread() is not self._reader:
            self._reader.join()

    def _check_running(self) -> None:
        if self._stopped or not self._reader.is_alive():
            raise ClosedError(self._stopped or "The worker is out of reach. After a fork, make a new handler.")

    def _call(self, method: Callable[[LocalService, *Arguments], T], *arguments: *Arguments) -> T:
        """Run a method of the worker's service and return its result.

        The arguments and the result must be picklable.
        """
        return cast(T, self._ask("call", (method, arguments)))

    def _prepare(self, kind: HostKind, value: Any) -> list[PreparedRequest]:
        return list(self._borrow(kind, value))

    def _borrow(self, kind: HostKind, value: Any) -> Any:
        """Have the worker make prepared requests or find a version, and return the copy that it sends.

        The worker keeps the original until the host drops the last copy.
        """
        call = self._begin(kind, value)
        try:
            kept, copies = self._wait(call)
        except BaseException:
            self._release(call.number)
            raise
        self._calls.pop(call.number, None)  # its answer would keep the copies alive
        weakref.finalize(kept, self._release, call.number)
        return copies

    def _ask(self, kind: HostKind, value: Any) -> Any:
        call = self._begin(kind, value)
        try:
            return self._wait(call)
        finally:
            self._release(call.number)

    def _begin(self, kind: HostKind, value: Any, listener: Listener | None = None, count: int = 0) -> _PendingCall:
        call = _PendingCall(next(self._numbers), listener=listener, unfinished=set(range(count)))
        with self._lock:
            self._check_running()
            self._calls[call.number] = call
        try:
            self._channel.send(kind, call.number, value)
        except Exception as error:
            self._calls.pop(call.number, None)
            raise InputError("payload", f"should hold only JSON's types. {error}") from None
        return call

    @staticmethod
    def _wait(call: _PendingCall) -> Any:
        while not wait([call.answer], timeout=0.1).done:
            check_cancelled()
        return call.answer.result()

    def _release(self, number: int) -> None:
        self._calls.pop(number, None)
        self._channel.send("release", number)

    def _read(self) -> None:
        try:
            while messages := self._channel.receive():
                for kind, number, data in messages:
                    self._take(kind, number, pickle.loads(data))
            # Wait for its own exit code, as the connection closes a moment before it exits.
            self._process.wait(timeout=5)
        finally:
            self._process.kill()
            self._fail_all(_cause(self._process.wait()))
            self._channel.close()

    def _take(self, kind: Kind, number: int, value: Any) -> None:
        if kind == "log":
            logging.getLogger(value.name).handle(value)
        elif kind == "status":
            self._status = value
        elif call := self._calls.get(number):
            if kind == "result":
                call.answer.set_result(value)
            elif kind == "error":
                call.unfinished.clear()
                call.answer.set_exception(value)
            else:
                _notify(call, value)
            if call.listener and call.answer.done() and not call.unfinished:
                self._release(number)

    def _fail_all(self, cause: str) -> None:
        with self._lock:
            if self._stopped is None:
                self._stopped = cause
                logger.error("%s", cause)
            calls, self._calls = self._calls, {}
        if status := self._status:
            idle = replace(status.engine.scheduler_stats, waiting=0, running=0)
            self._status = replace(status, engine=replace(status.engine, healthy=False, scheduler_stats=idle))
        for call in list(calls.values()):
            if not call.answer.done():
                call.answer.set_exception(ClosedError(self._stopped))
                continue
            for index in sorted(call.unfinished):
                _notify(call, RequestOutput(index, finish_reason="error", error=ClosedError(self._stopped)))


def _notify(call: _PendingCall, output: RequestOutput) -> None:
    if output.finished:
        call.unfinished.discard(output.index)
    if call.listener:
        call.listener(output)


def _cause(code: int) -> str:
    if code >= 0:
        return f"The worker process exited with code {code}. The log above says why; restart the endpoint."
    likely = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
    return f"The worker process was ended by signal {-code} ({signal.strsignal(-code)}){likely}. Restart the endpoint."
