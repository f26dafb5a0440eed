import asyncio
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from handrail import EndpointHandler, EngineError, InputError, LoadError
from tests.support.models import GPT2, SMALL, small_tokenizer
from tests.support.uploads import small, upload

QUESTION = "What is the capital of France?"
COPY = "Repeat this exactly: one red fox, two blue owls, three green frogs, one red fox, two blue owls."


def ask(handler, inputs=QUESTION, **parameters):
    [reply] = handler({"inputs": inputs, "parameters": {"max_new_tokens": 12} | parameters})
    return reply


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    upload(small(), folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def handler(folder):
    with EndpointHandler(folder) as handler:
        yield handler


def test_greedy_text_equals_that_of_float32_transformers(smol):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(SMALL).float(), small_tokenizer()
    chat = [{"role": "user", "content": COPY}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=16, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    accepted = smol._service.engine.stats.accepted_tokens
    assert ask(smol, COPY, max_new_tokens=16) == {
        "generated_text": tokenizer.decode(ids, skip_special_tokens=True).strip(),
        "finish_reason": "eos_token",
        "generated_tokens": len(ids),
        "input_length": prompt["input_ids"].shape[1],
        "output_length": len(ids),
    }
    assert smol._service.engine.stats.accepted_tokens > accepted
    assert smol._service.info.plan["runner"] == "fused"


def test_distilgpt2_through_sequential_equals_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    ids = model.generate(**tokenizer("The old bridge", return_tensors="pt"), max_new_tokens=12, do_sample=False)[0]
    with EndpointHandler(GPT2, runner="sequential") as handler:
        assert ask(handler, "The old bridge", return_full_text=True)["generated_text"] == tokenizer.decode(ids)


def test_endings(smol):
    whole = ask(smol)
    assert (whole["generated_text"], whole["finish_reason"]) == ("The capital of France is Paris.", "eos_token")
    stopped = ask(smol, stop=["of Fra", "never"])
    assert (stopped["generated_text"], stopped["finish_reason"]) == ("The capital", "stop_sequence")
    named = ask(smol, stop="<|im_end|>", ignore_eos=True)
    assert (named["generated_text"], named["finish_reason"]) == (whole["generated_text"], "stop_sequence")
    assert ask(smol, stop="<|im_end|>") == whole
    assert ask(smol, min_new_tokens=12)["generated_tokens"] == 12


@pytest.mark.parametrize("parameters", [{}, {"stop": "is Pa"}, {"stop": "is Pa!"}, {"return_full_text": True}])
def test_a_stream_joined_is_the_whole_reply(smol, parameters):
    chunks = list(smol.stream({"inputs": QUESTION, "parameters": parameters}))
    assert len(chunks) > 2
    assert "".join(chunks) == ask(smol, **parameters)["generated_text"]


def test_logprobs_have_the_same_bits_alone_and_among_other_requests(folder, handler):
    payloads = [
        {
            "inputs": "ab" * 9 * n + "?",
            "parameters": {"max_new_tokens": 40 - n, "details": True, "ignore_eos": True} | more,
        }
        for n, more in enumerate(
            [{}, {"seed": 0, "top_p": 0.9}, {"repetition_penalty": 1.2}, {"seed": 1, "top_k": 2}] * 2
        )
    ]
    with EndpointHandler(folder, prefix_cache=False, speculation=False, threads=1) as plain:
        alone = [plain(payload)[0]["details"]["tokens"] for payload in payloads]
    totals, start = handler._service.engine.stats, threading.Barrier(len(payloads))
    steps = totals.steps

    def call(payload):
        start.wait()
        return handler(payload)[0]["details"]["tokens"]

    with ThreadPoolExecutor(len(payloads)) as pool:
        assert list(pool.map(call, payloads)) == alone
    assert totals.steps - steps < sum(map(len, alone)) / 2


def test_a_list_is_answered_in_order(handler):
    prompts = ["one", [{"role": "user", "content": "two"}], "three " * 20]
    assert handler({"inputs": prompts, "parameters": {"max_new_tokens": 12}}) == [ask(handler, one) for one in prompts]


def test_a_reported_seed_repeats_the_reply(handler):
    first, second = (ask(handler, temperature=2, details=True, ignore_eos=True)["details"] for _ in range(2))
    again = ask(handler, temperature=2, details=True, ignore_eos=True, seed=first["seed"])["details"]
    assert again["tokens"] == first["tokens"] != second["tokens"]
    assert ask(handler, details=True)["details"]["seed"] is None


def test_best_of_keeps_the_likeliest_sample(handler):
    def mean(details):
        return np.mean([token["logprob"] for token in details["tokens"]])

    details = ask(handler, do_sample=True, best_of=3, seed=5, details=True)["details"]
    singles = [ask(handler, do_sample=True, seed=seed, details=True)["details"] for seed in (5, 6, 7)]
    assert [mean(one) for one in (details, *details["best_of_sequences"])] == sorted(map(mean, singles), reverse=True)


def test_prompt_details_and_top_tokens(handler):
    reply = ask(handler, decoder_input_details=True, top_n_tokens=2, max_new_tokens=3, ignore_eos=True)
    prefill, tokens, top = (reply["details"][key] for key in ("prefill", "tokens", "top_tokens"))
    assert [token["logprob"] is None for token in prefill] == [True] + [False] * (reply["input_length"] - 1)
    assert [best for best, _ in top] == tokens


def test_the_reply_is_cut_to_the_room_left_and_a_longer_prompt_is_refused(handler):
    reply = ask(handler, "x" * 480, max_new_tokens=10**9, ignore_eos=True)
    assert (reply["input_length"] + reply["output_length"], reply["finish_reason"]) == (512, "length")
    with pytest.raises(InputError, match="inputs: .*618.*512"):
        ask(handler, "x" * 600)
    assert ask(handler, "x" * 600, truncate=30)["input_length"] == 30


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"best_of": 2}, "best_of: needs sampling"),
        ({"best_of": 99, "do_sample": True}, "max_best_of"),
        ({"logit_bias": {"9999": 1}}, "logit_bias.*9999"),
        ({"min_new_tokens": 13}, "min_new_tokens"),
        ({"stop": list("ab" * 20)}, "max_stop_sequences"),
        ({"stop": "a" * 300}, "stop.*256"),
    ],
)
def test_limits_are_refused_before_a_stream_starts(handler, parameters, cause):
    with pytest.raises(InputError, match=cause):
        ask(handler, **parameters)
    with pytest.raises(InputError, match=cause.partition(":")[0] if "best_of" not in parameters else "best_of"):
        handler.stream({"inputs": "Hi", "parameters": {"max_new_tokens": 12} | parameters})


def test_too_many_inputs_are_refused(handler):
    with pytest.raises(InputError, match="max_inputs"):
        handler({"inputs": ["Hi"] * 257})


def test_it_can_be_called_inside_a_running_event_loop(handler):
    async def host():
        return ask(handler)

    assert asyncio.run(host()) == ask(handler)


def test_dropping_a_stream_cancels_it(smol):
    totals = smol._service.engine.stats
    steps = totals.steps
    stream = smol.stream({"inputs": "Count.", "parameters": {"ignore_eos": True, "max_new_tokens": 400}})
    next(stream)
    del stream
    ask(smol, max_new_tokens=2)
    assert smol._service.engine.scheduler_stats.running == 0
    assert totals.steps - steps < 50


def test_the_system_prompt_is_read_at_start_up(folder):
    with EndpointHandler(folder, system_prompt="Be brief. " * 10) as handler:
        assert ask(handler, details=True)["details"]["cached_tokens"] > 100


@pytest.mark.parametrize("how", ["close", "collect"])
def test_the_threads_and_the_memory_are_freed(folder, how):
    before = set(threading.enumerate())
    handler = EndpointHandler(folder, threads=2)
    ask(handler)
    weights = weakref.ref(handler._service.engine._runner.model.program._arena)
    assert len(set(threading.enumerate()) - before) >= 2
    if how == "close":
        handler.close()
        handler.close()
        with pytest.raises(EngineError, match="closed"):
            ask(handler)
    else:
        del handler
    assert not {thread for thread in threading.enumerate() if thread.name.startswith("handrail")} - before
    assert weights() is None


def test_a_failed_warm_up_fails_the_load(tmp_path):
    model, before = small(), set(threading.enumerate())
    with torch.no_grad():
        model.model.norm.weight[0] = torch.nan
    upload(model, tmp_path)
    with pytest.raises(LoadError, match="warm-up.*not finite"):
        EndpointHandler(tmp_path)
    assert not {thread for thread in threading.enumerate() if thread.name.startswith("handrail")} - before


@pytest.mark.once
def test_importing_and_asking_for_help_load_nothing_heavy():
    code = """
import sys
from typer.testing import CliRunner
import handrail
from handrail.cli.app import app
for command in ("generate", "chat", "serve", "check", "bundle", "batch", "bench"):
    assert CliRunner().invoke(app, [command, "--help"]).exit_code == 0, command
print(*sorted({"torch", "transformers", "starlette", "uvicorn", "llvmlite"} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
