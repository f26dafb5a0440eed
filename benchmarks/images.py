"""Questions about an image: Handrail against a handler that calls transformers' `generate`, in the same run.

    python benchmarks/images.py [MODEL] [--tokens 64] [--rounds 2] [--threads N] [--no-split]

Both are greedy, in float32 and with the model's saved processor. Each round draws a new image and asks two questions
about it. Figures are those of each side's best round. It exits with status 1 if a ratio misses its target.
"""

import argparse
import base64
import io
import itertools
import json
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import torch
import transformers
from huggingface_hub import snapshot_download

from handrail import EndpointHandler
from handrail.core.resources import available_cores

FIRST, SECOND = "Describe the picture in detail.", "Which colour is the circle?"
# The least acceptable ratio of `generate`'s time to Handrail's.
TARGETS = {"a decoded token": 3, "the first answer": 1, "the start of a second answer": 10}


class Clock(transformers.generation.BaseStreamer):
    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def with_generate(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).float()

    def ask(encoded_image, question, tokens):
        image = PIL.Image.open(io.BytesIO(base64.b64decode(encoded_image))).convert("RGB")
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs, clock = processor(text=text, images=[image], return_tensors="pt"), Clock()
        ids = model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, streamer=clock)
        return processor.decode(ids[0, -tokens:], skip_special_tokens=True), clock.times[1]  # the first is the prompt

    return ask


def with_handrail(handler):
    def ask(encoded_image, question, tokens):
        parameters = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
        pieces = handler.stream({"inputs": {"image": encoded_image, "text": question}, "parameters": parameters})
        first, started = next(pieces), time.perf_counter()
        return first + "".join(pieces), started

    return ask


def draw(number):
    image = PIL.Image.new("RGB", (1024, 512), "skyblue")
    pen = PIL.ImageDraw.Draw(image)
    pen.rectangle((0, 380, 1024, 512), fill="green")
    pen.rectangle((150, 220, 400, 420), fill="brown")
    pen.polygon([(120, 220), (275, 90), (430, 220)], fill="red")
    pen.ellipse((700 + number, 40, 860 + number, 200), fill="yellow")
    image.save(file := io.BytesIO(), "jpeg")
    return base64.b64encode(file.getvalue()).decode()


def measure(ask, encoded_image, tokens):
    began = time.perf_counter()
    text, started = ask(encoded_image, FIRST, tokens)
    ended = time.perf_counter()
    _, second = ask(encoded_image, SECOND, 2)
    return text.strip(), ((ended - started) / (tokens - 1), ended - began, second - ended)


def pauses(handler, encoded_image):
    """Return the longest pause in a text stream, both alone and while a question about a new image is answered."""
    parameters = {"do_sample": False, "min_new_tokens": 4000, "max_new_tokens": 4000}
    with (
        closing(handler.stream({"inputs": "Tell a story.", "parameters": parameters})) as pieces,
        ThreadPoolExecutor() as pool,
    ):
        alone = [time.perf_counter() for _ in itertools.islice(pieces, 32)]
        answer = pool.submit(with_handrail(handler), encoded_image, FIRST, 2)
        beside = [time.perf_counter() for _ in itertools.takewhile(lambda _: not answer.done(), pieces)]
    return [max(b - a for a, b in itertools.pairwise(times)) for times in (alone, alone[-1:] + beside)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--no-split", action="store_true", help="turn off SmolVLM's splitting of an image into tiles")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    folder = options.model
    if not Path(folder).is_dir():
        folder = snapshot_download(
            folder, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"], ignore_patterns="*/*"
        )
    with tempfile.TemporaryDirectory() as copy:
        if options.no_split:
            folder = shutil.copytree(folder, copy, dirs_exist_ok=True)
            file = Path(folder, "preprocessor_config.json")
            file.write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
        with EndpointHandler(folder, threads=options.threads) as handler:
            sides = with_generate(folder), with_handrail(handler)
            rounds = [[measure(ask, draw(number), options.tokens) for ask in sides] for number in range(options.rounds)]
            alone, beside = pauses(handler, draw(options.rounds))
    same = all(theirs[0] == ours[0] for theirs, ours in rounds)
    print(f"{options.model}, {options.threads} threads, {options.tokens} tokens. The same text: {same}.")
    print(f"{'Seconds for':30}{'generate':>10}{'Handrail':>10}{'ratio':>8}{'target':>8}")
    met = same
    for column, (name, target) in enumerate(TARGETS.items()):
        theirs, ours = (min(each[side][1][column] for each in rounds) for side in range(2))
        print(f"{name:30}{theirs:10.3f}{ours:10.3f}{theirs / ours:8.2f}{target:8}")
        met &= theirs / ours >= target
    print(f"A text stream's longest pause: {alone:.3f} s alone, and {beside:.3f} s while a picture is answered.")
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
