"""What HTTP and streaming cost: 16 concurrent chat streams against the same work as one handler call.

    python benchmarks/streams.py [MODEL] [--quantize int4] [--streams 16] [--tokens 64] [--rounds 5]

`handrail serve` runs as its own process. The clients run here, on the same cores, so their cost counts against it.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from handrail import EndpointHandler


@contextmanager
def server(model, quantize):
    command = [sys.executable, "-m", "handrail", "serve", model, "--port", "0", "--no-prefix-cache"]
    command += ["--quantize", quantize]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (ready := re.search(r":(\d+)/playground", log)):
                log += (line := process.stderr.readline())
                if not line:
                    sys.exit(log)
            threading.Thread(target=process.stderr.read, daemon=True).start()  # a full pipe would block its log
            yield int(ready[1])
        finally:
            process.terminate()


def streamed(port, chat, parameters):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": chat, "stream": True} | parameters))
        chunks = [json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    chats = [
        [{"role": "user", "content": f"Write a long story about the year {1500 + 31 * index}."}]
        for index in range(options.streams)
    ]
    # With no end token among the first `tokens`, each token has text, and so costs the server an event.
    parameters = {"max_tokens": options.tokens, "min_new_tokens": options.tokens, "temperature": 0}
    total = options.streams * options.tokens

    with (
        server(options.model, options.quantize) as port,
        EndpointHandler(options.model, prefix_cache=False, quantize=options.quantize) as handler,
        ThreadPoolExecutor(options.streams) as pool,
    ):
        ratios = []
        for turn in range(options.rounds + 1):
            replies, call = timed(lambda: handler({"inputs": chats, "parameters": parameters}))
            texts, streams = timed(lambda: list(pool.map(lambda chat: streamed(port, chat, parameters), chats)))
            if texts != [reply["generated_text"] for reply in replies]:
                sys.exit("The streams and the handler wrote different texts, so the times cannot be compared.")
            if turn:  # the first is a warm-up
                ratios.append(call / streams)
                print(f"handler {total / call:6.1f} tokens/s, streams {total / streams:6.1f}: {ratios[-1]:.1%}")
    print(f"Median {statistics.median(ratios):.1%}, from {min(ratios):.1%} to {max(ratios):.1%}.")


if __name__ == "__main__":
    main()
