"""The merged folder, against plain transformers."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from handrail import EndpointHandler
from handrail.core.errors import BatchError, ExportError
from handrail.core.prompt import Chat
from handrail.prompts.prompter import Prompter
from tests.service.test_mixture_adapters import adapted
from tests.support import templates, tokenizers
from tests.support.export import SYSTEM, export, with_tokenizer
from tests.support.models import greedy_of, logits_of
from tests.support.quantized import save_quantized
from tests.support.uploads import IDS, edit_tensors, gemma3, opened, small, upload, upload_adapter

CHATS = [
    [("user", "hello world")],
    [("user", "hello"), ("assistant", "what is the weather"), ("user", "in Paris?")],
    [("system", "the model"), ("user", "hello")],
]
THINKING = templates.PLAIN + "{{ '' if think is not defined or think else limits.words[0] }}"


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").float()


def write_rows(file, *chats):
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize(
    ("template", "settings"),
    [
        (templates.PLAIN, {}),
        ("\n  " + templates.PLAIN, {"bos_tokens": 1}),
        (templates.WITH_BOS, {"bos_tokens": 0}),
        (templates.STRICT, {}),
        (templates.DROPS_SYSTEM, {}),
        (templates.SHAREGPT, {}),
        (templates.PARTS, {}),
        (THINKING, {"chat_template_kwargs": {"think": False, "limits": {"words": ['"no"', 1.5, None], "a": {}}}}),
        (templates.PLAIN, {"chat_template": templates.WORDS}),
        (None, {"prompt_template": 'Q: {input} {"json": {{x}}} {input}\nA:'}),
    ],
)
def test_transformers_gives_handrails_prompt_ids(tmp_path, template, settings):
    with_tokenizer(tmp_path / "model", tokenizers.build("bytes", template))
    settings = settings | {"system_prompt": SYSTEM}
    flags = [
        f"--{name.replace('_', '-')}={json.dumps(it) if isinstance(it, dict) else it}" for name, it in settings.items()
    ]
    assert "transformers gives all 6 chats the same prompt ids" in export(tmp_path / "model", tmp_path / "out", *flags)
    served, tokenizer = (
        opened(tmp_path / "model", **settings),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    for chat in CHATS:
        messages = [{"role": role, "content": text} for role, text in chat]
        ours = Prompter(served.tokenizer, served.settings).encode(Chat(tuple(messages)), 999, False, "")
        assert tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False) == list(ours.ids)
        assert (SYSTEM in ours.text) == (chat[0][0] == "user")


def test_a_prompt_that_cannot_be_matched_is_reported(tmp_path):
    with_tokenizer(tmp_path / "model", tokenizers.build("bytes", templates.PLAIN))
    printed = export(tmp_path / "model", tmp_path / "out", "--system-prompt", "Never write <|close|>.", status=1)
    assert re.search(r"Mismatch transformers gives 5 of 6 chats another prompt .* has \['<\|close\|>'", printed)
    assert (tmp_path / "out/model.safetensors").exists()


def test_generate_has_the_same_defaults_and_end_tokens(tmp_path):
    tokenizer = tokenizers.build("bytes", templates.PLAIN)
    with_tokenizer(model := tmp_path / "model", tokenizer)
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.7, "num_beams": 3}')
    export(model, tmp_path / "sampled", "--top-p", "0.5")
    config = transformers.GenerationConfig.from_pretrained(tmp_path / "sampled")
    assert (config.do_sample, config.temperature, config.top_p, config.top_k) == (True, 0.7, 0.5, 0)
    assert config.eos_token_id == tokenizer.convert_tokens_to_ids(["</s>", "<|close|>"])

    (model / "handrail.toml").write_text("temperature = 0\nrepetition_penalty = 1.4\nmax_new_tokens = 25\n")
    export(model, tmp_path / "out")
    with EndpointHandler(str(model)) as handler:
        [reply] = handler({"inputs": "hello", "parameters": {"details": True}})
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "hello"}], add_generation_prompt=True, return_dict=False
    )
    theirs = loaded(tmp_path / "out").generate(torch.tensor([prompt]))[0, len(prompt) :]
    assert theirs.tolist() == [token["id"] for token in reply["details"]["tokens"]]


def test_the_rounding_of_a_merge_is_measured(tmp_path):
    oracle = upload_adapter(tmp_path / "own", tmp_path / "base")
    data = write_rows(tmp_path / "rows.jsonl", [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes")])
    printed = export(tmp_path / "own", tmp_path / "half", "--dtype", "bfloat16", "--data", data, measures=True)
    assert "The rows all have the system prompt 'Be brief.'" in printed
    assert {tensor.dtype for tensor in load_file(tmp_path / "half/model.safetensors").values() if tensor.ndim > 1} == {
        torch.bfloat16
    }
    chat = json.loads(data.read_text())["messages"][:2]
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "base").apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    count = int(re.search(r"of (\d+) positions", printed)[1])
    ids = prompt + greedy_of(oracle, prompt, count)[:-1]
    ours, theirs = (
        torch.from_numpy(logits_of(each, ids)[-count:]).double().log_softmax(-1)
        for each in (oracle, loaded(tmp_path / "half"))
    )
    whole = (ours.exp() * (ours - theirs)).sum(-1).mean().item()
    assert whole / 3 < float(re.search(r"served model is (\S+) a token", printed)[1]) < whole * 1.05

    printed = export(
        tmp_path / "own", tmp_path / "whole", "--data", data, "--system-prompt", "Be brief.", measures=True
    )
    assert "1 of 1 greedy replies stay the same" in printed and "Warning" not in printed
    assert float(re.search(r"served model is (\S+) a token", printed)[1]) < whole / 100


def test_a_named_adapter_goes_with_its_own_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDRAIL_BASE_MODEL", str(tmp_path / "base"))
    base = upload(small(), tmp_path / "base")
    oracle = adapted(base, tmp_path / "acme", target_modules=["v_proj"])
    adapted(base, tmp_path / "other", target_modules=["q_proj"])
    (tmp_path / "acme/handrail.toml").write_text('system_prompt = "You work for Acme."')
    flags = [f"--adapters={name}={tmp_path / name}" for name in ("acme", "other")]
    with pytest.raises(ExportError, match="has no adapter acne. It has acme, other. Did you mean acme?"):
        export(tmp_path / "base", tmp_path / "out", *flags, "--adapter-id", "acne")
    printed = export(tmp_path / "base", tmp_path / "out", *flags, "--adapter-id", "acme", measures=True)
    assert "6 of 6 greedy replies stay the same" in printed and "Named adapters are not included (other)" in printed
    np.testing.assert_allclose(logits_of(loaded(tmp_path / "out"), IDS), logits_of(oracle, IDS), atol=2e-4)
    assert "You work for Acme." in transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_stored_integers_are_copied(tmp_path):
    save_quantized("w4a16", small(hidden_size=64, intermediate_size=96), tmp_path / "model")
    assert "Left out" not in export(tmp_path / "model", tmp_path / "out", "--quantize", "int4")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert opened(tmp_path / "out").config.quantization == opened(tmp_path / "model").config.quantization


def test_a_tower_travels_even_if_it_is_not_served(tmp_path):
    model = upload(gemma3(), tmp_path / "model")
    export(tmp_path / "model", tmp_path / "out", "--no-images")
    again = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), model.state_dict())


def test_what_cannot_travel_is_named(repo, tmp_path):
    assert "Left out" not in export(repo, tmp_path / "plain")
    (repo / "handler.py").write_text("import handrail\nclass EndpointHandler(handrail.EndpointHandler):\n    x = 1\n")
    settings = 'candidate_labels = ["a", "b"]\nprompt_template = "{a} {b}"\npresence_penalty = 1\nquantize = "int8"'
    (repo / "handrail.toml").write_text(settings + '\nreply_format = "string"')
    printed = export(repo, tmp_path / "out").partition("Left out")[2]
    for name in ("handler.py", "candidate_labels", "prompt_template", "presence_penalty", "quantize", "reply_format"):
        assert name in printed


def test_a_failure_leaves_nothing(tmp_path):
    upload_adapter(tmp_path / "own", tmp_path / "base")
    with pytest.raises(BatchError):
        export(tmp_path / "own", tmp_path / "out", "--data", tmp_path / "absent.jsonl")
    edit_tensors(tmp_path / "own/adapter_model.safetensors", lambda ts: {n: t * torch.nan for n, t in ts.items()})
    with pytest.raises(ExportError, match="has NaN or infinite values"):
        export(tmp_path / "own", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["base", "own"]
