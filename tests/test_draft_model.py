"""The setting draft_model, through the handler, on real runners."""

import json

import pytest

from handrail import EndpointHandler
from handrail.core.errors import LoadError, SettingsError
from handrail.engine.draft_policy import DraftPolicy
from handrail.opening.checkpoint import open_checkpoint
from handrail.planning.hardware import Hardware
from handrail.service.assembly import plan_for
from tests.support.models import SMALL_VOCABULARY, save, tiny

PROMPTS = ["Rivers shape cities, because", "One, two, three, " * 8]
SCHEMA = {"type": "object", "properties": {"size": {"enum": ["small", "large"]}}, "required": ["size"]}
PARAMETERS = [
    {"do_sample": False, "details": True},
    {"temperature": 0.7, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2},
    {"do_sample": False, "grammar": {"type": "json", "value": SCHEMA}},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The draft is the target with a larger output layer, so it is mostly right."""
    root, model = tmp_path_factory.mktemp("drafts"), tiny(hidden_size=64, intermediate_size=128)
    model.lm_head.weight.data *= 4
    save(model, root / "target")
    model.resize_token_embeddings(SMALL_VOCABULARY + 64, mean_resizing=False)
    return root / "target", save(model, root / "target" / "draft")


def replies(folder, **settings):
    with EndpointHandler(folder, prompt_format="raw", max_new_tokens=24, **settings) as handler:
        payloads = [{"inputs": inputs, "parameters": each} for each in PARAMETERS for inputs in (PROMPTS[0], PROMPTS)]
        return [handler(payload) for payload in payloads], handler._service.engine.stats


def texts(results):
    return [[reply["generated_text"] for reply in result] for result in results]


@pytest.mark.parametrize("runner", ["fused", "packed"])
@pytest.mark.parametrize("draft_model", ["draft", "self"])
def test_a_draft_model_saves_steps_and_changes_no_answer(folders, monkeypatch, runner, draft_model):
    if (runner, draft_model) == ("packed", "self"):
        pytest.importorskip("bitsandbytes")
    # On so small a model no draft would pay.
    monkeypatch.setattr(DraftPolicy, "goes_on", lambda _, rows, *__: rows < 5)
    monkeypatch.setattr(DraftPolicy, "keeps", lambda *_: True)
    expected, plain = replies(folders[0], runner=runner, speculation=False)
    found, drafted = replies(folders[0], runner=runner, draft_model=draft_model)
    assert found == expected if runner == "fused" else texts(found) == texts(expected)
    assert drafted.steps < 0.75 * plain.steps


def test_another_vocabulary_is_refused_by_name(folders, tmp_path):
    file = save(tiny(), tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["cat"], vocabulary["dog"] = vocabulary["dog"], vocabulary["cat"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(LoadError, match="draft_model is .*vocabulary is not the model's: 2 tokens differ"):
        open_checkpoint(str(folders[0]), {"draft_model": str(tmp_path)})


def test_a_draft_that_cannot_be_had_names_the_setting(folders, tmp_path):
    with pytest.raises(LoadError, match="draft_model is .*cannot be opened"):
        open_checkpoint(str(folders[0]), {"draft_model": str(tmp_path / "missing")})
    with pytest.raises(SettingsError, match="quantised already"):
        plan_for(open_checkpoint(str(folders[0]), {"draft_model": "self", "quantize": "int4"}))


def test_variables_speak_of_the_model_and_not_of_its_draft(folders, monkeypatch):
    monkeypatch.setenv("HANDRAIL_SUBFOLDER", "target")
    monkeypatch.setenv("HANDRAIL_DRAFT_MODEL", "target/draft")
    assert open_checkpoint(str(folders[0].parent), {}).draft.folder == folders[1]


@pytest.mark.parametrize("draft_model", ["draft", "self"])
def test_the_plan_counts_the_draft_and_gives_it_up_before_it_rounds_weights(folders, draft_model):
    checkpoint = open_checkpoint(str(folders[0]), {"draft_model": draft_model})
    full, bare, *_ = plan_for(checkpoint).options
    assert full.need_bytes - bare.need_bytes >= full.draft.weight_bytes > 0
    chosen = plan_for(checkpoint, Hardware(host_memory=bare.need_bytes)).usable[0]
    assert (chosen.draft, chosen.quantize, chosen.costs) == (None, "none", ("leaves out draft_model",))
