"""A server with OpenAI's protocol and no model, whose replies and delays are whatever a function says."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Refusal(Exception):
    """A function raises this with a status, a body and any headers, to answer with those."""


def event(chunk):
    return b"data: %s\n\n" % json.dumps(chunk).encode()


def piece(text):
    return event({"choices": [{"delta": {"content": text}}]})


END = event({"choices": [{"delta": {}, "finish_reason": "stop"}]}) + b"data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen.append((self.path, self.headers, None))
        self._answer(lambda: [json.dumps({"data": self.server.models()}).encode()])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers, body))
        self._answer(lambda: self.server.reply(body))

    def _answer(self, make):
        try:
            status, pieces, headers = 200, make(), {}
        except Refusal as refusal:
            status, body, headers = (*refusal.args, {})[:3]
            pieces = [json.dumps(body).encode()]
        with suppress(ConnectionError):
            self.send_response(status)
            for header in {"transfer-encoding": "chunked", **headers}.items():
                self.send_header(*header)
            self.end_headers()
            for each in pieces:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(each), each))
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def mock_server(reply, models=lambda: [{"id": "mock"}], port=0, tls=None):
    """Serve on loopback. `reply` takes a request's body, and returns or yields the bytes of its stream.

    The server's `url` is its address, and `seen` has the path, the headers and the body of each request so far.
    """
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.reply, server.models, server.seen = reply, models, []
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
