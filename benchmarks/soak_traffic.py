"""The requests that soak.py sends, a client that can hang up at any point, and what makes a reply right."""

import asyncio
import json
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import jsonschema

CACHE_TOKENS = 1024
WORDS = ("the", "river", "seven", "café", "quickly", "東京", "engine", "🙂", "under", "paper", "blue", "42", "asks")
SYSTEMS = [f"You are assistant {name}. " + "Answer in few words. " * 6 for name in "ABC"]
CHAT = "/v1/chat/completions"
ADMIN_KEY = "soak"
SWAPPED, PASSING = "swapped", "passing"  # adapters: one that is replaced, and one that comes and goes


@dataclass(frozen=True)
class Call:
    kind: str
    path: str
    body: bytes | None
    schema: Any = None
    hang_up: float | None = None  # seconds after sending
    half: bool = False  # send only half of the body


class Reply(NamedTuple):
    status: int
    body: str
    fingerprint: str  # of the version that says it answered


def json_call(kind: str, path: str, body: object, **options: Any) -> Call:
    return Call(kind, path, json.dumps(body).encode(), **options)


def _text(chance: random.Random, least: int, most: int) -> str:
    return " ".join(chance.choices(WORDS, k=chance.randint(least, most)))


def _chat(chance: random.Random, **more: Any) -> dict[str, Any]:
    system = [{"role": "system", "content": chance.choice(SYSTEMS)}]
    messages = [*system, {"role": "user", "content": _text(chance, 1, 6)}]
    more |= chance.choice(({}, {}, {"model": SWAPPED}))
    return {"messages": messages, "max_tokens": chance.randint(1, 30), "temperature": chance.choice((0, 0, 0.8))} | more


def _schema(chance: random.Random) -> dict[str, Any]:
    """Return a schema that hardly ever repeats, so that the cache of grammars must keep evicting."""
    fields = {
        f"n{chance.randrange(10_000)}": {"type": "integer", "minimum": 0, "maximum": 99},
        "c": {"enum": ["a", "b"]},
    }
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def _bad(chance: random.Random) -> Call:
    return chance.choice(
        [
            Call("bad", "/", b'{"inputs": "cut'),
            Call("bad", CHAT, b"\xff\xfe"),
            Call("bad", "/generate", b"[" * 500),
            json_call("bad", "/", {"inputs": "\ud800"}),
            json_call("bad", "/", {"inputs": "x", "parameters": {"temperature": -1}}),
            json_call("bad", "/generate_stream", {"inputs": "word " * 5000}),
            json_call("bad", "/v1/completions", {"prompt": [10**9]}),
            json_call("bad", CHAT, {"messages": [{"role": "nobody", "content": "x"}]}),
            json_call("bad", "/", {"inputs": "x", "parameters": {"grammar": {"type": "regex", "value": "(("}}}),
        ]
    )


PROBE = json_call(
    "probe", "/", {"inputs": "Tell me a story.", "parameters": {"temperature": 0.9, "seed": 7, "max_tokens": 24}}
)


def adapter_probe(name: str) -> Call:
    body = {"model": name, "prompt": SYSTEMS[0], "max_tokens": 24, "ignore_eos": True, "temperature": 0}
    return json_call(name, "/v1/completions", body)


def swap(name: str, path: str | None) -> Call:
    route = "/v1/load_lora_adapter" if path else "/v1/unload_lora_adapter"
    return json_call("swap", route, {"lora_name": name, "lora_path": path})


_WEIGHTS = {"plain": 14, "chat": 12, "stream": 26, "schema": 10, "long": 6, "several": 5, "bad": 13, "disconnect": 14}


def mixed(chance: random.Random) -> Call:
    if chance.random() < 0.1:
        return adapter_probe(chance.choice((SWAPPED, PASSING)))
    [kind] = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
    short = {"max_new_tokens": chance.randint(1, 40)}
    match kind:
        case "plain" if chance.random() < 0.1:  # replies that outgrow the blocks they started with
            return json_call(kind, "/v1/completions", {"prompt": "a", "n": 3, "max_tokens": 70, "ignore_eos": True})
        case "plain":
            extra = chance.choice(({}, {"stop": ["e"]}, {"decoder_input_details": True}, {"repetition_penalty": 1.3}))
            return json_call(kind, "/generate", {"inputs": _text(chance, 1, 12), "parameters": short | extra})
        case "chat":
            return json_call(kind, CHAT, _chat(chance, logprobs=chance.random() < 0.3))
        case "stream" if chance.random() < 0.5:
            return json_call(kind, CHAT, _chat(chance, stream=True))
        case "stream":
            return json_call(kind, "/generate_stream", {"inputs": _text(chance, 1, 12), "parameters": short})
        case "schema":
            form = {"type": "json_schema", "json_schema": {"name": "s", "schema": (schema := _schema(chance))}}
            return json_call(kind, CHAT, _chat(chance, response_format=form, max_tokens=300), schema=schema)
        case "long":
            return json_call(kind, "/", {"inputs": _text(chance, 150, 700), "parameters": short | {"truncate": 900}})
        case "several":
            parameters = {"max_new_tokens": 6, "temperature": 1, "best_of": chance.randint(1, 2)}
            return json_call(kind, "/", {"inputs": [_text(chance, 1, 6) for _ in range(3)], "parameters": parameters})
        case "disconnect":
            body = _chat(chance, stream=chance.random() < 0.7, max_tokens=200, ignore_eos=True)
            return json_call(kind, CHAT, body, hang_up=chance.choice((0, 0.05, 0.5, 2)), half=chance.random() < 0.1)
    return _bad(chance)


async def request(port: int, call: Call, name: str) -> Reply | None:
    """Send a call, and return its reply, or None after hanging up. Raise if the reply breaks off."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        method, body = "GET" if call.body is None else "POST", call.body or b""
        head = f"{method} {call.path} HTTP/1.1\r\nHost: soak\r\nX-Request-Id: {name}\r\nContent-Length: {len(body)}"
        head += f"\r\nAuthorization: Bearer {ADMIN_KEY}" if call.kind == "swap" else ""
        writer.write(f"{head}\r\n\r\n".encode() + body[: len(body) // 2 if call.half else None])
        if call.hang_up is None:
            return await _read(reader)
        try:
            # Hang up after the delay, or at a stream's first token if that comes sooner.
            await asyncio.wait_for(reader.readuntil(b"data: "), call.hang_up)
        except TimeoutError:
            await writer.drain()
        return None
    finally:
        writer.close()


async def _read(reader: asyncio.StreamReader) -> Reply:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().lower().split("\r\n")
    headers = dict(line.split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    while "content-length" not in headers and (size := int(await reader.readuntil(b"\r\n"), 16)):
        body += (await reader.readexactly(size + 2))[:-2]
    return Reply(int(first.split()[1]), body.decode(), headers.get("x-model-fingerprint", ""))


def fault_in(call: Call, status: int, body: str) -> str | None:
    if call.kind == PASSING and status == 404:
        return None
    if status not in ((400, 422) if call.kind == "bad" else (200,)):
        return f"status {status}"
    try:
        if call.kind == "bad":
            return None if json.loads(body)["error"] else "no message"
        if call.kind == "stream":
            return _fault_in_stream(call, [line[6:] for line in body.split("\n\n") if line.startswith("data: ")])
        reply = json.loads(body)
        if call.schema:
            jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), call.schema)
        if call.kind == "several" and len(reply) != 3:
            return "not one reply for each input"
    except (ValueError, LookupError, jsonschema.ValidationError) as error:
        return type(error).__name__
    return None


def _fault_in_stream(call: Call, events: list[str]) -> str | None:
    if call.path == CHAT:
        if events.pop() != "[DONE]":
            return "no [DONE]"
        ends = [json.loads(event)["choices"][0]["finish_reason"] is not None for event in events]
    else:
        ends = [json.loads(event)["generated_text"] is not None for event in events]
    return None if sum(ends) == 1 and ends[-1] else f"{sum(ends)} endings"
