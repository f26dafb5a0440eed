"""Connections that ask for nothing, work that nobody waits for, and the end of the process."""

import errno
import gc
import json
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from handrail.prompts import sandbox
from handrail.server import process as server_process
from tests.support import templates
from tests.support.requests import parse_payload
from tests.support.scripted import scripted
from tests.support.server import serving, wait_until
from tests.support.tokenizers import build

pytestmark = pytest.mark.once

HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"
# A server with few descriptors, whose tokenizer never returns from the word `hang`.
PROGRAM = """
import logging, resource, time
from handrail.core.settings import Settings
from handrail.server.process import serve
from tests.support.scripted import scripted
from tests.support.tokenizers import build

service, _ = scripted(build(), drain_timeout=0, client_timeout=600)
encode = service.prompter.encode

def hanging(prompt, *rest):
    if prompt.text == "hang":
        logging.info("Hanging")
        time.sleep(600)
    return encode(prompt, *rest)

service.prompter.encode = hanging
logging.basicConfig(level=logging.INFO)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 256))
serve(Settings(port=0), lambda: service)
"""


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=20)


def answers(live):
    with suppress(httpx.TransportError):
        return live.http.get("/health").status_code == 200
    return False


def read_to_end(connection):
    data = b""
    with suppress(ConnectionResetError):
        while part := connection.recv(65536):
            data += part
    return data


@pytest.mark.parametrize("sent", [b"", HEALTH[:-2], HEALTH, HEALTH + HEALTH[:-2]], ids=range(4))
def test_a_connection_with_no_request_is_closed(service, monkeypatch, sent):
    monkeypatch.setattr(server_process, "KEEP_ALIVE_TIMEOUT", 1 if sent == HEALTH else 600)
    with serving(service, client_timeout=0.5) as live, connect(live.url) as connection:
        connection.sendall(sent)
        assert read_to_end(connection).count(b"200 OK") == sent.count(HEALTH)


def test_a_connection_may_idle_for_longer_between_requests_than_within_one(service):
    with serving(service, client_timeout=0.3) as live, connect(live.url) as connection:
        for _ in range(2):
            connection.sendall(HEALTH)
            assert connection.recv(9999).startswith(b"HTTP/1.1 200")
            time.sleep(0.7)
        connection.sendall(HEALTH[:-2])
        assert read_to_end(connection) == b""


def test_headers_that_trickle_in_gain_no_time(service):
    with serving(service, client_timeout=0.2) as live, connect(live.url) as connection, pytest.raises(ConnectionError):
        for byte in HEALTH[:-2] + b"X-Slow: " + b"a" * 1000:
            connection.sendall(bytes([byte]))
            time.sleep(0.02)


def test_a_reply_may_take_longer_than_a_caller_may_idle(service, parrot):
    parrot.pause = 0.4
    with serving(service, client_timeout=0.5) as live:
        assert live.post("/", inputs="say:a b c").json()[0]["generated_text"] == "a b c"


def test_a_pipelined_request_is_not_timed_as_an_idle_connection(service, parrot, monkeypatch):
    monkeypatch.setattr(server_process, "KEEP_ALIVE_TIMEOUT", 0.5)
    parrot.pause, body = 0.4, json.dumps({"inputs": "say:a b c"}).encode()
    with serving(service, client_timeout=0.5) as live, connect(live.url) as connection:
        connection.sendall(
            HEALTH + b"POST / HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        assert b'"generated_text":"a b c"' in read_to_end(connection)


def test_a_connection_that_its_caller_resets_is_freed(service):
    def count():
        gc.collect()
        return sum(type(each) is AutoHTTPProtocol for each in gc.get_objects())

    with serving(service) as live:
        before = count()
        with connect(live.url) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(HEALTH)
            assert connection.recv(9999).startswith(b"HTTP/1.1 200")
        wait_until(lambda: count() <= before)


@pytest.mark.parametrize("stalls", [False, True])
def test_a_large_reply_waits_for_a_slow_reader_and_not_for_one_who_stalls(service, stalls):
    size, received = 30_000_000, 0
    with (
        serving(service, custom=lambda _: "a" * size, client_timeout=1) as live,
        live.send("/", {}, buffer=1 << 17) as connection,
        connection.makefile("rb") as reply,
        suppress(ConnectionResetError),
    ):
        reply.readline()
        time.sleep(3 * stalls)
        while received < size and (part := reply.read(min(1 << 18, size - received))):
            received += len(part)
            time.sleep(0.02)
    assert (received < size) == stalls


def test_descriptors_that_something_else_used_up_give_one_warning(service, monkeypatch, caplog):
    failures, accept = iter(range(5)), socket.socket.accept

    def failing(listener):
        if next(failures, None) is not None:
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing)
    with serving(service) as live:
        wait_until(lambda: answers(live))
        time.sleep(1.2)  # asyncio listens again after a second, and must find the port still open
    assert (caplog.text.count("ulimit"), "Traceback" in caplog.text) == (1, False)


@pytest.mark.parametrize("ending", ["leaves", "request_timeout", "drain"])
def test_checking_stops_when_nobody_waits_for_it(monkeypatch, ending):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 40)
    service, _ = scripted(build(template=templates.on_word("run", templates.endless())))
    began, ended, prepare = threading.Event(), threading.Event(), service.prepare

    def watched(queries):
        began.set()
        try:
            return prepare(queries)
        finally:
            ended.set()

    monkeypatch.setattr(service, "prepare", watched)
    settings = {"drain_timeout": 0, "request_timeout": 1 if ending == "request_timeout" else 600}
    with closing(service), ExitStack() as stack:
        with serving(service, **settings) as live:
            connection = stack.enter_context(live.send("/", {"inputs": "run"}))
            assert began.wait(20)
            if ending == "leaves":
                connection.close()
            assert ending == "drain" or ended.wait(20)
        assert ended.wait(20)


def test_a_handler_of_the_users_own_stops_generating_when_its_caller_leaves(service, parrot):
    def custom(payload):
        return service.generate(parse_payload(payload, service.settings))

    parrot.pause = 0.01
    with serving(service, custom=custom) as live:
        with live.send("/", {"inputs": "a", "ignore_eos": True, "max_new_tokens": 8000}):
            wait_until(lambda: service.engine.scheduler_stats.running == 1)
        wait_until(lambda: service.engine.scheduler_stats.running == 0)


@contextmanager
def own_process():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line for line in process.stderr if "playground" in line).split()[-1]
        finally:
            process.kill()


def test_a_crowd_of_idle_connections_and_a_stuck_thread_stop_neither_health_nor_the_exit():
    with own_process() as (process, url), ExitStack() as stack:
        busy, body = stack.enter_context(connect(url)), json.dumps({"inputs": "hang"}).encode()
        busy.sendall(b"POST / HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        next(line for line in process.stderr if "Hanging" in line)
        crowd = [stack.enter_context(connect(url)) for _ in range(400)]
        with connect(url) as connection:
            connection.sendall(HEALTH)
            assert connection.recv(99).startswith(b"HTTP/1.1 200")
        assert read_to_end(crowd[0]) == b""
        crowd[-100].sendall(HEALTH)  # more are kept than the soft limit had room for
        assert crowd[-100].recv(99).startswith(b"HTTP/1.1 200")

        process.send_signal(signal.SIGTERM)
        assert read_to_end(busy).startswith(b"HTTP/1.1 503")
        assert process.wait(20) == 0
        log = process.stderr.read()
    assert (log.count("ulimit"), "Traceback" in log) == (1, False)
