"""How long a GPU would stand idle in each step of decoding, waiting for the host. It needs no GPU.

    python benchmarks/host.py [--step-ms 8] [--context 1024] [--http]

The service, the engine, the packing of a step, the sampler's calls and the detokeniser are the real ones. A graph's
replay only adds --step-ms to the queue of an imagined device, and returns random logits for a small vocabulary. Each
case runs with overlap and without it. With --http the tokens also go to as many streaming clients, in this process.
"""

import argparse
import http.client
import json
import random
import re
import selectors
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.engine.overlap import OverlapPolicy
from handrail.runners.packed.build import build_packed_runner
from handrail.runners.packed.graph_choice import GraphChoice
from handrail.runners.packed.graphs import GraphRunner
from handrail.service.assembly import load_service

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, STEPS, WORDS = (1, 32, 128), 150, 256
SETTINGS = {"runner": "packed", "threads": 1, "max_batch_size": max(SEQUENCES), "max_queue": 2 * max(SEQUENCES)}
SAMPLING = {"greedy": {"do_sample": False}, "top_p": {"do_sample": True, "temperature": 0.7, "top_p": 0.9}}


class Device:
    """A queue in which each replay takes the same time. It notes how long it had been empty before each."""

    def __init__(self, seconds):
        self.seconds, self.busy_until, self.idle = seconds, 0.0, []
        self._logits = 3 * torch.randn(4096, WORDS)
        self._logits[:, :20] = self._logits[:, 110:] = -99  # the others are characters, so each gives a stream an event

    def capture(self, step):
        def replay():
            now = time.perf_counter()
            self.idle.append(max(0.0, now - self.busy_until))
            self.busy_until = max(now, self.busy_until) + self.seconds
            return self._logits[random.randrange(2048) :]

        return replay

    def mark(self, _):
        moment = max(time.perf_counter(), self.busy_until)

        def wait():
            time.sleep(max(0.0, moment - time.perf_counter()))  # as CUDA's wait does, this lets other threads run

        return SimpleNamespace(moment=moment, wait=wait, seconds_since=lambda earlier: moment - earlier.moment)


@contextmanager
def imagined(device):
    """`packed` takes the path that it takes on CUDA."""

    def graphs(choice, *_):
        choice.eager.kernel = SimpleNamespace(needs_tiles=False, takes=lambda works, _: [False] * len(works))
        choice.eager.logits = lambda works, **_: device.capture(None)()[: sum(work.logit_rows for work in works)]
        return GraphRunner(choice.eager, choice.context_length, choice.largest, device.capture)

    build = partial(build_packed_runner, capture=device.capture)
    with (
        mock.patch("handrail.service.torch_runners.build_packed_runner", build),
        mock.patch.object(GraphChoice, "best", graphs),
        mock.patch("handrail.runners.packed.runner.Mark", device.mark),
        mock.patch("handrail.runners.sampling.device.Mark", device.mark),
    ):
        yield


def save_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=16384, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prompts(count, length):
    return [random.choices(range(2000, 40000), k=length) for _ in range(count)]


def idle_ms(service, device, count, context, sampling):
    """Return the mean and the median of the device's idle time in a step, once every sequence is decoding."""
    params = SamplingParams(max_new_tokens=4000, ignore_eos=True, stop=(), **sampling)
    prepared = service.prepare([Request(TokenIds(tuple(ids)), params, stream=True) for ids in prompts(count, context)])
    started = set()
    cancel = service.submit(prepared, lambda output: started.add(output.index))
    while len(started) < count:
        time.sleep(0.05)
    first = len(device.idle) + 20
    while len(device.idle) < first + STEPS:
        time.sleep(0.2)
    cancel()
    while service.engine.scheduler_stats.running:
        time.sleep(0.01)
    idle = device.idle[first : first + STEPS]
    return 1000 * statistics.mean(idle), 1000 * statistics.median(idle)


def in_process(folder, options):
    device = Device(options.step_ms / 1000)
    print("Idle ms a step: mean (median)\n\n| Sequences | Sampling | Taking turns | With overlap |\n|---|---|---|---|")
    with imagined(device), closing(load_service(folder, SETTINGS)) as service:
        for count in SEQUENCES:
            for name, sampling in SAMPLING.items():
                measure = partial(idle_ms, service, device, count, options.context, sampling)
                with mock.patch.object(OverlapPolicy, "pays", lambda *_: False):
                    turns = measure()
                cells = (f"{mean:.2f} ({median:.2f})" for mean, median in (turns, measure()))
                print(f"| {count} | {name} | {' | '.join(cells)} |", flush=True)


def streamed_step_ms(port, count, context):
    """Return the milliseconds between two tokens of a stream, with `count` streams that are read but not parsed."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for ids in prompts(count, context):
            body = {"prompt": ids, "max_tokens": 4000, "ignore_eos": True, "temperature": 0, "stream": True}
            connection = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port)))
            connection.request("POST", "/v1/completions", json.dumps(body))
            selector.register(connection.sock, selectors.EVENT_READ)
        started, tokens, began = set(), 0, 0.0
        while tokens < count * STEPS:
            time.sleep(0.02)
            for key, _ in selector.select(60) or sys.exit("The server stopped sending."):
                events = key.fileobj.recv(1 << 20).count(b"data: {")
                tokens += events if began else 0
                started |= {key.fd} if events else set()
            began = began or (time.perf_counter() if len(started) == count else 0.0)
        return 1000 * (time.perf_counter() - began) * count / tokens


def over_http(folder, options):
    command = [sys.executable, __file__, "--step-ms", str(options.step_ms), "--serve", folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r":(\d+)/playground", log)):
                log += process.stderr.readline() or sys.exit(log)
            threading.Thread(target=process.stderr.read, daemon=True).start()  # a full pipe would block its log
            for count in SEQUENCES:
                step = streamed_step_ms(int(ready[1]), count, options.context)
                print(f"{count} streams over HTTP: {step:.2f} ms a step", flush=True)
        finally:
            process.terminate()


def serve(folder, options):
    from handrail.cli.app import main

    flags = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    sys.argv[1:] = ["serve", folder, "--port", "0", *flags]
    with imagined(Device(options.step_ms / 1000)):
        main()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--step-ms", type=float, default=8)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--http", action="store_true")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(options.serve, options)
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        return (over_http if options.http else in_process)(folder, options)


if __name__ == "__main__":
    main()
