"""A live server on loopback, and a model that says what it is told to, so that a test knows the right reply."""

import json
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import httpx
import numpy as np
import openai

from handrail.core.runner import RunnerCapabilities, RunnerOutput
from handrail.core.settings import Settings
from handrail.runners.sampling.host import sample
from handrail.server.app import create_app
from handrail.server.process import listen, running, url_of
from handrail.server.state import ServerState
from handrail.service.hooks.methods import Hooks
from handrail.service.hooks.service import HookedService
from handrail.service.local import LocalService

CONTEXT = 8192
END = "<|im_end|>"


class Parrot:
    """Wants to write what follows the last `say:` in its prompt, and then to stop. Failing that, it prefers newlines.

    It fails at the word ` boom`, and takes the engine down at ` die`. The sampler and all above it are the real ones.
    """

    def __init__(self, checkpoint):
        self.capabilities = RunnerCapabilities("parrot", num_blocks=8192, max_batched_tokens=CONTEXT, paged=False)
        self.pause = 0.0
        self.open = threading.Event()
        self.open.set()
        self._tokenizer = checkpoint.tokenizer
        self._scripts = {}
        self._logits = np.zeros((1, checkpoint.vocab_size), np.float32)
        for liking, text in enumerate((END, "1", ",", "]", "}", '"', "\n"), 1):
            self._logits[0, self._ids(text)] = liking
        [self._boom], [self._die] = self._ids(" boom"), self._ids(" die")

    def run(self, works):
        self.open.wait(20)
        time.sleep(self.pause)
        return [self._outcome(work) for work in works]

    def release(self, sequence):
        self._scripts.pop(sequence, None)

    def close(self):
        pass

    def _ids(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _outcome(self, work):
        prompt = work.request.prompt_token_ids
        if work.sequence not in self._scripts:
            text = self._tokenizer.backend_tokenizer.decode(prompt, skip_special_tokens=False)
            _, told, words = text.rpartition("say:")
            self._scripts[work.sequence] = self._ids(words.partition(END)[0] + END) if told else []
        wanted = self._scripts[work.sequence][len(work.token_ids) - len(prompt) :][:1]
        if wanted == [self._die]:
            raise SystemExit("the parrot died")
        if wanted == [self._boom]:
            return RunnerOutput(error=RuntimeError("the parrot choked"))
        logits = self._logits.repeat(work.logit_rows, axis=0)
        logits[-1:, wanted] = 50
        return sample(work, logits)


def parrot_service(checkpoint, **settings):
    parrot = Parrot(checkpoint)
    changed = replace(checkpoint, name="parrot", context_length=CONTEXT, settings=Settings(**settings))
    return LocalService(changed, parrot, {"runner": "parrot"}), parrot


@dataclass
class Live:
    url: str
    state: ServerState
    http: httpx.Client

    @property
    def engine(self):
        return self.state.service.engine_status()

    def sdk(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def events(self, path, **body):
        reply = self.post(path, **body)
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream"), reply.text
        return events_of(reply.text)

    def send(self, path, body, length=None, buffer=None):
        """Post over a bare socket, which the test may leave unread or close."""
        connection = socket.socket()
        connection.settimeout(20)
        if buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
        connection.connect(("127.0.0.1", httpx.URL(self.url).port))
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


@contextmanager
def serving(service, wrap=create_app, custom=None, port=0, **settings):
    """`settings` are the server's own, which need no second service. With no service, the model is still loading."""
    service = HookedService(service, Hooks(service.close, custom), ExitStack()) if custom else service
    state = ServerState.from_service(service) if service else ServerState(Settings())
    state.settings = Settings(**state.settings.model_dump(exclude_unset=True) | {"drain_timeout": 1} | settings)
    with (
        listen("127.0.0.1", port) as listener,
        httpx.Client(base_url=url_of(listener), timeout=20, trust_env=False, verify=False) as http,
        running(wrap(state), state, listener),
    ):
        yield Live(url_of(listener), state, http)


def events_of(text):
    data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def say(words):
    return [{"role": "user", "content": f"say:{words}"}]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
