"""Exported GGUF files in the real llama.cpp: their prompt ids, accuracy and KL, beside llama.cpp's own Q4_0.

    python -m benchmarks.export MODEL TUNED --data test.jsonl --scratch FOLDER

TUNED is what `handrail tune MODEL --quantize int4` wrote. The rows have `messages`, of which the last is the answer. A
row is right if each token of its answer, and the end token, is the likeliest one, so that greedy decoding writes it.
KL is from the F16 file, over the whole vocabulary, at those tokens. Results are kept in FOLDER, and a second run reuses
them. It needs the packages in benchmarks/requirements.txt.
"""

import argparse
import ctypes
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import llama_cpp
import numpy as np
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.export.job import export_model
from handrail.export.served import ServedModel
from handrail.opening.checkpoint import open_checkpoint
from handrail.service.assembly import load_service


def read_rows(model, data):
    """Return each row's chat without its answer, Handrail's prompt ids, and the answer's ids."""
    served, rows = ServedModel.of(open_checkpoint(model, {})), []
    for line in Path(data).read_text().splitlines():
        *chat, answer = json.loads(line)["messages"]
        prompt = served.prompt(chat)
        rows.append(
            (chat, prompt.ids, (*served.prompter.encode_reply(prompt.text, answer["content"]), served.end_tokens[0]))
        )
    return rows


def exported(model, folder, data):
    if not folder.exists():
        export_model(open_checkpoint(model, {}), folder, as_gguf=True, data=data)
    return folder / "model.gguf"


def own_q4_0(source, file):
    if not file.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(options)):
            raise RuntimeError("llama.cpp could not quantise to Q4_0")
    return file


def in_handrail(model, rows, saved):
    """Return whether each row is right."""
    if not saved.exists():
        with closing(load_service(model, {})) as service:
            scoring = []
            for _, prompt, answer in rows:
                [prepared] = service.prepare([Request(TokenIds(prompt))])
                request = replace(prepared.engine_request.scoring(answer), num_prompt_top_tokens=1)
                scoring.append(replace(prepared, engine_request=request))
            outputs = sorted(service.outputs(scoring), key=lambda output: output.index)
        np.save(saved, [all(token.id == token.top[0].id for token in output.prefill[1:]) for output in outputs])
    return np.load(saved)


def in_llama_cpp(file, rows, saved, threads):
    """Return whether each row gets Handrail's prompt ids and is right, and the logprobs at all the answers' tokens."""
    if not saved.exists():
        options = {"n_ctx": 512, "n_threads": threads, "n_threads_batch": threads, "logits_all": True, "verbose": False}
        options["n_ubatch"] = 16  # a build with BLAS would expand the weights for larger batches, unlike in decoding
        same, right, logprobs = [], [], []
        with closing(llama_cpp.Llama(str(file), **options)) as model:
            eos, bos = (model.detokenize([id], special=True).decode() for id in (model.token_eos(), model.token_bos()))
            render = Jinja2ChatFormatter(model.metadata["tokenizer.chat_template"], eos, bos)
            for chat, prompt, answer in rows:
                ids = model.tokenize(render(messages=chat).prompt.encode(), add_bos=False, special=True)
                model.reset()
                model.eval([*ids, *answer[:-1]])
                logits = model.scores[len(ids) - 1 :][: len(answer)]
                same.append(tuple(ids) == prompt)
                right.append(tuple(logits.argmax(axis=1)) == answer)
                logprobs.append(llama_cpp.Llama.logits_to_logprobs(logits))
        np.savez(saved, same=same, right=right, logprobs=np.concatenate(logprobs))
    return np.load(saved)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tuned")
    parser.add_argument("--data", required=True)
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    rows, scratch = read_rows(args.model, args.data), args.scratch
    scratch.mkdir(parents=True, exist_ok=True)
    files = {"F16": exported(args.model, scratch / "F16", args.data)}
    files |= {
        "Q4_0": own_q4_0(files["F16"], scratch / "Q4_0.gguf"),
        "tuned": exported(args.tuned, scratch / "tuned", args.data),
    }
    for name, model in (("model", args.model), ("tuned", args.tuned)):
        print(f"Handrail, {name}: {in_handrail(model, rows, scratch / f'{name}.npy').sum()} of {len(rows)} right")
    results = {name: in_llama_cpp(file, rows, scratch / f"{name}.npz", args.threads) for name, file in files.items()}
    reference = results["F16"]["logprobs"]
    for name, result in results.items():
        kl = np.mean([np.exp(p) @ (p - q) for p, q in zip(reference, result["logprobs"], strict=True)])
        print(
            f"llama.cpp, {name}: {files[name].stat().st_size / 1e6:.0f} MB, {result['same'].sum()} same prompt "
            f"ids, {result['right'].sum()} right, KL {kl:.4f} over {len(reference):,} tokens"
        )


if __name__ == "__main__":
    main()
