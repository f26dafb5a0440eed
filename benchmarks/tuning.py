"""What `handrail tune` gains, on chats that it never saw. The sides take turns in one run.

python -m benchmarks.tuning MODEL CHATS.jsonl --tuned FOLDER [--llama-cpp]
python -m benchmarks.tuning MODEL CHATS.jsonl --rounded FOLDER

Each row of CHATS.jsonl has `messages` that end with the reply.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.cpu import divergence
from benchmarks.engine import PARAGRAPHS, THINGS, chat
from benchmarks.peers.ours import Handrail
from handrail import EndpointHandler
from handrail.bench.local import DECODE
from handrail.core.prompt import Chat
from handrail.core.request import Request
from handrail.core.resources import available_cores

GREEDY = {"do_sample": False, "max_new_tokens": 128}


def timed(handler, chats, **parameters):
    """Return the seconds of one call, and its replies."""
    time.sleep(0.05)  # lets the other side's threads stop spinning
    began = time.perf_counter()
    replies = handler({"inputs": chats, "parameters": GREEDY | parameters})
    return time.perf_counter() - began, replies


def compare(title, plain, tuned, calls, **parameters):
    """Print how much faster `tuned` answers the calls than `plain` does."""
    results = {plain: [], tuned: []}
    for turn, chats in enumerate(calls):
        for side in (plain, tuned)[:: -1 if turn % 2 else 1]:
            results[side].append(timed(side, chats, **parameters))
    texts = [[each["generated_text"] for _, replies in results[side] for each in replies] for side in results]
    ratios = [one[0] / other[0] for one, other in zip(*results.values(), strict=True)]
    whole = sum(each[0] for each in results[plain]) / sum(each[0] for each in results[tuned])
    same = "equal" if texts[0] == texts[1] else "DIFFER"
    print(f"{title}: {whole:.2f}× in all, median {statistics.median(ratios):.2f}×, texts {same}", flush=True)


def drafts(arguments, chats):
    questions = [each[:-1] for each in chats]
    with EndpointHandler(arguments.model) as plain, EndpointHandler(arguments.tuned) as tuned:
        for side in (plain, tuned):
            timed(side, questions[-1:])
        compare("One caller", plain, tuned, [[each] for each in questions[: arguments.calls]])
        rest = questions[arguments.calls :]
        for size, count in ((4, 8), (16, 4)):
            compare(f"{size} at once", plain, tuned, [rest[n * size :][:size] for n in range(count)])
            rest = rest[size * count :] or questions
        if arguments.llama_cpp:
            against_llama_cpp(arguments.model, tuned, rest[: arguments.calls // 2])


def unlike_the_data(arguments):
    """A fine-tune answers any chat in its own style, so this gives it raw text to go on with."""
    starts = [" ".join(each.split()[:12]) for each in (*PARAGRAPHS, *(f"The history of {it}" for it in THINGS))]
    batches = [[f"{number}.{at} {text}" for at, text in enumerate((starts * 2)[:16])] for number in range(4)]
    raw, length = {"prompt_format": "raw"}, {"max_new_tokens": 48, "min_new_tokens": 48}
    with EndpointHandler(arguments.model, **raw) as plain, EndpointHandler(arguments.tuned, **raw) as tuned:
        compare("Prose, one caller", plain, tuned, [[each] for each in starts], **length)
        compare("Prose, 16 at once", plain, tuned, batches, **length)


def against_llama_cpp(model, tuned, questions):
    """llama.cpp has the adapter merged, writes as many tokens, and reads only what Handrail had not cached."""
    from benchmarks.peers.llama_cpp import LlamaCpp

    ours = theirs = 0.0
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(LlamaCpp(model, available_cores(), "F16", Path(scratch))) as peer,
    ):
        peer.time([[1, 2, 3]], 2)
        for question in questions:
            seconds, [reply] = timed(tuned, [question], details=True)
            ids = prompt_ids(tuned._service, question)[reply["details"]["cached_tokens"] :]
            time.sleep(0.05)
            speed = peer.time([list(ids)], reply["generated_tokens"])
            ours += seconds
            theirs += speed.first_token + (reply["generated_tokens"] - 1) / speed.decoded_a_second
    print(f"One caller, against llama.cpp F16: {theirs / ours:.2f}×")


def prompt_ids(service, messages, **options):
    return service.prepare([Request(Chat(tuple(messages), **options))])[0].prompt_token_ids


def rounding(arguments, chats):
    """KL is over the whole of each chat, over its reply alone, and over prose."""
    with EndpointHandler(arguments.model) as handler, EndpointHandler(arguments.rounded) as rounded:
        service, quantize, whole = (
            handler._service,
            rounded._service.settings.quantize,
            {"add_generation_prompt": False},
        )
        rows = [
            (prompt_ids(service, each, continue_final_message=False, **whole), len(prompt_ids(service, each[:-1])))
            for each in chats[: arguments.calls]
        ]
        prose = prompt_ids(service, chat(" ".join(PARAGRAPHS)))[:256]
    cores = available_cores()
    sides = {
        "exact": Handrail(arguments.model, cores, "none"),
        "plain": Handrail(arguments.model, cores, quantize),
        "tuned": Handrail(arguments.rounded, cores, quantize),
    }
    found = {name: {"chats": [], "replies": [], "prose": []} for name in ("plain", "tuned")}
    for ids, start in (*rows, (prose, None)):
        exact = sides["exact"].logits(list(ids[:256]))[:-1]
        for name, own in found.items():
            logits = sides[name].logits(list(ids[:256]))[:-1]
            for part, first in ({"prose": 0} if start is None else {"chats": 0, "replies": start - 1}).items():
                own[part] += [divergence(exact[first:], logits[first:])] * len(exact[first:])
    for part in ("chats", "replies", "prose"):
        plain, tuned = (statistics.fmean(own[part]) for own in found.values())
        print(f"KL on {part}: {tuned:.5f} against plain {quantize}'s {plain:.5f} ({tuned / plain:.2f})")
    speeds = [
        [sides[name].time(DECODE.prompts(1000, turn), DECODE.new_tokens).decoded_a_second for name in found]
        for turn in range(7)
    ]
    print(
        f"Decoding without drafts: {statistics.median(tuned / plain for plain, tuned in speeds):.2f}× plain {quantize}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--tuned")
    parser.add_argument("--rounded")
    parser.add_argument("--llama-cpp", action="store_true")
    parser.add_argument("--calls", type=int, default=40)
    arguments = parser.parse_args()
    chats = [json.loads(line)["messages"] for line in arguments.chats.read_text().splitlines()]
    if arguments.tuned:
        drafts(arguments, chats)
        unlike_the_data(arguments)
    if arguments.rounded:
        rounding(arguments, chats)


if __name__ == "__main__":
    main()
