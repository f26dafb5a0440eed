import weakref

import accelerate
import peft
import pytest
import torch
import transformers

from handrail.core.errors import EngineError
from handrail.core.runner import Work
from handrail.runners.sampling.device import sample_on_device
from tests.support.models import greedy_of
from tests.support.runners import (
    CONTEXT,
    FAMILIES,
    VOCABULARY,
    WINDOW,
    Operations,
    asking,
    assert_matches,
    family,
    longrope,
    runner_for,
    serve,
    small,
    text,
)


def packed(model, **settings):
    """Its unwritten slots hold NaN, as any uninitialised memory may."""
    runner = runner_for(model, runner="packed", **settings)
    for slots in (*runner.eager.cache.keys, *runner.eager.cache.values):
        slots.fill_(torch.nan)
    return runner


def mixed():
    lengths = (1, 7, 16, 21, 33, 70)
    return [asking(text(n, n), 4 + n % 9, decoder_input_details=n == 70) for n in lengths]


@pytest.mark.parametrize("name", FAMILIES)
def test_mixed_batches_and_prefix_hits_match_transformers_past_the_window(name):
    model = family(name)
    shared = text(70, 70)[:37]  # two whole blocks, and part of a third that must be copied
    replies, totals = serve(packed(model), mixed(), [asking(shared + text(5, 1)), asking(shared + text(30, 2))])
    assert totals.sequence_steps > 2 * totals.steps
    assert [reply.ending.num_cached_tokens for reply in replies[-2:]] == [37, 37]
    assert_matches(model, replies)


@pytest.mark.parametrize("name", FAMILIES)
def test_preemption_and_drafts_change_nothing(name):
    model = family(name)
    runner = packed(model, cache_tokens=96)
    prompt = text(WINDOW + 5)
    right = greedy_of(model, prompt, 4)
    for draft, kept in [(right[:3], 4), ([right[0], right[1] ^ 1, right[2]], 2)]:
        work = Work(0, asking(prompt), prompt, 0, len(prompt), [4, 2], tuple(draft))
        assert [token.id for token in runner.run([work])[0].tokens] == right[:kept]
    replies, totals = serve(runner, [asking(text(4, seed) * 7, 24) for seed in range(2)])
    assert totals.preemptions
    assert_matches(model, replies)


def test_the_device_sampler_serves_the_engine_with_its_drafts():
    model = family("llama")
    runner = packed(model)
    runner.sampler = sample_on_device
    replies, totals = serve(runner, mixed(), [asking(text(5) * 4, 100)])
    assert totals.drafted_tokens > totals.accepted_tokens
    assert_matches(model, replies)


def test_longrope_follows_each_sequences_own_length():
    model = longrope(switch=40)
    requests = [asking(text(37), 7), asking(text(41, 3), 2), asking(text(9, 2), 7), asking(text(37) + text(40, 1), 3)]
    assert_matches(model, serve(packed(model), requests, requests[:1])[0], stepwise=True)


def test_a_multimodal_checkpoint_serves_its_text():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=family("gemma3_text").config.to_dict(), vision_config=vision | {"image_size": 32}
    )
    model = transformers.Gemma3ForConditionalGeneration._from_config(config, attn_implementation="eager").eval()
    assert_matches(model, serve(packed(model), mixed())[0])


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_peft_layers_stay_as_they_are(options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(small("llama"), config).eval()
    assert_matches(model, serve(packed(model), mixed())[0])


def test_bitsandbytes_layers_stay_as_they_are(tmp_path):
    pytest.importorskip("bitsandbytes")
    small("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    assert_matches(model, serve(packed(model), mixed())[0])


def test_layers_placed_by_accelerate_are_served(tmp_path):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    model = accelerate.dispatch_model(small("llama"), places, offload_dir=tmp_path)
    assert_matches(family("llama"), serve(packed(model), mixed()[:4])[0])


def decoding(lengths):
    works, first = [], 0
    for sequence, length in enumerate(lengths):
        count = -(-length // 16)
        blocks = list(range(first, first + count))[::-1]
        works.append(Work(sequence, asking((3,)), [3] * length, length - 1, length, blocks))
        first += count
    return works


@pytest.mark.parametrize("as_rows", [True, False])
def test_attention_costs_each_sequence_its_own_length(as_rows):
    def elements(lengths, cache_tokens):
        runner = packed(family("llama"), cache_tokens=cache_tokens)
        with Operations() as run:
            runner.eager.logits(decoding(lengths), [as_rows] * len(lengths))
        made = (it for op, _, _, it in run.calls if op.overloadpacket.__name__ == "index_select")
        return sum(tensor.numel() for tensor in made)

    short, one_long, all_long = (elements(lengths, 1024) for lengths in ([32] * 8, [128] + [32] * 7, [128] * 8))
    assert 0 < one_long - short == (all_long - short) / 8
    assert elements([32] * 8, 8192) == short


def test_only_wanted_positions_reach_the_output_layer():
    model = small("llama")
    runner, shapes = packed(model), []
    model.lm_head.register_forward_hook(lambda _, __, output: shapes.append(tuple(output.shape)))
    prompt = text(30)
    runner.run([Work(0, asking(prompt), prompt, 0, 30, [0, 1]), Work(1, asking(prompt), prompt, 0, 10, [2, 3])])
    assert shapes == [(1, 1, VOCABULARY)]


def test_running_out_of_memory_fails_only_the_request_that_is_too_large():
    model = small("llama")
    runner = packed(model)

    def limit(_, inputs):
        if inputs[0].shape[1] > 60:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.model.layers[1].mlp.register_forward_pre_hook(limit)
    (small_one, large, other), _ = serve(runner, [asking(text(9)), asking(text(CONTEXT - 10, 1)), asking(text(20, 2))])
    assert isinstance(large.ending.error, EngineError)
    assert "ran out of memory" in str(large.ending.error)
    assert_matches(model, [small_one, other])


def test_closing_lets_go_of_the_weights_and_the_cache():
    model = small("llama")
    runner = packed(model)
    held = [weakref.ref(model.lm_head.weight), weakref.ref(runner.eager.cache.keys[0])]
    del model
    runner.close()
    assert [reference() for reference in held] == [None, None]
