"""Has a release write the files that test_release.py holds all later code to.

    git archive RELEASE src | tar -x -C OLD
    PYTHONPATH=OLD/src python -m tests.released.record tests/released/VERSION

The folder must already hold `model/`, a tiny model with its tokenizer. Never record a folder again: add another.
This file runs under each release as well as today's code, so it uses next to nothing of Handrail's insides.
"""

import importlib.util
import inspect
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import typer
from typer.testing import CliRunner

import handrail
from handrail.cli.app import app
from handrail.core.settings import Settings
from handrail.core.settings_sources import resolve_settings

BUNDLES = {
    "starter": ["--system-prompt", 'Say "grüezi".\n', "--stop", "END", "--clamp", '{"top_p": [0.1, 1]}'],
    **{
        name: ["--preset", name]
        for name in ("chatml_8bit", "inst_chat", "inst_from_hub", "json_extractor", "messages_4bit")
    },
}
JOBS = {
    "jsonl": ["--seed", "5"],
    "csv": ["--template", "Answer: {question}", "--stop", "END"],
}
_CHAT = [{"role": "user", "content": "Name a river."}]
_SAMPLED = {"max_new_tokens": 6, "temperature": 0.8, "top_p": 0.9, "seed": 7}
_PAYLOADS = {
    "text": {"inputs": "Hello", "parameters": _SAMPLED},
    "chats": {"inputs": [_CHAT, _CHAT], "parameters": {"max_new_tokens": 4, "do_sample": False, "seed": 1}},
}
_REQUESTS = {
    "handler": ("/", _PAYLOADS["chats"]),
    "details": ("/", {"inputs": "Hi", "parameters": _SAMPLED | {"details": True, "top_n_tokens": 2}}),
    "grammar": ("/", {"inputs": "Hi", "parameters": {"grammar": {"type": "regex", "value": "[0-9]{3}"}}}),
    "refusal": ("/", {"inputs": "Hi", "parameters": {"top_p": 7}}),
    "generate": ("/generate", {"inputs": "Hi", "parameters": _SAMPLED | {"decoder_input_details": True}}),
    "generate_stream": ("/generate_stream", {"inputs": "Hi", "parameters": _SAMPLED | {"max_new_tokens": 2}}),
    "tokenize": ("/tokenize", {"inputs": "Hi"}),
    "instances": ("/invocations", {"instances": ["Hi"], "parameters": {"max_new_tokens": 4}}),
    "chat": ("/v1/chat/completions", {"messages": _CHAT, "max_tokens": 3, "seed": 3, "n": 2, "logprobs": True}),
    "chat_stream": ("/v1/chat/completions", {"messages": _CHAT, "max_tokens": 1, "seed": 3, "stream": True}),
    "chat_refusal": ("/v1/chat/completions", {"messages": _CHAT, "temperature": 9}),
    "completion": ("/v1/completions", {"prompt": "Once", "max_tokens": 6, "temperature": 0}),
}
# These keys must stay, and their values may differ from run to run or be worded better.
_VARYING = {"created", "system_fingerprint", "cached_tokens", "model", "error", "message"}


def run(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def interface():
    """Names as keys throughout, since later code may have more of them."""
    handler = handrail.EndpointHandler
    methods = [name for name in vars(handler) if not re.match("_[a-z]", name) and callable(getattr(handler, name))]
    root = typer.main.get_command(app)
    return {
        "classes": {
            name: {base.__name__: True for base in value.__mro__}
            for name in handrail.__all__
            if isinstance(value := getattr(handrail, name), type)
        },
        "signatures": {name: _parameters(getattr(handler, name)) for name in methods},
        "settings": Settings().model_dump(mode="json"),
        "commands": {name: _flags(command) for name, command in {"handrail": root, **root.commands}.items()},
    }


def _parameters(function):
    return {
        each.name: f"{place} {each.kind.name} {'required' if each.default is each.empty else repr(each.default)}"
        for place, each in enumerate(inspect.signature(function).parameters.values())
    }


def _flags(command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = {f"argument {place}": "required" if each.required else "optional" for place, each in enumerate(arguments)}
    for option in (each for each in command.params if each not in arguments):
        kind = "switch" if option.is_flag else "value"
        flags |= dict.fromkeys([*option.opts, *option.secondary_opts], f"{kind}, default {option.default}")
    return flags


def server_surface(model):
    with _served(model) as client:
        replies = {name: _reply(client.post(path, json=body)) for name, (path, body) in _REQUESTS.items()}
        paths = client.get("/openapi.json").json()["paths"]
        return {
            "routes": {path: dict.fromkeys(methods) for path, methods in paths.items()},
            "info": dict.fromkeys(client.get("/info").json()),
            "metrics": dict(re.findall(r"^# TYPE (\w+) (\w+)", client.get("/metrics").text, re.MULTILINE)),
            "replies": replies,
        }


@contextmanager
def _served(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "handrail", "serve", str(model), "--port", str(port), "--threads", "1"]
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 200
            while not _is_ready(client):
                assert process.poll() is None and time.monotonic() < deadline, "the server did not start"
                time.sleep(0.1)
            yield client
        finally:
            process.kill()


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").status_code == 200
    return False


def _reply(response):
    kind = response.headers["content-type"].partition(";")[0]
    texts = re.findall("^data: (.*)", response.text, re.MULTILINE) if kind == "text/event-stream" else [response.text]
    bodies = [text if text == "[DONE]" else json.loads(text, object_hook=_steady) for text in texts]
    return {"status": response.status_code, "type": kind, "bodies": bodies}


def _steady(fields):
    varying = _VARYING | ({"id"} if isinstance(fields.get("id"), str) else set())
    return {name: "..." if name in varying and not isinstance(value, dict) else value for name, value in fields.items()}


def bundle_behaviour(folder):
    """Through the bundle's own handler.py, on the Handrail that is imported already."""
    spec = importlib.util.spec_from_file_location("handler", folder / "handler.py")
    with patch.object(sys, "path", list(sys.path)):
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    with module.EndpointHandler(str(folder), quantize="none", threads=1) as handler:
        replies = {name: handler(payload) for name, payload in _PAYLOADS.items()}
    settings = resolve_settings({}, folder / "handrail.toml")
    return {"settings": settings.model_dump(mode="json", exclude_unset=True), "replies": replies}


def run_job(model, folder, kind):
    return run("batch", model, folder / f"in.{kind}", folder / f"out.{kind}", "--threads", "1", *JOBS[kind])


def _record_bundles(release, scratch):
    behaviours = {}
    for name, flags in BUNDLES.items():
        folder = shutil.copytree(release / "model", scratch / name)
        (folder / "requirements.txt").write_text("einops  # mine\n")
        run("bundle", folder, *flags)
        behaviours[name] = bundle_behaviour(folder)
        (kept := release / "bundles" / name).mkdir(parents=True)
        for file in ("handler.py", "handrail.toml", "requirements.txt"):
            shutil.copy(folder / file, kept)
        # The code in it is large, and only the comment tells `bundle` that the archive is its own.
        with zipfile.ZipFile(folder / "handrail.zip") as full, zipfile.ZipFile(kept / "handrail.zip", "w") as empty:
            empty.comment = full.comment
    return behaviours


def _record_jobs(release, scratch):
    """The settings and the table are saved as Windows programs save them."""
    (folder := release / "jobs").mkdir()
    (folder / "handrail.toml").write_text("max_new_tokens = 6\ntemperature = 0.9\n", "utf-8-sig", newline="\r\n")
    rows = [{"id": n, "inputs": "" if n == 1 else f"Grüße {n}", "top_k": 20} for n in range(8)]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = "Tickets\n\nId;Question\n" + "".join(f'{n};"Grüße;\n{n}"\n' for n in range(8))
    (folder / "in.csv").write_text(table, "utf-16", newline="\r\n")
    model = shutil.copytree(release / "model", scratch / "model")
    shutil.copy(folder / "handrail.toml", model)
    for kind in JOBS:
        run_job(model, folder, kind)
        whole = (folder / f"out.{kind}").read_bytes()
        (folder / f"whole.{kind}").write_bytes(whole)
        (folder / f"out.{kind}").write_bytes(whole[: len(whole) // 2])


def main(release):
    with tempfile.TemporaryDirectory() as scratch:
        _record_jobs(release, Path(scratch))
        records = {
            "interface": interface(),
            "server": server_surface(release / "model"),
            "bundles": _record_bundles(release, Path(scratch)),
        }
    for name, record in records.items():
        (release / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
