"""`CaptureWriter`, which takes records from a server's requests without delaying them, and writes them on a thread."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

from handrail.capture.feedback import Feedback
from handrail.capture.files import CaptureFiles
from handrail.capture.records import (
    FEEDBACK,
    REPLY,
    encode_record,
    new_record,
    plain_copy,
    stored_reply,
    stored_request,
)
from handrail.core.errors import SettingsError
from handrail.core.identity import Identity
from handrail.core.json_values import Json
from handrail.core.output import RequestOutput
from handrail.core.request import HookInputs, Request

QUEUE_BYTES = 64_000_000
_RECORD_OVERHEAD = 2000  # about what a waiting record takes in memory beside its texts
_WARNING_SECONDS = 60.0  # the shortest time between two warnings of one kind

Redact = Callable[[Json], Json | None]
# Why a record was not written. "redacted" is the hook's own choice, and "invalid" a record that JSON cannot hold.
DropReason = Literal["queue_full", "disk", "too_large", "invalid", "hook_error", "redacted"]
_Build = Callable[[], Json]

logger = logging.getLogger(__name__)


class CaptureWriter:
    """Appends records to private files in `folder`, which together never take more than `max_bytes`.

    The `add_` methods may be called from any thread or an event loop. They never wait for the disk and never raise, and
    they return whether the records were queued. Sampling and `store: false` are for their caller to apply.

    `redact` runs on the writer's thread. It gets a copy of each record, feedback too, and returns the record to write,
    or None to drop it. If it raises, the record is dropped.

    `written` counts the records that are on disk, and `dropped` the others by their reason. Any thread may read both.
    Creating the writer raises SettingsError if the folder cannot be written to.
    """

    def __init__(
        self, folder: Path, max_bytes: int, redact: Redact | None = None, queue_bytes: int = QUEUE_BYTES
    ) -> None:
        self.written = 0
        self.dropped: dict[DropReason, int] = dict.fromkeys(get_args(DropReason), 0)
        self._files = CaptureFiles(folder, max_bytes)
        self._redact = redact
        self._queue: queue.SimpleQueue[tuple[Sequence[_Build], int] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards `dropped`, `_room` and `_is_closed`, and is never held during I/O
        self._room, self._is_closed = queue_bytes, False
        self._warned: dict[DropReason, float] = {}
        try:
            self._files.rotate()
        except OSError as error:
            problem = f"Captures cannot be written to {folder}: {error.strerror or error}."
            raise SettingsError(f"{problem} Name a folder that this user may write to.") from None
        self._thread = threading.Thread(target=self._run, name="handrail-capture", daemon=True)
        self._thread.start()

    def add_replies(
        self,
        id: str,
        route: str,
        requests: Sequence[Request],
        outputs: Sequence[RequestOutput],
        *,
        body_size: int,
        shadow: bool = False,
    ) -> bool:
        """Queue a record for each reply of an HTTP request that has succeeded, streamed or not.

        `id` is its `x-request-id`, and `body_size` the bytes of its body. `requests` are what `Call.parse` returned,
        before any hook. `outputs` are the whole replies in the order of their `index`, `n` for each request, and they
        name the model and its fingerprint. A `shadow` reply, which no caller saw, takes the id of the real one.
        """
        now = time.time()

        def build(index: int, request: Request, output: RequestOutput) -> _Build:
            # A waiting record must keep neither an unloaded adapter's weights nor the reply's tokens in memory.
            hooks = request.hook_inputs and HookInputs(request.hook_inputs.user, request.hook_inputs.own_fields)
            request, reply = replace(request, version=None, hook_inputs=hooks), stored_reply(output)
            source = {"route": route, "model": output.model, "fingerprint": output.fingerprint, "shadow": shadow}
            return lambda: new_record(REPLY, id, index, now) | source | _exchange(stored_request(request), reply)

        asked = (request for request in requests for _ in range(request.n))
        builds = [build(index, *pair) for index, pair in enumerate(zip(asked, outputs, strict=False))]
        return self._put(builds, body_size + sum(map(_reply_size, outputs)))

    def add_custom(
        self, id: str, route: str, identity: Identity, payload: Json, reply: Any, *, size: int, shadow: bool = False
    ) -> bool:
        """Queue a record of a reply from a handler's own `__call__`, which is stored as it is, with its payload.

        `__call__` may change its argument, so give a copy of the payload from before the call. `size` is the bytes of
        the request's body and the response's together.
        """
        now = time.time()
        source = {"route": route, "model": identity.name, "fingerprint": identity.fingerprint, "shadow": shadow}

        def build() -> Json:
            exchange = _exchange({"payload": _without_salt(payload)}, {"value": reply})
            return new_record(REPLY, id, 0, now) | source | exchange

        return self._put([build], size)

    def add_feedback(self, feedback: Feedback, *, body_size: int) -> bool:
        """Queue a record of feedback. Its id is not looked up, as another server may have answered that request."""
        now = time.time()
        said = {"rating": feedback.rating, "correction": feedback.correction}
        said = {key: value for key, value in said.items() if value is not None}
        return self._put([lambda: new_record(FEEDBACK, feedback.id, feedback.index, now) | said], body_size)

    def close(self, timeout: float = 5.0) -> None:
        """Take no more records, and wait up to `timeout` seconds for those in the queue to be written."""
        with self._lock:
            self._is_closed = True
            self._queue.put(None)
        self._thread.join(timeout)
        if self._thread.is_alive():
            logger.warning("Captures are still being written after %g s, so the last ones may be lost.", timeout)

    def _put(self, builds: Sequence[_Build], size: int) -> bool:
        size += _RECORD_OVERHEAD * len(builds)
        with self._lock:
            if self._is_closed or size > self._room:
                self.dropped["queue_full"] += len(builds)
                return False
            self._room -= size
            self._queue.put((builds, size))
        return True

    def _run(self) -> None:
        overflowed = 0
        while item := self._queue.get():
            for build in item[0]:
                self._write(build)
            with self._lock:
                self._room += item[1]
            del item  # it would stay in memory until the next request
            if overflowed < (overflowed := self.dropped["queue_full"]):
                self._warn("queue_full", "the disk or the hook is too slow for the traffic")
        self._files.close()

    def _write(self, build: _Build) -> None:
        failure: DropReason = "invalid"
        try:
            record: Json | None = plain_copy(build())
            if self._redact and record:
                failure = "hook_error"
                record = self._redact(record)
            if record is None:
                return self._drop("redacted")
            line = encode_record(record)
        except BaseException as error:  # even a hook's `sys.exit` must not end this thread
            # The error's own text may quote what the hook was meant to remove.
            culprit = "the hook that redacts them" if failure == "hook_error" else "encoding one as JSON"
            return self._drop(failure, f"{culprit} failed with {type(error).__name__}")
        if len(line) > (most := self._files.max_line_bytes):
            return self._drop("too_large", f"one has {len(line):,} bytes, and the limit is {most:,}")
        try:
            self._files.append(line)
        except OSError as error:
            return self._drop("disk", f"{self._files.folder} cannot be written to: {error.strerror or error}")
        self.written += 1
        return None

    def _drop(self, reason: DropReason, cause: str = "") -> None:
        with self._lock:
            self.dropped[reason] += 1
        if cause:
            self._warn(reason, cause)

    def _warn(self, reason: DropReason, cause: str) -> None:
        now = time.monotonic()
        if reason not in self._warned or now - self._warned[reason] >= _WARNING_SECONDS:
            self._warned[reason] = now
            logger.warning("Captured records are being dropped (%d so far), as %s.", self.dropped[reason], cause)


def _without_salt(payload: Json) -> Json:
    """Return a payload without `cache_salt`, in any place where a protocol takes it."""
    kept = {key: value for key, value in payload.items() if key != "cache_salt"}
    kept |= {key: _without_salt(kept[key]) for key in ("parameters", "inputs") if isinstance(kept.get(key), dict)}
    if isinstance(instances := kept.get("instances"), list):
        kept["instances"] = [_without_salt(each) if isinstance(each, dict) else each for each in instances]
    return kept


def _exchange(request: Json, reply: Json) -> Json:
    return {"request": request, "reply": reply}


def _reply_size(output: RequestOutput) -> int:
    return len(output.text) + len(output.reasoning) + sum(len(call.arguments) for call in output.tool_calls)
