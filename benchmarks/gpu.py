"""Decoding speed on random weights in Llama-3.1-8B's shape, against transformers and the memory's bandwidth.

usage: python benchmarks/gpu.py [--layers N] [--compile] [--tiny]

Needs no network. The whole model needs a 24 GB card; on a 16 GB one, pass --layers 16. --tiny runs the same code on a
toy model, on a CPU if need be: its figures mean nothing.
"""

import argparse
import gc
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers

from handrail.core.request import Request
from handrail.core.settings import Settings
from handrail.engine.engine import Engine
from handrail.loading.faults import describe
from handrail.runners.packed.runner import build_packed_runner
from handrail.runners.reference import Reference

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500000.0,
}
TOY = LLAMA_8B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256}
CONTEXT, BATCHES, ROUNDS = 1024, (1, 32), 3

Generate = Callable[[list[list[int]], int], list[list[int]]]


class Reply:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.ended = threading.Event()
        self.outcome: object = None

    def on_token(self, token: Any, ending: object) -> bool:
        self.ids.append(token.id)
        return False

    def on_finish(self, outcome: object) -> None:
        self.outcome = outcome
        self.ended.set()


@contextmanager
def handrail(model: Any, compile: bool) -> Iterator[Generate]:
    # Random weights repeat themselves, which would flatter drafts.
    settings = Settings(
        speculation=False,
        prefix_cache=False,
        compile=compile,
        max_batch_size=max(BATCHES),
        threads=torch.get_num_threads(),
    )
    reference = Reference.of(model, settings, model.config.vocab_size, CONTEXT)
    engine = Engine(build_packed_runner(model, settings, CONTEXT, reference), settings)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        replies = [Reply() for _ in prompts]
        engine.submit(
            [(Request.from_token_ids(ids, count), reply) for ids, reply in zip(prompts, replies, strict=True)]
        )
        for reply in replies:
            reply.ended.wait()
            if isinstance(reply.outcome, Exception):
                raise reply.outcome
        return [reply.ids for reply in replies]

    try:
        yield generate
    finally:
        engine.close()


@contextmanager
def eager_generate(model: Any) -> Iterator[Generate]:
    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        ids = torch.tensor(prompts, device=model.device)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return output[:, ids.shape[1] :].tolist()

    yield generate


@contextmanager
def continuous_batching(model: Any) -> Iterator[Generate]:
    """With its defaults, and one manager throughout, so that its warm-up is not timed."""
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=CONTEXT)
    options = {}
    if model.device.type == "cpu":  # where it would otherwise take most of the machine's memory
        options["continuous_batching_config"] = transformers.ContinuousBatchingConfig(
            num_blocks=256, max_batch_tokens=256
        )
    with model.continuous_batching_context_manager(generation_config=greedy, **options) as manager:

        def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
            names = [manager.add_request(ids, max_new_tokens=count) for ids in prompts]
            results = [manager.get_result(timeout=300) for _ in names]
            found = {result.request_id: result.generated_tokens for result in results}
            return [found[name] for name in names]

        yield generate


def decoding_speed(generate: Generate, batch: int, vocabulary: int, prompt: int, tokens: int) -> float:
    """Tokens a second. A short reply's time is taken from a long one's, which leaves the prompts out."""
    chance = random.Random(batch)

    def seconds(count: int) -> float:
        prompts = [chance.choices(range(3, vocabulary), k=prompt) for _ in range(batch)]
        began = time.perf_counter()
        replies = generate(prompts, count)
        if [len(reply) for reply in replies] != [count] * batch:
            raise RuntimeError("a reply has the wrong length")
        return time.perf_counter() - began

    seconds(2 + tokens)
    short, long = (min(seconds(count) for _ in range(ROUNDS)) for count in (2, 2 + tokens))
    return batch * tokens / (long - short)


def bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second: the better of reading and of copying a buffer that no cache holds."""
    source = torch.ones(size // 4, device=device)
    target, best = torch.empty_like(source), 0.0
    for action, passes in [(source.sum, 1), (partial(target.copy_, source), 2)] * 5:
        source[0].item()  # waits for the device
        began = time.perf_counter()
        for _ in range(10):
            action()
        source[0].item()
        best = max(best, 10 * passes * size / (time.perf_counter() - began))
    return best


def random_llama(shape: dict[str, Any], layers: int, device: torch.device) -> Any:
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    config = transformers.LlamaConfig(
        **shape, num_hidden_layers=layers, max_position_embeddings=CONTEXT, eos_token_id=None, pad_token_id=0
    )
    torch.manual_seed(0)
    keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, **{keyword: dtype}).eval()


def main(arguments: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available() and not options.tiny:
        parser.error("there is no CUDA device; --tiny runs on a CPU")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    read = bandwidth(device, 1 << (24 if options.tiny else 30))
    model = random_llama(TOY, 1, device) if options.tiny else random_llama(LLAMA_8B, options.layers, device)
    weights = sum(p.nbytes for p in model.parameters()) - model.get_input_embeddings().weight.nbytes
    prompt, tokens = (4, 8) if options.tiny else (128, 128)

    systems = {"handrail": handrail(model, options.compile), "eager generate": eager_generate(model)}
    if hasattr(model, "continuous_batching_context_manager"):
        systems["continuous batching"] = continuous_batching(model)  # last, as it may change the model's attention
    speeds = {}
    for name, system in systems.items():
        try:
            with system as generate:
                speeds[name] = [decoding_speed(generate, n, model.config.vocab_size, prompt, tokens) for n in BATCHES]
        except Exception as error:
            if name == "handrail":
                raise
            print(f"{name} failed, and is left out: {describe(error)}")
        gc.collect()
        torch.cuda.empty_cache()

    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{machine}, {model.dtype}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'tokens a second (handrail as a multiple)':42}" + "".join(f"{f'{n} at once':>20}" for n in BATCHES))
    for name, row in speeds.items():
        cells = (f"{speed:.1f} ({ours / speed:.2f})" for speed, ours in zip(row, speeds["handrail"], strict=True))
        print(f"{name:42}" + "".join(f"{cell:>20}" for cell in cells))
    limit = read / weights
    print(
        f"Reading {weights / 1e9:.2f} GB of weights at {read / 1e9:.0f} GB/s allows {limit:.1f} tokens a second. "
        f"One sequence reaches {speeds['handrail'][0] / limit:.0%} of that."
    )
    return speeds


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("handrail").setLevel(logging.INFO)
    main()
