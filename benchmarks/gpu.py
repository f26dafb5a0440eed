"""Decoding speed on random weights in Llama-3.1-8B's shape, against transformers and the memory's bandwidth.

usage: python benchmarks/gpu.py [--layers N] [--compile] [--tiny]

Needs no network, and prints a table in Markdown. The 32 layers need a 24 GB card, so a smaller one gets 16. --tiny runs
the same code on a toy model, on a CPU if need be: its figures mean nothing.
A full run is sized to take under eight minutes.
"""

import argparse
import logging
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any, NamedTuple

import peft
import torch
import transformers

from handrail.checkpoint.adapter import Adapter, read_adapter
from handrail.checkpoint.adapter_config import read_adapter_config
from handrail.core.engine_request import EngineRequest, LoadedAdapter
from handrail.core.faults import describe, free_memory
from handrail.core.identity import Identity
from handrail.core.settings import Settings
from handrail.engine.engine import Engine
from handrail.hf.architecture import layout_of_model
from handrail.hf.int8.linear import Int8Linear, use_kernel
from handrail.hf.lora import LoraLinear
from handrail.hf.peft_model import replace_lora_layers
from handrail.repo.folder import Folder
from handrail.repo.locate import open_repo
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.runner import build_packed_runner

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 500000.0,
}
TOY = LLAMA_8B | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256}
CONTEXT, BATCHES, ROUNDS = 1024, (1, 32), 2
NAMED_ADAPTERS = 8

Generate = Callable[[list[list[int]], int], list[list[int]]]


class Reply:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.ended = threading.Event()
        self.outcome: Any = None

    def on_token(self, token: Any, ending: object) -> bool:
        self.ids.append(token.id)
        return False

    def on_finish(self, outcome: object) -> None:
        self.outcome = outcome
        self.ended.set()


@contextmanager
def handrail(model: Any, compile: bool, adapters: Sequence[Adapter] = ()) -> Iterator[Generate]:
    """Yield a function that generates with the `packed` runner. A batch's prompts take the `adapters` in turn."""
    # Random weights repeat themselves, which would flatter drafts.
    settings = Settings(
        speculation=False,
        prefix_cache=False,
        compile=compile,
        max_batch_size=max(BATCHES),
        cache_tokens=max(BATCHES) * 256,
        max_adapter_bytes=sum(adapter.weights.nbytes for adapter in adapters) or None,
        threads=torch.get_num_threads(),
    )
    reference = Reference.of(model, settings, model.config.vocab_size, CONTEXT)
    runner = build_packed_runner(model, settings, CONTEXT, reference)
    named = [LoadedAdapter(Identity(str(n), "", str(n)), runner.load_adapter(it)) for n, it in enumerate(adapters)]
    engine = Engine(runner, settings)

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        replies = [Reply() for _ in prompts]
        turns = zip(prompts, cycle(named or [None]))
        requests = [replace(EngineRequest.from_token_ids(ids, count), adapter=adapter) for ids, adapter in turns]
        engine.submit(list(zip(requests, replies, strict=True)))
        for reply in replies:
            reply.ended.wait()
            if error := reply.outcome.error:
                raise error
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
    """Yield a function that generates with transformers' continuous batching, at its defaults.

    One manager serves every call, so that its warm-up is not timed.
    """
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
    """Return decoded tokens a second. A short reply's time is subtracted from a long one's, to leave out prefill."""
    chance = random.Random(batch)

    def seconds(count: int) -> float:
        prompts = [chance.choices(range(3, vocabulary), k=prompt) for _ in range(batch)]
        began = time.perf_counter()
        replies = generate(prompts, count)
        if [len(reply) for reply in replies] != [count] * batch:
            raise RuntimeError("a reply has the wrong length")
        return time.perf_counter() - began

    seconds(4)
    short, long = (min(seconds(count) for _ in range(ROUNDS)) for count in (2, 2 + tokens))
    return batch * tokens / (long - short)


def bandwidth(device: torch.device, size: int) -> float:
    """Return the device's bandwidth in bytes a second: the better of reading and of copying `size` bytes."""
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
        return transformers.AutoModelForCausalLM.from_config(config, **{keyword: dtype}).eval().requires_grad_(False)


def with_lora(model: Any) -> Any:
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).eval().requires_grad_(False)
    for name, factor in model.named_parameters():
        if "lora_B" in name:
            factor.normal_(0, 0.005)
    return model


def with_own_lora(model: Any) -> Any:
    """Return the model with a LoRA in the layers that Handrail serves a checkpoint's own adapter with."""
    replace_lora_layers(model := with_lora(model))
    return model


@contextmanager
def named_adapters(model: Any, compile: bool) -> Iterator[Generate]:
    """Yield a function that generates with several named adapters, which are separate copies of one LoRA."""
    with tempfile.TemporaryDirectory() as place:
        adapted = with_lora(model)
        adapted.save_pretrained(place, save_embedding_layers=False)
        folder, model = Folder(open_repo(place)), adapted.unload()
        vars(model).pop("peft_config", None)
        adapter, _ = read_adapter(folder, read_adapter_config(folder), "", layout_of_model(model), [])
        with handrail(model, compile, [adapter] * NAMED_ADAPTERS) as generate:
            yield generate


def in_int8(model: Any) -> Any:
    quantize(model, Int8Linear.rounded)
    if model.device.type == "cuda":
        use_kernel(model, model.dtype)
    return model


def in_int4(model: Any) -> Any:
    from bitsandbytes.nn import Linear4bit, Params4bit

    def nf4(weight: torch.Tensor) -> torch.nn.Module:
        form = {"quant_type": "nf4", "compress_statistics": True}
        layer = Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, device="meta", **form)
        layer.weight = Params4bit(weight, requires_grad=False, module=layer, **form).to(weight.device)
        return layer

    quantize(model, nf4)
    return model


def quantize(model: Any, make: Callable[[torch.Tensor], torch.nn.Module]) -> None:
    """Replace each linear layer of the decoder with `make(weight)`, so that no quantised checkpoint is needed."""
    for name in [name for name, layer in model.model.named_modules() if type(layer) is torch.nn.Linear]:
        model.model.set_submodule(name, make(model.model.get_submodule(name).weight.data))
    model.is_quantized = True


class Row(NamedTuple):
    weight_bytes: int  # the bytes that one step reads
    alone: float  # tokens a second for one sequence; `together` is for the largest batch
    together: float


def measure(model: Any, system: Callable[[Any], Any], length: int) -> Row:
    adapter = (it for layer in model.modules() if isinstance(layer, LoraLinear) for it in layer.buffers(recurse=False))
    weights = sum(it.nbytes for it in (*model.state_dict().values(), *adapter))
    weights -= model.get_input_embeddings().weight.nbytes
    with system(model) as generate:
        return Row(weights, *(decoding_speed(generate, n, model.config.vocab_size, length, length) for n in BATCHES))


def table(rows: dict[str, Row], read: float, peer: str) -> str:
    plain = next(iter(rows.values()))
    titles = ["", "Weights, GB", "One sequence, tokens/s", "Share of bandwidth", "Against 16 bits"]
    lines = [[*titles, f"{max(BATCHES)} sequences, tokens/s", "Against transformers"], ["---"] * 7]
    for name, row in rows.items():
        share, gain = row.alone * row.weight_bytes / read, row.alone / plain.alone
        alone = [f"{row.weight_bytes / 1e9:.1f}", f"{row.alone:.1f}", f"{share:.0%}", f"{gain:.2f}"]
        against = f"{row.together / rows[peer].together:.2f}" if peer in rows else ""
        lines.append([name, *alone, f"{row.together:.0f}", against])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main(arguments: list[str] | None = None) -> dict[str, Row]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available() and not options.tiny:
        parser.error("there is no CUDA device; --tiny runs on a CPU")
    began, device = time.perf_counter(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    read = bandwidth(device, 1 << (24 if options.tiny else 30))
    free_memory()
    layers = options.layers or (1 if options.tiny else 32 if torch.cuda.mem_get_info()[0] > 20e9 else 16)
    fresh = partial(random_llama, TOY if options.tiny else LLAMA_8B, layers, device)
    length = 6 if options.tiny else 64  # of a prompt, and of a reply

    forms = {"16 bits": lambda model: model, "16 bits, LoRA of rank 16": with_own_lora, "`int8`": in_int8}
    if find_spec("bitsandbytes"):
        forms["`int4`"] = in_int4
    else:
        print("int4 is left out, as bitsandbytes is not installed.")
    rows = {}
    for name, form in forms.items():
        rows[name] = measure(form(fresh()), partial(handrail, compile=options.compile), length)
        free_memory()
    name = f"16 bits, {NAMED_ADAPTERS} named adapters of rank 16"
    rows[name] = measure(fresh(), partial(named_adapters, compile=options.compile), length)
    free_memory()
    peer, system = "transformers' continuous batching", continuous_batching
    if not hasattr(transformers.GenerationMixin, "continuous_batching_context_manager"):
        peer, system = "transformers' `generate`", eager_generate
    try:
        rows[peer] = measure(fresh(), system, length)
    except Exception as error:
        print(f"{peer} failed, and is left out: {describe(error)}")

    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(
        f"\n{machine}, measured at {read / 1e9:.0f} GB/s; {layers} layers; torch {torch.__version__}, transformers "
        f"{transformers.__version__}. The benchmark took {time.perf_counter() - began:.0f} s.\n"
    )
    print(table(rows, read, peer))
    return rows


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("handrail").setLevel(logging.INFO)
    main()
