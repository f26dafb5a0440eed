"""`candidate_labels`, with transformers as the oracle."""

import pytest
import torch

from handrail import EndpointHandler, InputError, LoadError
from tests.support.models import logits_of
from tests.support.uploads import opened, small, upload

PROMPT = "A ticket, long enough to fill more than one block of the cache:\n"
LABELS = ["ab", "ab c", "b", "ca"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    return upload(small(initializer_range=0.05), folder), opened(folder).tokenizer, folder


def expected(model):
    """Return transformers' probability of each label. The first begins the second, so an end token follows it."""
    network, tokenizer, _ = model
    prompt, totals = tokenizer.encode(PROMPT), []
    for label in LABELS:
        ids = tokenizer.encode(label, add_special_tokens=False) + [tokenizer.eos_token_id] * (label == "ab")
        rows = torch.tensor(logits_of(network, prompt + ids))[len(prompt) - 1 : -1].log_softmax(-1)
        totals.append(rows[range(len(ids)), ids].sum())
    return dict(zip(LABELS, torch.stack(totals).softmax(0).tolist(), strict=True))


@pytest.mark.parametrize(
    "settings", [{}, {"prefix_cache": False}, {"max_batch_size": 2}, {"runner": "packed"}, {"runner": "sequential"}]
)
def test_scores_are_those_of_transformers_and_the_prompt_is_computed_once(model, settings, monkeypatch):
    with EndpointHandler(model[2], prompt_format="raw", candidate_labels=LABELS, **settings) as handler:
        engine, steps = handler._service.engine, []
        run = engine._runner.run
        monkeypatch.setattr(engine._runner, "run", lambda works: steps.append(works) or run(works))
        [reply] = handler({"inputs": PROMPT})
        kept = engine.scheduler_stats.kept_tokens
    scores = expected(model)
    assert [one["label"] for one in reply["labels"]] == sorted(scores, key=scores.get, reverse=True)
    assert {one["label"]: one["score"] for one in reply["labels"]} == pytest.approx(scores, rel=1e-3)
    assert reply["generated_text"] == reply["labels"][0]["label"]
    if settings.get("runner") != "sequential":
        fed = sum(work.size for works in steps for work in works)
        assert fed == reply["input_length"] - 1 + sum(len(label) + 1 for label in LABELS) + 1
        assert "max_batch_size" in settings or len(steps[-1]) == len(LABELS)
        assert bool(kept) == settings.get("prefix_cache", True)


@pytest.mark.once
def test_labels_beside_other_parameters(model):
    with EndpointHandler(model[2], prompt_format="raw", candidate_labels=LABELS, max_new_tokens=3) as handler:

        def ask(inputs=PROMPT, **parameters):
            return handler({"inputs": inputs, "parameters": parameters})[0]

        plain, detailed = ask(), ask(decoder_input_details=True)
        assert detailed["labels"] == plain["labels"] and len(detailed["details"]["prefill"]) == plain["input_length"]
        assert "".join(handler.stream({"inputs": PROMPT})) == plain["generated_text"]
        assert "labels" not in ask(candidate_labels=[])
        assert ask(grammar={"type": "regex", "value": "zz"})["generated_text"] == "zz"
        typed = ask(candidate_labels=["</s>", "</s>x"], details=True)["details"]["tokens"]
        assert "".join(token["text"] for token in typed[:4]) == "</s>"
        assert ask("a" * 600, truncate=511)["input_length"] == 512 - len("ab c") - 1
        for cause, parameters in {
            "2 to 256": {"candidate_labels": "a, b"},
            "only once": {"candidate_labels": ["a", "a"]},
            "blank": {"candidate_labels": ["a", " "]},
            "fills the context": {"candidate_labels": ["a", "b" * 600]},
            "combined with grammar": {"candidate_labels": LABELS, "grammar": {"type": "json_object"}},
        }.items():
            with pytest.raises(InputError, match=f"candidate_labels: .*{cause}"):
                ask(**parameters)
    with pytest.raises(LoadError, match="Setting grammar"):
        EndpointHandler(model[2], grammar={"type": "regex", "value": "("})
