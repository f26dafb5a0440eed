"""Seconds from a new process to its first token, beside llama.cpp's and the time that importing torch takes.

    python -m benchmarks.cold_start HuggingFaceTB/SmolLM2-360M-Instruct --gguf model-f16.gguf

The files are in the page cache, and the modules are compiled, as pip leaves them. Contenders take turns after one
untimed round, and the median is shown. A first start finds the disk cache empty, and a later one finds it filled.
llama.cpp is given the prompt's token ids, so its file needs no tokenizer.
"""

import argparse
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import handrail
from handrail.core.resources import available_cores

QUESTION = "What is the capital of France?"
# Each program prints when it has its first token. The time that it then takes to exit is not counted.
HANDRAIL = f"""
import sys
from handrail import EndpointHandler
handler = EndpointHandler(sys.argv[1], quantize=sys.argv[2])
print(handler({{"inputs": {QUESTION!r}, "parameters": {{"max_new_tokens": 1}}}}), flush=True)
"""
LLAMA_CPP = """
import sys
from llama_cpp import Llama
model = Llama(sys.argv[1], n_threads=int(sys.argv[2]), n_threads_batch=int(sys.argv[2]), verbose=False)
print(next(model.generate(list(map(int, sys.argv[3:])), temp=0)), flush=True)
"""


def seconds_to_first_line(program: str, *arguments: str, **variables: str) -> float:
    environment = os.environ | variables
    os.sync()  # or writing back what the last process saved would slow this one
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments], stdout=subprocess.PIPE, env=environment
    ) as child:
        line = child.stdout.readline()
        seconds = time.perf_counter() - start
    if not line or child.returncode:
        raise SystemExit(f"This failed:\n{program}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--quantize", default="none")
    parser.add_argument("--gguf", help="the same model for llama-cpp-python")
    parser.add_argument("--against", metavar="SRC", help="the src folder of another version of Handrail")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    patterns = ["*.json", "*.jinja", "*.safetensors"]
    folder = args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=patterns)

    for source in filter(None, (handrail.__path__[0], args.against)):
        compileall.compile_dir(source, quiet=1)
    cache = tempfile.TemporaryDirectory()

    def later_start() -> float:
        return seconds_to_first_line(HANDRAIL, folder, args.quantize, XDG_CACHE_HOME=cache.name)

    def first_start() -> float:
        shutil.rmtree(Path(cache.name, "handrail"), ignore_errors=True)
        return later_start()

    contenders = {
        "Handrail, first start": first_start,
        "Handrail": later_start,
        "import torch": lambda: seconds_to_first_line("import torch; print(flush=True)"),
    }
    if args.gguf:
        chat = [{"role": "user", "content": QUESTION}]
        ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False
        )
        numbers = [str(number) for number in (available_cores(), *ids)]
        contenders["llama.cpp"] = lambda: seconds_to_first_line(LLAMA_CPP, args.gguf, *numbers)
    if args.against:
        contenders[args.against] = lambda: seconds_to_first_line(
            HANDRAIL, folder, args.quantize, PYTHONPATH=args.against
        )
    with cache:
        rounds = [{name: run() for name, run in contenders.items()} for _ in range(args.rounds + 1)][1:]

    medians = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    print("| Process | Seconds | Handrail's time, as a multiple |\n|---|---|---|")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.2f} | {medians['Handrail'] / seconds:.2f} |")


if __name__ == "__main__":
    main()
