"""What the engine adds to the kernels. Each part runs its two sides in turn, and prints their ratio.

python -m benchmarks.engine [handler] [drafts] [draft_models] [lora] [adapters] [labels] [pauses] [sampling]
"""

import argparse
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import peft
import psutil
import torch
import transformers

from handrail import EndpointHandler
from handrail.bench.local import DECODE, UNAIDED, time_service
from handrail.core.engine_request import EngineRequest
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.runner import Work
from handrail.core.sampling import SamplingParams
from handrail.runners.sampling.host import sample
from handrail.service.assembly import load_service

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAGRAPHS = Path(__file__).with_name("prose.txt").read_text().strip().split("\n\n")
THINGS = ["a lighthouse", "a piano", "a submarine", "a windmill", "a camera", "a telescope", "a kettle", "a compass"]


def chat(question, system="Answer in plain English."):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


# title: (calls, each a list of chats; new tokens)
CALLS = {
    "One chat, 64 new tokens": ([[chat(f"Tell the history of {thing}.")] for thing in THINGS[:3]], 64),
    "A list of 16 chats, 32 each": ([[chat(f"{ask} {one}?") for ask in ("What is", "Who uses") for one in THINGS]], 32),
    "Copying from the prompt": ([[chat(text, "Repeat the user's text exactly.")] for text in PARAGRAPHS[:3]], 64),
    "A long shared system prompt, 4 new tokens": (
        [[chat(f"Does the story mention {thing}?", " ".join(PARAGRAPHS))] for thing in THINGS[1:4]],
        4,
    ),
}


def through(handler, **parameters):
    def answer(chats, tokens):
        sampling = parameters or {"do_sample": False}
        replies = handler({"inputs": chats, "parameters": {"max_new_tokens": tokens} | sampling})
        return [reply["generated_text"] for reply in replies]

    return answer


def speed_up(slow, fast, calls, tokens):
    seconds, texts = {slow: 0.0, fast: 0.0}, {slow: [], fast: []}
    for side in seconds:
        side([chat("Hello.", calls[0][0][0]["content"])], 2)
    for turn, chats in enumerate(calls):
        for side in (slow, fast)[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            texts[side] += side(chats, tokens)
            seconds[side] += time.perf_counter() - began
    return f"{seconds[slow] / seconds[fast]:.2f}×, texts {'equal' if texts[slow] == texts[fast] else 'DIFFER'}"


def handler(model):
    """Against a handler that calls float32 `generate` for each chat."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model).float()

    def by_hand(chats, tokens):
        for messages in chats:
            ids = torch.tensor([tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)])
            made = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False)
            yield tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True).strip()

    with EndpointHandler(model) as ours:
        for title, (calls, tokens) in CALLS.items():
            print(f"{title}: {speed_up(by_hand, through(ours), calls, tokens)}", flush=True)


def drafts(model):
    """Speculation on against off."""
    with EndpointHandler(model, speculation=False) as off, EndpointHandler(model) as on:
        work = {
            "Copying from the prompt": CALLS["Copying from the prompt"],
            "Short new text, where drafts cannot help": ([[chat(f"Describe {thing}.")] for thing in THINGS * 3], 24),
        }
        for title, (calls, tokens) in work.items():
            print(f"{title}: {speed_up(through(off), through(on), calls, tokens)}", flush=True)


def draft_models(model):
    """Each kind of draft model against none, on new prose."""
    essays = [chat(f"Write a long essay on the history of {thing}.") for thing in THINGS]
    alone, crowd = [[essay] for essay in essays[:3]], [essays * 2]
    with EndpointHandler(model, prefix_cache=False) as plain:
        for draft in (SMALL, "self"):
            with EndpointHandler(model, prefix_cache=False, draft_model=draft) as drafted:
                for title, calls, tokens, sampling in (
                    ("greedy", alone, 128, {"do_sample": False}),
                    ("temperature 0.7", alone, 128, {"temperature": 0.7, "seed": 1}),
                    ("16 at once", crowd, 24, {"do_sample": False}),
                ):
                    sides = (through(each, ignore_eos=True, **sampling) for each in (plain, drafted))
                    print(f"{draft}, {title}: {speed_up(*sides, calls, tokens)}", flush=True)


def save_lora(model, folder, rank):
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model).float()
    peft.get_peft_model(reference, config).save_pretrained(folder)


def seconds_for(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def lora(model):
    """Decoding with a LoRA on every linear layer against the base."""
    with closing(load_service(model, UNAIDED)) as base:
        for rank in (16, 64):
            with tempfile.TemporaryDirectory() as folder:
                save_lora(model, folder, rank)
                with closing(load_service(folder, UNAIDED)) as adapted:
                    ratios = []
                    for seed in range(9):
                        prompts = DECODE.prompts(base.info.vocab_size, seed)
                        a, b = (time_service(side, prompts, 17).decoded_a_second for side in (adapted, base))
                        ratios.append(a / b)
            print(f"LoRA of rank {rank}: {statistics.median(ratios):.0%} of the base's speed", flush=True)


def adapters(model):
    """Named adapters of rank 16 on every linear layer: their speed against the base's, and their memory."""
    with tempfile.TemporaryDirectory() as folder, EndpointHandler(model, **UNAIDED) as ours:
        save_lora(model, folder, 16)
        ours.load_adapter("0", folder)
        before = psutil.Process().memory_info().rss
        for number in range(1, 101):
            ours.load_adapter(str(number), folder)
        grown, size = psutil.Process().memory_info().rss - before, Path(folder, "adapter_model.safetensors").stat()
        print(f"100 adapters take {grown / size.st_size / 100:.2f} times their files' size")

        def answer(names):
            def ask(name, thing):
                parameters = {"max_new_tokens": 32, "ignore_eos": True, "adapter_id": name}
                return ours({"inputs": f"Describe {thing}.", "parameters": parameters})

            with ThreadPoolExecutor(16) as pool:
                list(pool.map(ask, names, THINGS * 2))

        ratios = [seconds_for(answer, [None] * 16) / seconds_for(answer, list("01234567") * 2) for _ in range(3)]
        print(f"16 callers over 8 adapters: {statistics.median(ratios):.2f}×")


def labels(model):
    """The time for eight labels after a prompt of 300 tokens, against that prompt alone."""
    names = ["billing", "shipping", "technical support", "returns", "account access", "sales", "legal", "other"]
    with EndpointHandler(model, max_input_tokens=300, overflow="truncate", prefix_cache=False) as ours:
        asked = ({"candidate_labels": names}, {"max_new_tokens": 1})
        payloads = [{"inputs": " ".join(PARAGRAPHS), "parameters": parameters} for parameters in asked]
        ratios = [seconds_for(ours, payloads[0]) / seconds_for(ours, payloads[1]) for _ in range(7)]
        print(f"{statistics.median(ratios):.2f} times as long")


def pauses(model):
    """The longest gap in a stream while another request's 4,000-token prompt is read."""
    with closing(load_service(model, {})) as service:
        ids = tuple(random.Random(0).choices(range(1000, 20_000), k=4000))
        long = [Request(TokenIds(ids), SamplingParams(max_new_tokens=1))]
        stream = service.prepare(
            [Request(TokenIds(ids[-16:]), SamplingParams(max_new_tokens=4000, ignore_eos=True), stream=True)]
        )
        reader, moments = threading.Thread(target=service.generate, args=(long,)), []
        with closing(service.outputs(stream)) as events:
            for _ in events:
                moments.append(time.perf_counter())
                if len(moments) == 8:
                    reader.start()
                elif len(moments) > 8 and not reader.is_alive():
                    break
    gaps = [later - earlier for earlier, later in pairwise(moments[7:])]
    print(f"Read in {sum(gaps):.1f} s; gaps: median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s")


def sampling(_model):
    """One token with top_p 0.9 over 150,000 logits, against transformers' warper and draw."""
    for title, spread in (("flat", 1), ("peaked", 5)):
        logits = np.random.default_rng(0).normal(0, spread, (1, 150_000)).astype(np.float32)
        ours, theirs = [], []
        for seed in range(100):
            work, row = (
                Work(0, EngineRequest.from_token_ids([1], temperature=0.8, top_p=0.9, seed=seed), [1], 0, 1, ()),
                logits.copy(),
            )
            began = time.perf_counter()
            assert sample(work, row).tokens
            ours.append(time.perf_counter() - began)
        for _ in range(20):
            began = time.perf_counter()
            transformers.TopPLogitsWarper(0.9)(None, torch.from_numpy(logits) / 0.8).softmax(-1).multinomial(1)
            theirs.append(time.perf_counter() - began)
        print(
            f"{title} logits: {statistics.mean(ours) * 1e3:.2f} ms; transformers {statistics.mean(theirs) * 1e3:.0f} ms"
        )


def main():
    parts = {part.__name__: part for part in (handler, drafts, draft_models, lora, adapters, labels, pauses, sampling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    for name in args.parts:
        print(f"## {parts[name].__doc__}")
        parts[name](args.model)


if __name__ == "__main__":
    main()
