"""The benchmark that the docs' table of families comes from must be able to fail."""

import pytest

from benchmarks import families
from tests.support.families import save_family, save_lora


def test_the_verdict_tells_the_saved_model_from_another(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = save_lora(save_family("gpt2", base), base, adapter)
    assert families.serve(adapter, base, model)["verdict"] == "right"
    assert families.serve(base, base, model)["verdict"] == "wrong"
    (base / "model.safetensors").unlink()
    assert families.serve(base, base, model)["verdict"] == "refused"


@pytest.mark.once
def test_the_table_groups_families_and_marks_a_lora_that_fared_otherwise():
    rows = [
        {"family": "a", "case": "full", "verdict": "refused"},
        {"family": "b", "case": "full", "verdict": "right", "runner": "fused"},
        {"family": "b", "case": "lora", "verdict": "refused"},
        {"family": "c", "case": "full", "verdict": "right", "runner": "fused"},
    ]
    assert families.markdown("", families.text_table(rows)).splitlines()[2:] == [
        "| right | `fused` | 2 | b (LoRA refused), c |",
        "| refused |  | 1 | a |",
    ]


@pytest.mark.once
def test_an_update_moves_only_the_families_of_its_run():
    def page(table):
        return f"Before.\n\n{families.markdown(families.TEXT_HEADER, table)}\n\nAfter.\n"

    old = {"a": ("refused", "", ""), "b": ("right", "`packed`", " (LoRA unbuilt)"), "c": ("right", "`packed`", "")}
    new = {"a": ("right", "`fused`", ""), "c": ("right", "`fused`", "")}
    assert families.updated(page(old), families.TEXT_HEADER, new) == page(old | new)


@pytest.mark.once
def test_the_table_does_not_call_bert_or_whisper_right():
    rows = [{"family": name, "case": "full", "verdict": "right"} for name in ("bert", "gpt2", "whisper")]
    assert families.markdown("", families.text_table(rows)).splitlines()[2:] == [
        "| right |  | 1 | gpt2 |",
        "| decoder class only |  | 2 | bert, whisper |",
    ]
