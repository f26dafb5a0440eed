"""The second part of soak.py, in which the served model itself is replaced again and again while callers ask it."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from soak_traffic import CHAT, SYSTEMS, Reply, json_call, request

CANARY_SHARE, CANARY_BOUNDS = 0.1, (0.08, 0.12)
STEP_EVERY = 10  # requests between two of the operator's steps
USERS = 50
_TEXT_KEYS = ("generated_text", "text", "content")
_LENGTH = {"max_new_tokens": 8, "ignore_eos": True}
_QUESTIONS = (
    ("/", {"inputs": SYSTEMS[0], "parameters": _LENGTH}),
    ("/generate_stream", {"inputs": SYSTEMS[1], "parameters": _LENGTH}),
    (CHAT, {"messages": [{"role": "user", "content": SYSTEMS[2]}], "stream": True, **_LENGTH}),
    ("/v1/messages", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "ignore_eos": True}),
)


@dataclass
class _Run:
    port: int
    callers: int
    expected: dict[tuple[str, str], str] = field(default_factory=dict)  # the text, by fingerprint and route
    faults: Counter[str] = field(default_factory=Counter)
    steps: Counter[str] = field(default_factory=Counter)

    async def step(self, name: str, **body: Any) -> None:
        reply = await request(self.port, json_call("swap", f"/v1/versions/{name}", body), "step")
        self.steps[name] += 1
        if not reply or reply.status != 200:
            self.faults[f"{name}: {reply and reply.body}"] += 1

    async def learn_live_version(self) -> str:
        """Note what the live version answers while it is asked alone, and return its fingerprint."""
        for path, body in _QUESTIONS:
            reply = await request(self.port, json_call("version", path, body), "alone")
            assert reply and reply.status == 200, reply
            self.expected[reply.fingerprint, path] = _text(reply)
        return reply.fingerprint

    async def ask(self, number: int, user: str | None) -> str:
        """Send one request, check its answer, and return the fingerprint that it names."""
        path, body = _QUESTIONS[number % len(_QUESTIONS)]
        try:
            async with asyncio.timeout(300):
                reply = await request(self.port, json_call("version", path, body | {"user": user}), "rollout")
        except (OSError, EOFError) as error:
            self.faults[type(error).__name__] += 1
            return ""
        assert reply
        if reply.status != 200:
            self.faults[f"status {reply.status}"] += 1
        elif _text(reply) != self.expected.get((reply.fingerprint, path)):
            self.faults[f"{path}: not the answer of {reply.fingerprint}"] += 1
        return reply.fingerprint

    async def traffic(self, total: int, steps: Iterator[tuple[str, dict[str, Any]]] | None = None) -> Counter[str]:
        """Send `total` requests, and count their fingerprints. With `steps`, take those and name some users too."""
        numbers, seen, one_at_a_time = iter(range(total)), Counter[str](), asyncio.Lock()

        async def caller() -> None:
            for number in numbers:
                if steps and number % STEP_EVERY == 0:
                    async with one_at_a_time:
                        name, body = next(steps)
                        await self.step(name, **body)
                fingerprint = await self.ask(number, f"user-{number % USERS}" if steps and number % 3 == 0 else None)
                seen[fingerprint] += 1

        await asyncio.gather(*(caller() for _ in range(self.callers)))
        return seen


def _text(reply: Reply) -> str:
    """Return all the generated text in a reply or a stream of any protocol."""
    texts: list[str] = []
    events = [line[6:] for line in reply.body.split("\n") if line.startswith("data: {")]
    for event in events or [reply.body]:
        json.loads(event, object_hook=lambda it: texts.extend(filter(None, map(it.get, _TEXT_KEYS))))
    return "".join(text for text in texts if isinstance(text, str))


def _steps(paths: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield an operator's steps without end. Each round goes through both adapters and back to the first model."""
    for first, second in cycle([paths, paths[::-1]]):
        yield "load", {"path": first, "share": CANARY_SHARE}
        yield "promote", {"share": 0.5}
        yield "promote", {}
        yield "load", {"path": second, "shadow": True}
        yield "promote", {"share": 0.5}
        yield "rollback", {}
        yield "rollback", {}


async def soak_rollouts(port: int, paths: list[str], total: int, callers: int) -> dict[str, bool]:
    """Send `total` requests under a canary, and as many again under changing versions. Return the verdicts."""
    run = _Run(port, callers)
    fingerprints = [await run.learn_live_version()]
    for path in paths:
        await run.step("load", path=path, share=1)
        fingerprints.append(await run.learn_live_version())
        await run.step("rollback")
    await run.step("load", path=paths[0], share=CANARY_SHARE)
    share = (await run.traffic(total))[fingerprints[1]] / total
    await run.step("rollback")
    run.steps.clear()
    seen = await run.traffic(total, _steps(paths))
    answers = len(set(run.expected.values()))
    return {
        f"three versions gave {answers} different answers on four routes": answers == 3 * len(_QUESTIONS),
        f"a {CANARY_SHARE:.0%} canary got {share:.2%} of {total:,} requests": (
            CANARY_BOUNDS[0] <= share <= CANARY_BOUNDS[1]
        ),
        f"over the steps {dict(run.steps)}, the versions answered {[seen[each] for each in fingerprints]} requests": (
            all(seen[each] for each in fingerprints)
        ),
        f"{run.faults.total()} failed or had another version's answer {dict(run.faults) or ''}": not run.faults,
    }
