"""What `check --data` adds once the model is loaded, and what it suggests from the replies."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers

from handrail import EndpointHandler
from handrail.core.errors import BundleError
from tests.support.training import NEW, PAIRS, chat, chat_rows, checked, run, save_model, write_rows

pytestmark = pytest.mark.once
SYSTEM = "Sort the ticket."


def loss_of(model, tokenizer, system):
    """Return transformers' mean loss over the replies' tokens, with the one that ends each."""
    total, count = 0.0, 0
    for question, reply in PAIRS:
        text = tokenizer.apply_chat_template(chat(question, system=system), tokenize=False, add_generation_prompt=True)
        prompt, answer = (tokenizer.encode(each, add_special_tokens=False) for each in (text, f"{reply}<|close|>"))
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss * len(answer), count + len(answer)
    return total / count


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Save a base, an adapter that has not been trained, and one that has. Return the folder and the true losses."""
    root = tmp_path_factory.mktemp("trained")
    tokenizer = save_model(root / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(root / "base").float()
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    model.save_pretrained(root / "idle")
    losses, optimizer = {"base": loss_of(model, tokenizer, SYSTEM).item()}, torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(6):
        optimizer.zero_grad()
        loss_of(model, tokenizer, SYSTEM).backward()
        optimizer.step()
    model.save_pretrained(root / "adapter")
    losses |= {"trained": loss_of(model, tokenizer, SYSTEM).item(), "served": loss_of(model, tokenizer, None).item()}
    write_rows(root / "train.jsonl", chat_rows(SYSTEM))
    return root, losses


@pytest.mark.parametrize("runner", ["fused", "packed"])
def test_the_losses_are_those_of_transformers(trained, runner):
    root, losses = trained
    report = checked(root / "adapter", root / "train.jsonl", "--generate", "--runner", runner)
    assert report["loss"] == pytest.approx(losses | {"rows": len(PAIRS)}, abs=1e-3)
    assert losses["trained"] < losses["served"] and report["warnings"] == []


def test_an_adapter_that_does_not_lower_the_loss_is_pointed_out(trained):
    root, _ = trained
    [warning] = checked(root / "idle", root / "train.jsonl", "--generate")["warnings"]
    assert "does not lower the loss" in warning


def test_a_named_adapter_is_checked_with_its_own_settings(trained, tmp_path):
    root, losses = trained
    own = shutil.copytree(root / "adapter", tmp_path / "own")
    (own / "handrail.toml").write_text(f'system_prompt = "{SYSTEM}"')
    adapters = ("--adapters", json.dumps({"own": str(own), "bare": str(root / "adapter")}))
    report = checked(root / "base", root / "train.jsonl", *adapters, "--adapter-id", "own", "--generate")
    assert report["mismatches"] == []
    assert (report["loss"]["served"], report["loss"]["base"]) == pytest.approx(
        (losses["trained"], losses["base"]), abs=1e-3
    )
    assert checked(root / "base", root / "train.jsonl", *adapters, "--adapter-id", "bare")["fix"] == {
        "system_prompt": SYSTEM
    }
    result = run(
        "check", root / "base", "--data", root / "train.jsonl", *adapters, "--adapter-id", "ow", "--no-generate"
    )
    assert result.exit_code == 1 and "own" in result.stdout.rpartition("Fault")[2]


def test_check_shows_a_named_adapters_own_prompt_and_refuses_its_bad_grammar(trained, tmp_path):
    root, own = trained[0], shutil.copytree(trained[0] / "adapter", tmp_path / "own")
    flags = ("--adapters", json.dumps({"own": str(own)}), "--no-generate")
    (own / "handrail.toml").write_text(f'system_prompt = "{SYSTEM}"')
    result = run("check", root / "base", *flags, "--adapter-id", "own", "--data", root / "train.jsonl", "--json")
    assert SYSTEM in json.loads(result.stdout)["prompt"]["text"]
    (own / "handrail.toml").write_text('grammar = { type = "regex", value = "(" }')
    result = run("check", root / "base", *flags)
    assert result.exit_code == 1 and "The adapter own cannot be served. grammar" in result.stdout


HOOK = f"""
import handrail

class EndpointHandler(handrail.EndpointHandler):
    def preprocess(self, request):
        request.messages.insert(0, {{"role": "system", "content": "{SYSTEM}"}})
        return request
"""


def test_a_hook_that_adds_the_prompt_counts_and_bundle_does_not_add_it_twice(tmp_path):
    save_model(model := tmp_path / "model")
    run("bundle", model)
    (model / "handler.py").write_text((model / "handler.py").read_text() + HOOK)
    data = write_rows(tmp_path / "train.jsonl", chat_rows(SYSTEM))
    assert checked(model, data, "--generate", "--handler", model / "handler.py")["mismatches"] == []
    assert "hooks were left out" in checked(model, data, "--handler", model / "handler.py")["warnings"][0]
    with pytest.raises(BundleError, match="Nothing was written.*--handler"):
        run("bundle", model, "--data", data)
    assert SYSTEM not in (model / "handrail.toml").read_text()


@pytest.mark.parametrize(
    ("replies", "pattern"),
    [
        (["billing", "shipping", "technical"] * 4, "billing|shipping|technical"),
        ([json.dumps({"urgent": at % 2 == 0}) for at in range(12)], r'\{\s*"urgent"\s*:\s*(true|false)\s*\}'),
        ([str(at * 7) for at in range(12)], r"-?[\d.]+"),
    ],
)
def test_a_suggestion_is_a_line_of_settings_that_works(tmp_path, replies, pattern):
    save_model(model := tmp_path / "model")
    rows = [{"messages": chat(question, reply)} for (question, _), reply in zip(PAIRS, replies, strict=True)]
    data = write_rows(tmp_path / "train.jsonl", rows)
    [suggestion] = checked(model, data)["suggestions"]
    (model / "handrail.toml").write_text(suggestion.partition(", set ")[2])
    assert checked(model, data)["suggestions"] == []
    with EndpointHandler(str(model), max_new_tokens=60) as handler:
        assert re.fullmatch(pattern, handler({"inputs": NEW})[0]["generated_text"])


def test_free_replies_get_no_suggestion(tmp_path):
    save_model(tmp_path / "model")
    assert checked(tmp_path / "model", write_rows(tmp_path / "train.jsonl", chat_rows()))["suggestions"] == []
