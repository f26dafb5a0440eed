"""A model folder whose model says what it is told, and small stand-ins for the two hosts and for the Hub."""

import asyncio
import base64
import importlib.util
import json
import re
import sys
import threading
import time
from contextlib import contextmanager
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import ModuleType

import httpx
from huggingface_hub.repocard import RepoCard
from prometheus_client import REGISTRY, Gauge
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route

from handrail.core.settings import Settings
from handrail.server.process import listen, running, url_of
from handrail.server.state import ServerState
from tests.support.scripted import ScriptedRunner
from tests.support.uploads import ROWS, small, upload, write_tokenizer

CHATML = ("<|im_start|>", "<|im_end|>")


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


def model_folder(folder):
    """One token for each byte, so that a test can count them."""
    upload(small(vocab_size=ROWS + len(CHATML), max_position_embeddings=8192), folder, tokenizer=False)
    write_tokenizer(folder, added=CHATML)
    return folder


class Witness(ScriptedRunner):
    """Keeps what it was last asked. While `open` is clear, it holds each step."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint.tokenizer, checkpoint.vocab_size)
        self.script, self.request, self.widest, self.fault, self.pause = " Paris", None, 0, None, 0
        self.open = threading.Event()
        self.open.set()
        self._tokenizer = checkpoint.tokenizer

    @property
    def prompt(self):
        return self._tokenizer.backend_tokenizer.decode(self.request.prompt_token_ids, skip_special_tokens=False)

    def run(self, works):
        self.open.wait(20)
        time.sleep(self.pause)
        if self.fault:
            raise self.fault
        self.request, self.widest = works[-1].request, max(self.widest, len(works))
        return super().run(works)


def witnesses(monkeypatch):
    """Every model loaded from now on is run by a Witness, which is added to the list returned."""
    made = []
    monkeypatch.setattr("handrail.service.torch_runners.load_transformers_model", lambda *_: None)
    monkeypatch.setattr(
        "handrail.service.assembly.choose_runner", lambda checkpoint, *_: made.append(Witness(checkpoint)) or made[-1]
    )
    return made


def load_handler(folder, name):
    spec = importlib.util.spec_from_file_location(name, folder / "handler.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.EndpointHandler(str(folder))


def toolkit(monkeypatch, folder):
    """One call at a time, 400 for every exception, and gauges that know only of that one call."""
    lock = asyncio.Lock()

    async def predict(request):
        try:
            async with lock:
                return JSONResponse(await asyncio.to_thread(handler, await request.json()))
        except Exception as error:
            return JSONResponse({"error": str(error)}, 400)

    def gauges(_):
        return PlainTextResponse(f"inf_batch_current_size {int(lock.locked())}\ninf_queue_size 0\n")

    async def start():
        return load_handler(folder, "handler.EndpointHandler")

    health = [Route(path, lambda _: PlainTextResponse("Ok")) for path in ("/", "/health")]
    app = Starlette(routes=[*health, Route("/", predict, methods=["POST"]), Route("/metrics", gauges)])
    _install(monkeypatch, "webservice_starlette", app=app)
    handler = asyncio.run(start())
    return app, handler


def hf_serve(monkeypatch, folder):
    """Adds its route after the handler is built, calls it on the event loop, and counts requests in middleware."""
    gauge = Gauge("http_requests_in_progress", "In progress.", ["method", "path"], registry=None)
    monkeypatch.setattr(REGISTRY, "collect", gauge.collect)

    async def count(request, call_next):
        with gauge.labels(method=request.method, path=request.url.path).track_inprogress():
            return await call_next(request)

    async def predict(request):
        try:
            return JSONResponse(handler(await request.json()))
        except Exception as error:
            return JSONResponse({"detail": str(error)}, 400 if isinstance(error, ValueError) else 500)

    health = Route("/health", lambda _: JSONResponse({"status": "ok"}))
    app = Starlette(routes=[health], middleware=[Middleware(BaseHTTPMiddleware, dispatch=count)])
    _install(monkeypatch, "hf_serve.server", app=app)
    _install(monkeypatch, "hf_serve.middleware.prometheus", REQUEST_IN_PROGRESS=gauge)
    handler = load_handler(folder, "handler")
    app.router.routes.append(Route("/", predict, methods=["POST"]))
    return app, handler


def _install(monkeypatch, name, **names):
    module = ModuleType(name)
    vars(module).update(names)
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(sys, "path", list(sys.path))  # handler.py adds to it


@contextmanager
def hosted(app, handler):
    with (
        listen("127.0.0.1", 0) as listener,
        running(app, ServerState(Settings(drain_timeout=1)), listener),
        httpx.Client(base_url=url_of(listener), timeout=20, trust_env=False, verify=False) as http,
    ):
        try:
            yield http
        finally:
            getattr(handler, "inner", handler).close()


def _card_faults(text):
    data = RepoCard(text).data.to_dict()
    for key in ("base_model", "datasets", "license"):
        names = data.get(key, [])
        for name in names if isinstance(names, list) else [names]:
            if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
                yield f'"{key}" with value "{name}" is not valid.'


class _Hub(BaseHTTPRequestHandler):
    """The calls of an upload. Every file is asked for inline, so none goes to large-file storage."""

    def do_GET(self):
        hub = self.server
        if "/resolve/" in self.path:
            return self._reply(206, hub.files[self.path.split("/", 5)[5]])
        siblings = [{"rfilename": path} for path in hub.files]
        about = {"id": "me/model", "private": hub.private, "sha": hub.head, "xetEnabled": False}
        return self._reply(200, about | {"siblings": siblings})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        if self.headers["authorization"] != "Bearer hf_write":
            return self._reply(401, {"error": "Invalid credentials"})
        if self.path == "/api/validate-yaml":
            errors = [{"message": message} for message in _card_faults(json.loads(body)["content"])]
            return self._reply(400 if errors else 200, {"errors": errors, "warnings": []})
        if "/commit/" in self.path and hub.commit_status != 200:
            return self._reply(hub.commit_status, {"error": "Not taken"})
        if self.path == "/api/repos/create":
            hub.created = json.loads(body)
            return self._reply(200, {"url": f"{hub.url}/me/{hub.created['name']}"})
        if "/preupload/" in self.path:
            asked = json.loads(body)
            patterns = asked.get("gitIgnore", hub.files.get(".gitignore", b"").decode()).split()
            ignored = {one["path"]: any(fnmatch(one["path"], f"{p}*") for p in patterns) for one in asked["files"]}
            modes = [{"path": path, "uploadMode": "regular", "shouldIgnore": ignored[path]} for path in ignored]
            return self._reply(200, {"files": modes})
        header, *lines = map(json.loads, body.splitlines())
        if header["value"].get("parentCommit", hub.head) != hub.head:
            return self._reply(412, {"error": "A commit has happened since."})
        values = {key: [line["value"] for line in lines if line["key"] == key] for key in ("file", "deletedFile")}
        added = {each["path"]: base64.b64decode(each["content"]) for each in values["file"]}
        for each in values["deletedFile"]:
            del hub.files[each["path"]]
        hub.files |= added
        hub.commits.append((self.path, added))
        hub.head = f"{len(hub.commits):040}"
        return self._reply(200, {"commitUrl": f"{hub.url}/me/model/commit/{hub.head}", "commitOid": hub.head})

    def _reply(self, status, value):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def hub_stand_in(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as hub:
        hub.url, hub.commits = f"http://127.0.0.1:{hub.server_port}", []
        hub.commit_status, hub.files, hub.private, hub.head = 200, {}, True, "0" * 40
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in ("constants", "file_download"):  # 0.30 keeps a copy
            monkeypatch.setattr(f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
