"""Serve a tiny random model of every causal and image-text family in transformers, and compare it with transformers.

usage: python -m benchmarks.families [--only llama,gemma3] [--lora] [--images] > families.jsonl
       python -m benchmarks.families --markdown families.jsonl
       python -m benchmarks.families --only llama,gemma3 --lora --images --update docs/families.md

Prints a line of JSON for each case, with one of these verdicts, and exits 1 if any is wrong or crashed.

  right    each token is the greedy choice of float32 transformers on the same files, with the same logprob
  wrong    the model was served, and that does not hold
  refused  loading raised LoadError
  crashed  anything else was raised, or the time or the memory ran out
  unbuilt  transformers or peft cannot build, reload or run the tiny model on text alone

--images adds a case for each family with a vision tower: one image, two images and a later turn, against the family's
own processor and `generate`. Install torchvision for it, as some processors need that. --no-text leaves out the rest.

--update rewrites the docs' tables for the families and cases of this run, or of the saved one, and keeps the others.

The table lists encoders and encoder-decoders apart, as "decoder class only". What is served here is their causal
class, such as BertLMHeadModel, and Handrail refuses their usual checkpoints.

HANDRAIL_RUNNER forces a runner, as anywhere. Each family runs in a forked process, so this needs Linux or macOS.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import os
import random
import re
import string
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from tokenizers import Tokenizer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

import handrail.runners.packed.build
import handrail.runners.sequential.runner  # noqa: F401 (imported once, here, and not by each child)
from handrail import EndpointHandler, InputError, LoadError
from handrail.models import facts_of
from tests.support import vision
from tests.support.any_vision import AnyOracle, generated_logprobs
from tests.support.families import FAMILIES, VOCAB_SIZE, WINDOW, UnbuiltError, _describe, save_family, save_lora
from tests.support.uploads import ROWS, SPECIAL

# Prompt lengths, at one token for each letter. One reply crosses the edge of the sliding window, two prompts are longer
# than the window, and the last takes several chunks.
LENGTHS = (2, WINDOW - 3, 3 * WINDOW + 1, 530)
NEW_TOKENS = 8
TOLERANCE = 2e-3
# A placeholder in a reply would stand for an image when transformers reads that reply back.
BANNED = [*range(len(SPECIAL)), *range(ROWS, VOCAB_SIZE)]
SECONDS, MEMORY = 120, 4 * 2**30
DECODER_ONLY = "decoder class only"
# These are published as parts of an encoder-decoder, which their own configs do not show.
DECODER_PARTS = ("bert-generation", "trocr")

TEXT_HEADER, IMAGE_HEADER = "| Verdict | Runner | Count | Families |", "| Verdict | Route | Count | Families |"

Row = dict[str, Any]
Table = dict[str, tuple[str, str, str]]  # for each family: its verdict, its runner or route, and a note


def prompts() -> list[str]:
    texts = ["".join(random.Random(length).choices(string.ascii_letters, k=length)) for length in LENGTHS]
    return [*texts, texts[2][: 2 * WINDOW + 3] + texts[1]]  # for the prefix cache


def in_one_pass(model: Any, prompt: list[int], reply: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([prompt + reply[:-1]]), use_cache=False).logits[0, -len(reply) :]


def by_generate(model: Any, prompt: list[int], reply: list[int]) -> torch.Tensor:
    """Return the logits of `reply` from `generate`.

    They differ from `in_one_pass` if a family attends both ways within the prompt, or if its RoPE depends on the
    length.
    """
    ids = torch.tensor([prompt])
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=len(reply),
        forced_eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, so_far: [reply[len(so_far) - len(prompt)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits)


def difference(logits: torch.Tensor, tokens: list[Row]) -> float:
    """Return the largest error in a token's logprob, or the largest lead of another token over the chosen one."""
    logprobs = logits.log_softmax(-1)
    expected = logprobs[range(len(tokens)), [token["id"] for token in tokens]]
    lead = logprobs[:, len(SPECIAL) : ROWS].amax(-1) - expected
    off = (expected - torch.tensor([token["logprob"] for token in tokens])).abs()
    return float(torch.maximum(lead, off).max().nan_to_num(nan=float("inf")))


@torch.no_grad()
def compare(model: Any, tokenizer: Tokenizer, replies: list[Row]) -> Row:
    largest, row = 0.0, {"verdict": "right"}
    for text, reply in zip(prompts(), replies, strict=True):
        prompt, tokens = tokenizer.encode(text).ids, reply["details"]["tokens"]
        if (found := (reply["input_length"], len(tokens))) != (expected := (len(prompt), NEW_TOKENS)):
            return {"verdict": "wrong", "message": f"The tokens in and out number {found}, not {expected}."}
        ids = [token["id"] for token in tokens]
        off = difference(in_one_pass(model, prompt, ids), tokens)
        if off > TOLERANCE:
            with suppress(Exception):  # then the first verdict stands
                off = min(off, difference(by_generate(model, prompt, ids), tokens))
            row["message"] = "Agrees with generate(), which differs from one pass without a cache."
        if off > TOLERANCE:
            return {"verdict": "wrong", "message": f"Off by {off:.3g} after a prompt of {len(prompt)} tokens."}
        largest = max(largest, off)
    return row | {"difference": float(f"{largest:.2g}")}


def serve(folder: Path, base: Path, model: Any) -> Row:
    parameters = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "ignore_eos": True, "details": True}
    parameters["logit_bias"] = dict.fromkeys(BANNED, -100)
    row: Row = {}
    try:
        with EndpointHandler(folder, prompt_format="raw", device="cpu", dtype="float32", threads=1) as handler:
            row["runner"] = handler._service.info.plan["runner"]
            replies = handler({"inputs": prompts(), "parameters": parameters})
    except Exception as error:
        logging.getLogger("families").debug("%s", traceback.format_exc())
        message = " ".join(str(error).replace(f"{folder.parent}{os.sep}", "").split())
        if isinstance(error, LoadError):
            return {"verdict": "refused", "message": message}
        return {"verdict": "crashed", "message": f"{type(error).__name__}: {message}"} | row
    return compare(model, Tokenizer.from_file(str(base / "tokenizer.json")), replies) | row


def has_tower(family: str) -> bool:
    kind = transformers.CONFIG_MAPPING[family]
    return "vision_config" in kind.sub_configs and family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def image_chats() -> list[list[list[Any]]]:
    first, second = vision.random_image(0, (96, 64)), vision.random_image(1, (64, 128))
    return [[[first, "What?"]], [[first, second, "Which?"]], [[first, "What?"], ["A cat."], [second, "And this?"]]]


def build_oracle(family: str, folder: Path) -> tuple[Any, list[Any]]:
    """Return the family's oracle, and the chats that transformers itself can answer. The first is required."""
    chats = image_chats()
    if family in vision.FAMILIES:
        return vision.Oracle(family, folder), chats
    try:
        oracle = AnyOracle(family, folder)
        if not generated_logprobs(oracle.model, oracle.inputs(chats[0]), [10, 11])[:, 10].isfinite().all():
            raise ValueError("Its logits are not finite.")
    except Exception as error:
        raise UnbuiltError(_describe(error)) from error
    runnable = chats[:1]
    for chat in chats[1:]:
        with suppress(Exception):
            generated_logprobs(oracle.model, oracle.inputs(chat), [10, 11])
            runnable.append(chat)
    return oracle, runnable


def serve_images(oracle: Any, chats: list[Any]) -> Row:
    row: Row = {
        "route": "embeddings" if facts_of(oracle.family).images else "generic",
        "is_partial": len(chats) < len(image_chats()),
    }
    try:
        with vision.serving(oracle.folder, runner=os.environ.get("HANDRAIL_RUNNER", "auto"), device="cpu") as service:
            oracle.assert_matches(service, *chats)
    except Exception as error:
        logging.getLogger("families").debug("%s", traceback.format_exc())
        verdict = "refused" if isinstance(error, LoadError | InputError) else "crashed"
        return {"verdict": "wrong" if isinstance(error, AssertionError) else verdict, "message": _describe(error)}
    return {"verdict": "right"} | row


def run_cases(family: str, cases: list[str], root: Path, build_only: bool, pipe: Connection) -> None:
    """Build and serve each case in the child process. Send None once a case is built, and then its row."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keep what libraries print out of the JSON lines
    base, model = root / family, None
    for case in cases:
        folder = base if case == "full" else root / f"{family}+lora"
        try:
            if case == "images":
                run = partial(serve_images, *build_oracle(family, root / f"{family}+images"))
            else:
                model = save_family(family, base) if model is None else model
                model = save_lora(model, base, folder) if case == "lora" else model
                run = partial(serve, folder, base, model)
        except UnbuiltError as error:
            logging.getLogger("families").debug("%s", traceback.format_exc())
            pipe.send({"verdict": "unbuilt", "message": str(error)})
        else:
            pipe.send(None)
            pipe.send({"verdict": "built"} if build_only else run())


def receive(pipe: Connection, child: Any) -> Row | None:
    """Return the child's next message. Raise EOFError if it died, or went over the limit on time or memory."""
    deadline = time.monotonic() + SECONDS
    while not pipe.poll(0.1):
        with suppress(psutil.NoSuchProcess):
            if time.monotonic() > deadline or psutil.Process(child.pid).memory_info().rss > MEMORY:
                raise EOFError(f"It took more than {SECONDS} s or {MEMORY >> 30} GiB.")
    return pipe.recv()


def run_family(family: str, cases: list[str], root: Path, build_only: bool) -> Iterator[Row]:
    context = multiprocessing.get_context("fork")
    pipe, theirs = context.Pipe(duplex=False)
    child = context.Process(target=run_cases, args=(family, cases, root, build_only, theirs))
    child.start()
    theirs.close()
    try:
        for case in cases:
            failure = "unbuilt"
            try:
                while (row := receive(pipe, child)) is None:
                    failure = "crashed"
            except EOFError as error:
                child.kill()
                row = {"verdict": failure, "message": str(error) or "The process died."}
            yield {"family": family, "case": case} | row
    finally:
        child.kill()
        child.join()


def usually_has_an_encoder(family: str) -> bool:
    """Return whether the family's usual checkpoints are encoders, like BERT, or encoder-decoders, like Whisper."""
    if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES or family in DECODER_PARTS:
        return True
    return family in FAMILIES and bool(getattr(transformers.CONFIG_MAPPING[family](), "is_encoder_decoder", False))


def text_table(rows: list[Row]) -> Table:
    """Return each family's cells by its full weights, with a note of a LoRA that had another verdict."""
    loras = {row["family"]: row["verdict"] for row in rows if row["case"] == "lora"}
    table = {}
    for row in rows:
        if row["case"] == "full":
            lora = loras.get(row["family"], row["verdict"])
            mark = "" if lora == row["verdict"] else f" (LoRA {lora})"
            partly = row["verdict"] == "right" and usually_has_an_encoder(row["family"])
            runner = f"`{row['runner']}`" if "runner" in row else ""
            table[row["family"]] = (DECODER_ONLY if partly else row["verdict"], runner, mark)
    return table


def image_table(rows: list[Row]) -> Table:
    """Return each family's cells, with a note if transformers itself could not run all the chats."""
    return {
        row["family"]: (row["verdict"], row.get("route", ""), " (partly unbuilt)" if row.get("is_partial") else "")
        for row in rows
        if row["case"] == "images"
    }


def markdown(header: str, table: Table) -> str:
    groups = defaultdict(list)
    for family, (verdict, way, mark) in sorted(table.items()):
        groups[verdict, way].append(family + mark)
    order = ("right", DECODER_ONLY, "wrong", "crashed", "refused", "built", "unbuilt")
    lines = [header, "|---|---|---|---|"]
    for (verdict, way), names in sorted(groups.items(), key=lambda group: (order.index(group[0][0]), group[0])):
        lines.append(f"| {verdict} | {way} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines)


def updated(page: str, header: str, table: Table) -> str:
    """Return a page of the docs with the families of `table` moved to their new rows of the table under `header`."""
    [old] = re.findall(rf"{re.escape(header)}(?:\n\|.*)+", page)
    kept = {}
    for line in old.splitlines()[2:]:
        verdict, way, _, names = (cell.strip() for cell in line.strip("|").split("|"))
        for name in names.split(", "):
            family = name.partition(" ")[0]
            kept[family] = (verdict, way, name.removeprefix(family))
    return page.replace(old, markdown(header, kept | table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", help="families, by model_type, with commas between")
    parser.add_argument("--lora", action="store_true", help="also serve a LoRA that peft saved")
    parser.add_argument("--images", action="store_true", help="also serve images, if the family has a vision tower")
    parser.add_argument("--no-text", action="store_true", help="leave out the cases without images")
    parser.add_argument("--update", type=Path, metavar="PAGE", help="put the results into the tables of this page")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the saved folders here")
    parser.add_argument("--build-only", action="store_true", help="save and reload, and serve nothing")
    parser.add_argument("--debug", action="store_true", help="show tracebacks and Handrail's log")
    parser.add_argument(
        "--markdown", nargs="?", const="", metavar="JSONL", help="print the docs' table, of this run or of a saved one"
    )
    args = parser.parse_args()
    families = args.only.split(",") if args.only else list(FAMILIES)
    if unknown := [family for family in families if family not in FAMILIES]:
        parser.error(f"transformers {transformers.__version__} has no such family: {', '.join(unknown)}")

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    for name in ("handrail", "families"):
        logging.getLogger(name).addHandler(logging.StreamHandler())
        logging.getLogger(name).setLevel(logging.DEBUG if args.debug else logging.CRITICAL)
    torch.set_num_threads(1)  # tiny models gain nothing from more
    with suppress(ImportError):
        import peft.tuners.lora.bnb  # noqa: F401 (takes seconds, which each child would spend again)
    gc.freeze()  # or each child's collector copies the parent's memory

    rows = []
    if args.markdown:
        rows, families = [json.loads(line) for line in Path(args.markdown).read_text().splitlines()], []
    for family in families:
        cases = [] if args.no_text else ["full", "lora"] if args.lora else ["full"]
        cases += ["images"] if args.images and has_tower(family) else []
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(args.keep or scratch).resolve()
            for row in run_family(family, cases, root, args.build_only) if cases else ():
                rows.append(row)
                print(json.dumps(row), file=sys.stdout if args.markdown is None else sys.stderr, flush=True)
    for header, table in ((TEXT_HEADER, text_table(rows)), (IMAGE_HEADER, image_table(rows))):
        if table and args.update:
            args.update.write_text(updated(args.update.read_text(), header, table))
        elif table and args.markdown is not None:
            print(markdown(header, table), end="\n\n")
    counts = Counter(row["verdict"] for row in rows)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()), file=sys.stderr)
    sys.exit(1 if counts["wrong"] or counts["crashed"] else 0)


if __name__ == "__main__":
    main()
