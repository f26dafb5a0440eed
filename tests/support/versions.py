"""Three versions of one adapter, each of which answers with its own name, and the routes that can ask them."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

from handrail import EndpointHandler
from tests.support.server import events_of, serving
from tests.support.uploads import upload_adapter

ADMIN = {"authorization": "Bearer root"}
HEADER = "x-model-fingerprint"
NAMES = ("alpha", "bravo", "gamma")
CHAT = [{"role": "user", "content": "Hello"}]
# Each generating route with a body, once for each way in which it answers.
BODIES = [
    ("/", {"inputs": "Hello"}),
    ("/", {"inputs": "Hello", "stream": True}),
    ("/predict", {"inputs": {"messages": CHAT}}),
    ("/invocations", {"instances": ["Hello"]}),
    ("/invocations", {"messages": CHAT}),
    ("/generate", {"inputs": "Hello"}),
    ("/generate_stream", {"inputs": "Hello"}),
    *(
        (path, body | {"stream": stream})
        for path, body in {
            "/v1/completions": {"prompt": "Hello"},
            "/v1/chat/completions": {"messages": CHAT},
            "/v1/responses": {"input": "Hello"},
            "/v1/messages": {"messages": CHAT, "max_tokens": 20},
        }.items()
        for stream in (False, True)
    ),
]


def train(root):
    """Write a base and the versions in `root`, and return peft's model for each."""
    models = {name: upload_adapter(root / name, root / "base", r=rank) for rank, name in enumerate(NAMES, 2)}
    for name in NAMES:
        toml = f'system_prompt = "Secret of {name}."\ngrammar = {{ type = "regex", value = "{name}" }}\n'
        (root / name / "handrail.toml").write_text(toml)
    return SimpleNamespace(root=root, models=models)


def copies(trained, folder):
    for name in NAMES:
        shutil.copytree(trained.root / name, folder / name)
    return folder


@contextmanager
def started(model, cls=EndpointHandler, **settings):
    with cls(model, **{"admin_key": "root", "served_name": "support"} | settings) as handler:
        with serving(handler._service) as live:
            yield live
        live.state.close()


def admin(live, step, status=200, **body):
    reply = live.http.post(f"/v1/versions/{step}", content=json.dumps(body, default=str), headers=ADMIN)
    assert reply.status_code == status, reply.text
    return {card["role"]: card for card in reply.json()["data"]} if status == 200 else reply.json()["error"]["message"]


def cards(live):
    return {card["role"]: card for card in live.http.get("/v1/versions", headers=ADMIN).json()["data"]}


def author(reply):
    """Return the name that a reply of any protocol spells."""
    assert reply.status_code == 200, reply.text
    texts = {}

    def gather(tree, key=None):
        if isinstance(tree, str):
            texts[key] = texts.get(key, "") + tree
        for name, value in (
            tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
        ):
            gather(value, name if isinstance(name, str) else key)

    gather(events_of(reply.text) or reply.json())
    [name] = {name for name in NAMES for text in texts.values() if name in text.lower()}
    return name


def ask(live, **body):
    return author(live.post("/", inputs="Hello", **body))
