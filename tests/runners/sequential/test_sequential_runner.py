import copy

import peft
import pytest
import torch
import transformers

from handrail.core.errors import LoadError
from handrail.core.runner import Work
from handrail.planning.memory import working_bytes
from tests.support.models import GPT2
from tests.support.runners import (
    CONTEXT,
    FAMILIES,
    VOCABULARY,
    WINDOW,
    asking,
    assert_matches,
    family,
    longrope,
    runner_for,
    serve,
    settings_with,
    small,
    text,
)

KINDS = {
    "gpt2": {},
    "bloom": {},
    "mistral": FAMILIES["mistral"],
    "gemma2": FAMILIES["gemma2"],
    "gemma3_text": FAMILIES["gemma3_text"],
    "mamba": {"state_size": 4},
    "rwkv": {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 3, "attention_window_size": WINDOW, "lru_width": 32},
    "roberta": {"is_decoder": True},
}


def sequential(model, **settings):
    return runner_for(model, runner="sequential", **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_cache_is_used_and_matches_transformers(kind):
    model = small(kind, **KINDS[kind])
    runner = sequential(model)
    assert runner.mode.cached
    requests = [asking(text(19), 10), asking(text(1, 1), 4), asking(text(40, 2), 3, decoder_input_details=True)]
    assert_matches(model, serve(runner, requests)[0])


def test_long_prompts_go_in_chunks_and_survive_preemption():
    model = family("mistral")
    runner = sequential(model, cache_tokens=CONTEXT)
    assert runner.capabilities.chunked_prefill
    requests = [asking(text(30), 50), asking(text(30, 1), 50), asking(text(100, 2), 2, decoder_input_details=True)]
    replies, totals = serve(runner, requests)
    assert totals.preemptions
    assert_matches(model, replies)


@pytest.mark.parametrize("kind", ["mamba", "gemma2", "recurrent_gemma"])
def test_a_prompt_that_comes_whole_is_scored_a_few_rows_at_a_time(kind, monkeypatch):
    monkeypatch.setattr("handrail.runners.sequential.cache_mode._may_chunk", lambda _: False)
    monkeypatch.setattr("handrail.runners.sequential.runner.SCORED_ROWS", 16)
    model, rows = small(kind, **KINDS[kind]), []
    runner = sequential(model)
    requests = [asking(text(n, n), 3, decoder_input_details=True) for n in (1, 48, 65)] + [asking(text(70), 2)]
    with model.get_output_embeddings().register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1])):
        replies, _ = serve(runner, requests)
    assert max(rows) == 16
    assert_matches(model, replies)


def test_distilgpt2_equals_generate():
    from handrail import EndpointHandler

    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    prompt = tokenizer("The lighthouse keeper said that", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=10, do_sample=False)[0, -10:].tolist()
    with EndpointHandler(GPT2, runner="sequential", threads=1) as handler:
        parameters = {"max_new_tokens": 10, "do_sample": False, "details": True}
        [reply] = handler({"inputs": "The lighthouse keeper said that", "parameters": parameters})
    assert [token["id"] for token in reply["details"]["tokens"]] == expected


def test_longrope_rereads_a_sequence_that_outgrows_its_short_frequencies():
    model = longrope(switch=40)
    replies, _ = serve(sequential(model), [asking(text(37), 7), asking(text(50, 1), 3), asking(text(9, 2), 7)])
    assert_matches(model, replies, stepwise=True)


def test_one_sequence_does_not_stretch_dynamic_rope_for_another():
    model = small("llama", max_position_embeddings=32, rope_scaling={"rope_type": "dynamic", "factor": 4.0})
    untouched = copy.deepcopy(model)
    replies, _ = serve(sequential(model), [asking(text(100), 1)], [asking(text(40, 1), 1)])
    assert_matches(untouched, replies[1:])


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_adapters_with_virtual_tokens_step_down_to_here(config):
    model = peft.get_peft_model(small("llama"), config(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    runner = runner_for(model)
    assert runner.capabilities.name == "sequential"
    assert_matches(model, serve(runner, [asking(text(9)), asking(text(4, 1))])[0])


class Handwritten(transformers.PreTrainedModel):
    """As remote code may be: it knows no cache, no positions and no `logits_to_keep`."""

    config_class = transformers.PretrainedConfig

    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(VOCABULARY, 16)
        self.memory = torch.nn.GRU(16, VOCABULARY, batch_first=True)

    def get_input_embeddings(self):
        return self.embed

    def forward(self, input_ids, **_):
        return transformers.modeling_outputs.CausalLMOutput(logits=5 * self.memory(self.embed(input_ids))[0])


def test_a_model_that_ignores_the_cache_is_fed_its_whole_history(caplog):
    model = Handwritten().eval()
    runner = runner_for(model)
    assert not runner.mode.cached
    assert "Long texts will be slow" in caplog.text
    assert_matches(model, serve(runner, [asking(text(9)), asking(text(5, 1), decoder_input_details=True)])[0])


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(LoadError, match="not a causal language model.*is_decoder"):
        runner_for(small("bert"))


def test_a_failure_is_one_works_own_and_leaves_no_half_written_cache():
    model = small("llama")
    runner = sequential(model)
    history = text(8)

    def work(sequence, start, stop):
        return Work(sequence, asking(history), history[:stop], start, stop, ())

    runner.run([work(0, 0, 7), work(1, 0, 7)])

    def fail_once(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    hook = model.model.layers[1].register_forward_pre_hook(fail_once)
    failed, other = runner.run([work(0, 7, 8), work(1, 7, 8)])
    [retried] = runner.run([work(0, 7, 8)])
    assert "ran out of memory" in str(failed.error)
    assert retried.tokens[0].logprob == pytest.approx(other.tokens[0].logprob, abs=1e-5)


def test_memory_bounds_the_tokens_and_the_recurrent_states_held(monkeypatch):
    monkeypatch.setattr("handrail.planning.memory.available_memory", lambda: working_bytes("cpu", 0) + 2 * 256 * 320)
    assert sequential(family("llama"), cache_tokens=None).capabilities.num_blocks * 16 == 320  # 256 bytes a token
    held = sequential(small("mamba", state_size=4), cache_tokens=None).capabilities.max_sequences
    assert 1 < held < settings_with().max_batch_size
