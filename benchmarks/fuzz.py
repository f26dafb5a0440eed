"""Mutates valid input to each parser that Handrail has of its own. Anything but a result or a refusal is a finding.

usage: python -m benchmarks.fuzz [--seconds 10] [--seed 0] [TARGET ...]

From the repository's root, with the `test` extra. The seconds are CPU time, for each target.
"""

import argparse
import copy
import json
import logging
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from handrail.batch.formats import Csv, JsonLines
from handrail.core.errors import BatchError, InputError, LoadError
from handrail.core.output import join_outputs
from handrail.core.output_format import OutputFormat
from handrail.core.prompt import Tool, ToolUse
from handrail.core.settings import Settings
from handrail.core.settings_sources import resolve_settings, value_from_text
from handrail.data.mapping import ColumnMapping
from handrail.data.source import Source
from handrail.outputs.detokenizer import IncrementalDetokenizer, Vocabulary
from handrail.outputs.regions import COMMON_CALLS, FORMATS, THINK
from handrail.protocols import anthropic, handler, openai, tgi
from handrail.protocols.base import encode_json
from handrail.repo.tensor_files import tensors_in
from handrail.server.body import parse_json
from tests.support import templates, tokenizers
from tests.support.scripted import scripted

Trial = Callable[[], None]

ODD = (
    *(None, True, False, 0, 1, 2, -1, 0.5, 1e-320, 1e308, 2**31, 2**63, 2**64, 10**400, float("nan"), float("inf")),
    *("", " ", "0", "1e999", "true", "\0", "\ud800", "é🙂", "<|open|>", "{", "{}", "[]", "{input}", "#", "x" * 300),
    *([], {}, [[]], [None], [{}], [1], [""], {"": ""}, {"type": []}, {"$ref": "#"}, {"1": 1}),
)
SCRAPS = (*(bytes([byte]) for byte in b"\0\xff\x80\"'\\,;\t\r\n[]{}=:-9 "), b"9" * 5000, b"[" * 2000, b"\xef\xbb\xbf")
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^a+$"}, "b": {"enum": [1]}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
CHAT = [
    {"role": "system", "content": [{"type": "text", "text": "s"}]},
    {"role": "user", "content": "u", "name": "n"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "r"},
    {"role": "tool", "content": "t", "tool_call_id": "1"},
]
SHARED = {"temperature": 0.5, "top_p": 0.9, "seed": 1, "stop": ["x"], "logit_bias": {"5": 1}, "presence_penalty": 1}
OURS = SHARED | {"top_k": 5, "min_p": 0.1, "typical_p": 0.9, "repetition_penalty": 1.1, "truncate": 200}
OURS |= {"details": True, "top_n_tokens": 2, "min_new_tokens": 1, "no_repeat_ngram_size": 2, "return_full_text": True}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}]
FORMAT = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "b"}]},
    {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
    {"type": "custom_tool_call_output", "call_id": "1", "output": "c"},
]
CUSTOM = {"type": "custom", "name": "g", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
OFFERED = [{"type": "namespace", "name": "n", "tools": [TOOLS[0]["function"]]}, CUSTOM]
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "g"}]}
BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "s"},
    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
]
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": BLOCKS},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b", "is_error": True}]},
]
FORCED = {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "tool", "name": "f"}}
BODIES = (
    (handler.HandlerRequest, {"inputs": ["a", CHAT[1:2]], "parameters": OURS | {"best_of": 2}}),
    (handler.HandlerRequest, {"messages": CHAT, "stream": True, "max_tokens": 2}),
    (handler.VertexRequest, {"instances": ["a", {"inputs": "b", "parameters": {"top_k": 1}}], "parameters": SHARED}),
    (tgi.GenerateRequest, {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": SCHEMA}}}),
    (tgi.CompatGenerateRequest, {"inputs": "a", "parameters": OURS | {"decoder_input_details": True}}),
    (tgi.GenerateStreamRequest, {"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "a+"}}}),
    (
        openai.ChatCompletionRequest,
        {"messages": CHAT, "tools": TOOLS, "tool_choice": {"function": {"name": "f"}}} | STREAM,
    ),
    (openai.ChatCompletionRequest, {"messages": CHAT[:2], "response_format": FORMAT, "chat_template_kwargs": {"a": 1}}),
    (openai.ChatCompletionRequest, {"messages": CHAT[:2], "n": 2, "logprobs": True, "top_logprobs": 2} | SHARED),
    (openai.CompletionRequest, {"prompt": [[7, 8], "a"], "echo": True, "logprobs": 1, "best_of": 2} | SHARED),
    (openai.CompletionRequest, {"prompt": "a", "n": 2, "logprobs": 1} | STREAM),
    (openai.ResponsesRequest, {"input": ITEMS, "tools": OFFERED, "tool_choice": ALLOWED} | STREAM),
    (openai.ResponsesRequest, {"input": "a", "text": {"format": FORMAT}, "reasoning": {"effort": "low"}} | SHARED),
    (anthropic.MessagesRequest, {"messages": TURNS, "system": [{"text": "s"}], "stream": True} | FORCED),
    (anthropic.MessagesRequest, {"messages": TURNS[:1], "thinking": {"type": "enabled", "budget_tokens": 9}}),
)


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutated(chance: random.Random, value: Any) -> Any:
    value = copy.deepcopy(value)
    for _ in range(chance.choice((1, 1, 2, 3))):
        if found := list(places(value)):
            (parent, key), (other, other_key), roll = chance.choice(found), chance.choice(found), chance.random()
            if roll < 0.1:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(other[other_key] if roll < 0.25 else chance.choice(ODD))
    return value


def damaged(chance: random.Random, data: bytes) -> bytes:
    for _ in range(chance.randint(1, 4)):
        place = chance.randrange(len(data) + 1)
        data = data[:place] + chance.choice(SCRAPS) + data[place + chance.choice((0, 1, 1, 5)) :]
    return data


def protocols(chance: random.Random, _: Path) -> Iterator[tuple[object, Trial]]:
    """Yield trials that take a mutated request body through parsing, the template and the engine to a response."""
    service, _ = scripted(tokenizers.build(template=templates.turns()), max_new_tokens=3)

    def trial() -> None:
        with suppress(InputError):
            parsed = protocol.parse(parse_json(body), service.settings)
            prepared = service.prepare(parsed.to_requests(service.settings))
            short = [replace(one.engine_request, params=one.params.replace(max_new_tokens=3)) for one in prepared]
            prepared = [replace(one, engine_request=each) for one, each in zip(prepared, short, strict=True)]
            outputs = list(service.outputs(prepared))
            wholes = [join_outputs([one for one in outputs if one.index == index]) for index in range(len(prepared))]
            if prepared[0].request.stream:
                encode = parsed.stream_encoder(prepared)
                for output in outputs:
                    encode(output, wholes[output.index] if output.finished else None)
            else:
                encode_json(parsed.to_response(wholes, service.settings))

    with closing(service):
        while True:
            protocol, valid = chance.choice(BODIES)
            body = json.dumps(valid if (whole := chance.random() < 0.1) else mutated(chance, valid)).encode()
            body = damaged(chance, body) if whole else body
            yield (protocol.__name__, body), trial


def replies(chance: random.Random, _: Path) -> Iterator[tuple[object, Trial]]:
    """Yield trials that check that stop strings, reasoning and tool calls parse alike however a reply is tokenised."""
    tokenizer = tokenizers.build()
    vocabulary = Vocabulary(tokenizer)
    single = {vocabulary.utf8(id): id for id in range(len(tokenizer))}
    scraps = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<think>", "</think>", "```json", "END"]
    scraps += ['{"name": "weather", "arguments": {"city": "x"}}', '{"name": "weather"', ', "parameters": ', " EN"]
    scraps += [*FORMATS, "<function=weather>", "</function>", "city>", "</parameter>", "[weather(", "city='x')]"]
    scraps += [', "arguments": ', '"\\ud800"', "NaN", "1e999", "9" * 4400, "[" * 1100, "{}", *'{}[]",:\\ \né🙂']

    def read(ids: list[int]) -> tuple[str, str, list[tuple[str, str]]]:
        reply = IncrementalDetokenizer(vocabulary, (), stop=stops, strip=strip, output_format=form)
        pieces = [*map(reply.push, ids), reply.finish()]
        calls = join_outputs(pieces).tool_calls
        text, thought = "".join(piece.text for piece in pieces), "".join(piece.reasoning for piece in pieces)
        return text, thought, [(call.name, call.arguments) for call in calls]

    def trial() -> None:
        found = read(tokenizer.encode(text, add_special_tokens=False))
        assert found == read([single[bytes([byte])] for byte in text.encode()]), "depends on the tokens"
        assert not any(stop in found[0] for stop in stops), "a stop string leaked"
        assert all(name == "weather" for name, _ in found[2]), "an unknown tool"
        json.dumps(found, ensure_ascii=False).encode()

    while True:
        text = "".join(chance.choices(scraps, [0.05 if len(s) > 99 else 1 for s in scraps], k=chance.randint(1, 9)))
        stops, strip = chance.choice(((), ("END",), ("é🙂", " \n", "D<"))), chance.random() < 0.5
        tools = chance.choice((None, *(ToolUse((Tool("weather"),), parallel=many) for many in (True, False))))
        known = chance.choice(list(FORMATS.values()))
        regions = tuple(region for region in (*known, THINK, *COMMON_CALLS) if tools or region.kind != "tool_calls")
        form = OutputFormat(regions=regions, opened=chance.choice((None, THINK)), tool_use=tools)
        yield (text, stops, strip, form), trial


def weights(chance: random.Random, folder: Path) -> Iterator[tuple[object, Trial]]:
    shapes = {"a": ("F32", [2, 2], [0, 16]), "b": ("BF16", [4], [16, 24]), "empty": ("F32", [0, 3], [24, 24])}
    valid = {name: dict(zip(("dtype", "shape", "data_offsets"), entry, strict=True)) for name, entry in shapes.items()}

    def trial() -> None:
        with suppress(LoadError):
            for stored in tensors_in(folder / "weights").values():
                assert tuple(stored.read().shape) == stored.shape

    while True:
        header = json.dumps(mutated(chance, valid | {"__metadata__": {"format": "pt"}})).encode()
        header = damaged(chance, header) if chance.random() < 0.3 else header
        data = len(header).to_bytes(8, "little") + header + bytes(24)
        (folder / "weights").write_bytes(damaged(chance, data) if chance.random() < 0.1 else data)
        yield header, trial


def settings(chance: random.Random, folder: Path) -> Iterator[tuple[object, Trial]]:
    toml = (
        b'format_version = 1\nstop = ["a"]\ntemperature = 0.5\nprompt_template = "{input}"\n[clamp]\ntop_p = [0, 1]\n'
    )
    valid = {"clamp": {"top_k": [1, 2]}, "stop": ["a"], "reply_keys": ["generated_text"], "do_sample": True}

    def trial() -> None:
        with suppress(LoadError):
            resolve_settings(*sources).model_dump(mode="json")

    while True:
        name, value = chance.choice(list(Settings.model_fields)), chance.choice(ODD)
        text = damaged(chance, json.dumps(value).encode()).decode(errors="surrogateescape")
        (folder / "handrail.toml").write_bytes(written := damaged(chance, toml))
        config = mutated(chance, {"temperature": 1, "stop_strings": ["a"], "num_beams": 1, "do_sample": True})
        sources = chance.choice(
            (({name: value},), (mutated(chance, valid),), ({}, folder / "handrail.toml"), ({}, None, config))
        )
        yield (sources, written), trial
        yield (name, text), lambda name=name, text=text: value_from_text(name, text)


def files(chance: random.Random, folder: Path) -> Iterator[tuple[object, Trial]]:
    samples = {
        "in.csv": b'Title\n\nid;prompt;parameters\n1;"a\n""b""";"{""top_k"": 1}"\n2;c;\n',
        "in.jsonl": b'{"id": 1, "inputs": "a", "parameters": {"details": true}}\n{"id": [2], "inputs": ["b"]}\n',
    }

    def trial() -> None:
        with suppress(BatchError):
            source = Source.survey(folder / name, mapping)
            for form in (Csv(source), JsonLines()):
                written = b"".join(form.encode(row, {"generated_text": str(row.payload)}) for row in source.rows())
                found = map(form.inspect, form.records(line + b"\n" for line in written.split(b"\n")[:-1]))
                assert list(found) == [(number + 1, False) for number in range(source.count)], "cannot be resumed"

    while True:
        name, mapping = (
            chance.choice(list(samples)),
            chance.choice((ColumnMapping(), ColumnMapping("id"), ColumnMapping(template="{id}"))),
        )
        (folder / name).write_bytes(data := damaged(chance, samples[name]))
        yield (data, mapping), trial


TARGETS = {target.__name__: target for target in (protocols, replies, weights, settings, files)}


def fuzz(name: str, seconds: float, seed: int) -> int:
    findings: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder, closing(TARGETS[name](random.Random(seed), Path(folder))) as cases:
        next(cases)
        deadline, count = time.process_time() + seconds, 0
        while time.process_time() < deadline:
            (case, trial), count = next(cases), count + 1
            try:
                trial()
            except Exception as error:
                frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
                frame = [frames[-1], *(frame for frame in frames if "handrail" in frame.filename)][-1]
                place = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
                shown = f"{ascii(str(error))[:200]}\n    {ascii(case)[:900]}"
                findings[place] = min(findings.get(place, shown), shown, key=len)
    print(f"{name}: {count:,} cases, {len(findings)} findings")
    for place, shown in findings.items():
        print(f"  {place}: {shown}")
    return len(findings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable()
    sys.exit(sum(fuzz(name, arguments.seconds, arguments.seed) for name in arguments.targets or TARGETS) > 0)
