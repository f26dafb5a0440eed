"""Decoding speed under a JSON Schema as a share of the free speed, and what compiling costs another caller.

usage: python benchmarks/grammar.py [MODEL]
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

from handrail.core.prompt import Text
from handrail.core.request import Grammar, Request
from handrail.core.sampling import SamplingParams
from handrail.service.assembly import load_service
from handrail.service.local import LocalService

TOKENS, ROUNDS = 40, 5
PROMPT = Text("List ten invented people as JSON, each with a name, an age and a sentence about them.")
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}, "about": {"type": "string"}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
PEOPLE = Grammar("json_schema", {"type": "array", "items": PERSON, "minItems": 10})
WIDE = Grammar("json_schema", {"properties": {f"key{at}": {"type": "string"} for at in range(1000)}})


def query(grammar: Grammar | None, tokens: int = TOKENS) -> Request:
    return Request(PROMPT, SamplingParams(max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False), grammar)


def speed(service: LocalService, grammar: Grammar | None, batch: int) -> float:
    """Return the batch's tokens a second, counted from the first token on."""
    replies = service.generate([query(grammar)] * batch)
    seconds = max(one.timing.finished for one in replies) - min(one.timing.first_token for one in replies)
    return sum(len(one.tokens) - 1 for one in replies) / seconds


def longest_pause(service: LocalService, grammar: Grammar | None) -> str:
    """Describe the longest pause in an unconstrained stream while another thread prepares a request with `grammar`."""

    def prepare() -> float:
        start = time.perf_counter()
        service.prepare([query(grammar)])
        return time.perf_counter() - start

    with ThreadPoolExecutor(1) as pool:
        moments, other = [], None
        for _ in service.outputs(service.prepare([replace(query(None, 400), stream=True)])):
            moments.append(time.perf_counter())
            other = other or pool.submit(prepare)
            if other.done() and len(moments) > TOKENS:
                break
    pause = max(after - before for before, after in pairwise(moments))
    return f"took {other.result() * 1000:.0f} ms; longest pause in another stream {pause * 1000:.0f} ms"


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Drafts would hide the cost of the masks.
    service = load_service(model, {"speculation": False})
    for name, grammar in (("no grammar", None), ("first grammar", PEOPLE), ("1,000 properties", WIDE)):
        print(f"{name}: {longest_pause(service, grammar)}")
    for batch in (1, 4):
        pairs = [(speed(service, PEOPLE, batch), speed(service, None, batch)) for _ in range(ROUNDS)]
        ratios = [formed / free for formed, free in pairs]
        free = statistics.median(free for _, free in pairs)
        spread = f"{min(ratios):.0%} to {max(ratios):.0%}"
        print(f"batch {batch}: {statistics.median(ratios):.0%} ({spread}) of {free:.0f} free tokens/s")
    service.close()


if __name__ == "__main__":
    main()
