import gc
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing
from pathlib import Path

import pytest

from handrail.capture.feedback import Feedback
from handrail.capture.files import CaptureFiles
from handrail.capture.records import encode_record
from handrail.capture.writer import CaptureWriter
from handrail.core.errors import InputError, SettingsError
from handrail.core.identity import Identity
from handrail.core.model_version import ModelVersion
from handrail.core.output import RequestOutput
from handrail.core.prompt import Text
from handrail.core.request import HookInputs, Request
from handrail.core.settings import Settings
from handrail.protocols import anthropic, openai
from tests.support.captures import add, ask, records, tell

LIMIT = 1_000_000
CHAT = [{"role": "user", "content": "Hi"}]
ROOT = Path(__file__).parents[2]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_a_record_has_the_request_the_reply_and_the_version_in_a_private_file(tmp_path):
    with closing(CaptureWriter(folder := tmp_path / "new", LIMIT)) as writer:
        body = {"inputs": ["Né", "b"], "parameters": {"max_new_tokens": 5, "details": True, "cache_salt": "secret"}}
        add(writer, "a", body, "x", "y", num_prompt_tokens=3)
        tell(writer, "a", index=1, rating="bad", correction="z")
    first, second, feedback = records(folder)
    assert first.pop("time") <= feedback.pop("time")
    assert first == {
        "capture_format": 1,
        "type": "reply",
        "id": "a",
        "index": 0,
        "route": "/",
        "model": "tickets",
        "fingerprint": "v1",
        "shadow": False,
        "request": {"inputs": "Né", "parameters": {"max_new_tokens": 5}},
        "reply": {"text": "x", "finish_reason": "eos_token", "prompt_tokens": 3, "generated_tokens": 0},
    }
    assert (second["index"], second["request"]["inputs"], second["reply"]["text"]) == (1, "b", "y")
    said = {"rating": "bad", "correction": "z"}
    assert feedback == {"capture_format": 1, "type": "feedback", "id": "a", "index": 1, **said}
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    assert writer.written == 3


def test_a_chat_is_stored_alike_whichever_route_it_came_by(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    with closing(CaptureWriter(tmp_path, LIMIT)) as writer:
        add(writer, "1", {"messages": chat, "max_new_tokens": 9}, "x")
        add(writer, "2", {"messages": chat, "max_tokens": 9, "n": 2}, "x", "y", protocol=openai.ChatCompletionRequest)
        body = {"input": "Hi", "instructions": "Be brief.", "max_output_tokens": 9, "stream": True}
        add(writer, "3", body, "x", protocol=openai.ResponsesRequest)
        body = {"messages": CHAT, "system": "Be brief.", "max_tokens": 9}
        add(writer, "4", body, "x", protocol=anthropic.MessagesRequest)
    assert [each["request"] for each in records(tmp_path)] == [
        {"messages": chat, "parameters": {"max_new_tokens": 9}}
    ] * 5


def test_the_hook_changes_or_drops_its_own_copy_on_the_writers_thread(tmp_path, caplog):
    threads, payload = set(), {"inputs": "secret"}

    def redact(record):
        threads.add(threading.current_thread())
        if record["id"] == "raises":
            sys.exit("secret")
        record["request"]["payload"]["inputs"] = "***"
        del record["capture_format"]
        return {"dropped": None, "wrong": "text"}.get(record["id"], record)

    with closing(CaptureWriter(tmp_path, LIMIT, redact)) as writer:
        for id in ("raises", "dropped", "wrong", "kept"):
            writer.add_custom(id, "/", Identity("m", "b", "0"), payload, [float("nan"), "\ud800"], size=10)
        writer.add_custom("no JSON", "/", Identity("m", "b", "0"), payload, object(), size=10)
    [kept] = records(tmp_path)
    assert (kept["capture_format"], kept["request"]) == (1, {"payload": {"inputs": "***"}})
    assert kept["reply"] == {"value": [None, "\ud800"]}
    assert {key: count for key, count in writer.dropped.items() if count} == {
        "hook_error": 2,
        "redacted": 1,
        "invalid": 1,
    }
    assert payload == {"inputs": "secret"} and threading.current_thread() not in threads
    assert "SystemExit" in caplog.text and "secret" not in caplog.text


def test_a_stuck_writer_holds_a_bounded_queue_and_no_weights_and_delays_nobody(tmp_path):
    class Weights:
        pass

    free = threading.Event()
    with closing(CaptureWriter(tmp_path, LIMIT, lambda record: free.wait() and record, queue_bytes=100_000)) as writer:
        version = ModelVersion(Identity("m", "b", "0"), Settings(), Weights())
        weights = weakref.ref(version.loaded)
        hooks = HookInputs(find_version=lambda *_, found=version: found)
        request = Request(Text("Hi"), version=version, hook_inputs=hooks)
        writer.add_replies("a", "/", [request], [RequestOutput()], body_size=9)
        del version, hooks, request
        gc.collect()
        assert weights() is None
        taken = sum(ask(writer, str(number), "q" * 4000, "a" * 4000) for number in range(100))
        assert (taken, writer.dropped["queue_full"]) == (9, 91)
        free.set()
        wait_until(lambda: writer.written == 10)
        assert ask(writer, "later", "q" * 4000, "a" * 4000)
    assert records(tmp_path)[-1]["id"] == "later"
    assert not ask(writer, "closed", "q", "a")


def test_writers_that_share_a_folder_keep_its_limit_and_delete_only_closed_captures(tmp_path):
    old = "capture-20000101T000000.000000Z-0000000{}.jsonl".format
    (folder := tmp_path / "captures").mkdir()
    others = {
        folder / "kept.jsonl": encode_record({}),
        folder / old(0): b"notes",
        tmp_path / "linked": encode_record({}),
    }
    for path, data in others.items():
        path.write_bytes(data)
    (folder / old(1)).symlink_to(tmp_path / "linked")
    foreign = size_of(folder)
    idle, *busy = (CaptureFiles(folder, 16_000) for _ in range(3))
    idle.append(first := encode_record({"id": "idle"}))
    chance = random.Random(0)
    for number in range(200):
        chance.choice(busy).append(last := encode_record({"id": number, "text": "x" * chance.randrange(900)}))
        assert size_of(folder) - foreign <= 16_000
    assert size_of(folder) > 12_000
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    assert first in stored and last in stored and b'"id":0,' not in stored
    assert all(path.read_bytes() == data for path, data in others.items()) and (folder / old(1)).is_symlink()
    for files in (idle, *busy):
        files.close()


def test_writing_goes_on_after_a_record_that_is_too_large_and_after_the_folder_is_moved(tmp_path):
    with closing(CaptureWriter(folder := tmp_path / "captures", LIMIT)) as writer:
        ask(writer, "large", "q", "a" * 70_000)
        ask(writer, "before", "q", "a")
        wait_until(lambda: writer.written)
        shutil.move(folder, tmp_path / "moved")
        ask(writer, "after", "q", "a")
    assert [[each["id"] for each in records(it)] for it in (tmp_path / "moved", folder)] == [["before"], ["after"]]
    assert writer.dropped["too_large"] == 1


def test_a_folder_that_cannot_be_written_to_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match="Captures cannot be written to .*file"):
        CaptureWriter(tmp_path / "file", LIMIT)


def child(code, folder):
    start = "import pathlib, sys; from tests.capture.test_writer import *; folder = pathlib.Path(sys.argv[1])\n"
    paths = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, "-c", start + code, str(folder)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths}, stdout=subprocess.PIPE)


FULL_DISK = """
import resource
writer, (_, hard) = CaptureWriter(folder, LIMIT), resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (4500, hard))
assert all(ask(writer, str(number), "q", "a" * 1000) for number in range(10))
wait_until(lambda: writer.written + writer.dropped["disk"] == 10)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
ask(writer, "room", "q", "a")
writer.close()
print(writer.dropped["disk"])
"""


@pytest.mark.once
def test_a_full_disk_leaves_whole_records_and_writing_goes_on_when_there_is_room(tmp_path):
    assert child(FULL_DISK, tmp_path).communicate(timeout=120)[0] == b"7\n"
    [file] = tmp_path.iterdir()
    assert [json.loads(line)["id"] for line in file.read_bytes().splitlines()] == ["0", "1", "2", "room"]


UNTIL_KILLED = """
writer = CaptureWriter(folder, 100 * LIMIT)
for number in range(200):
    ask(writer, str(number), "q", "a" * 200_000)
    if number == 40:
        wait_until(lambda: writer.written > 40)
print(flush=True)
time.sleep(60)
"""


@pytest.mark.once
def test_after_kill_9_every_whole_record_reads_and_the_next_writer_may_delete_the_file(tmp_path):
    with child(UNTIL_KILLED, tmp_path) as process:
        process.stdout.readline()
        process.kill()
    ids = [each["id"] for each in records(tmp_path)]
    assert len(ids) > 40 and ids == list(map(str, range(len(ids))))
    with closing(CaptureWriter(tmp_path, LIMIT)) as writer:
        ask(writer, "next", "q", "a")
    assert records(tmp_path)[-1]["id"] == "next" and size_of(tmp_path) <= LIMIT


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"rating": "good"}, "id: should be a string"),
        ({"id": "a"}, "rating: is missing"),
        ({"id": "a", "rating": 1}, "rating: .*'good' or 'bad'"),
        ({"id": "a", "correction": " "}, "correction: is empty"),
        ({"id": "a", "corection": "x"}, "Did you mean correction"),
        ({"id": "a", "correction": {"role": "assistant", "tool_calls": [1]}}, "correction.*tool_calls"),
        ({"id": "chatcmpl-" + "0" * 24, "rating": "good"}, "id: .*x-request-id"),
    ],
)
def test_feedback_that_would_be_of_no_use_is_refused(body, problem):
    with pytest.raises(InputError, match=problem):
        Feedback.parse(body, Settings())
