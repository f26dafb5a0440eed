"""What training and hand edits leave in a repo."""

import pytest

from handrail.prompts.prompter import Prompter
from tests.support.uploads import (
    TEMPLATE,
    assert_serves,
    edit_json,
    opened,
    refusal,
    small,
    upload,
    upload_adapter,
    write_tokenizer,
)


@pytest.mark.parametrize(
    "leftovers",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": None, "torch_dtype": "auto", "return_dict": False},
    ],
)
def test_the_arguments_of_an_earlier_load_do_not_matter(tmp_path, leftovers):
    model = upload(small(), tmp_path)
    edit_json(tmp_path / "config.json", **leftovers)
    assert_serves(tmp_path, model, runner="sequential")


def test_an_adapters_strength_is_not_guessed(tmp_path):
    upload_adapter(tmp_path / "adapter", tmp_path / "base", lora_alpha=32)
    edit_json(tmp_path / "adapter/adapter_config.json", drop=("lora_alpha",))
    assert "lora_alpha" in refusal(tmp_path / "adapter")


def test_settings_beside_the_weights_are_never_passed_over_silently(tmp_path):
    upload(small(), tmp_path / "merged")
    (tmp_path / "merged/handrail.toml").write_text("top_k = 3")
    assert "repo's root" in refusal(tmp_path)
    (tmp_path / "handrail.toml").write_text("top_k = 4")
    checkpoint = opened(tmp_path)
    assert checkpoint.settings.top_k == 4
    assert any("merged/handrail.toml is not read" in note for note in checkpoint.notes)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, []),
        (TEMPLATE.partition("{% if")[0], ["opens no assistant turn"]),
        (TEMPLATE.replace("\n", "\\n"), ["backslash"]),
    ],
)
def test_a_damaged_template_is_pointed_out(tmp_path, template, expected):
    upload(small(), tmp_path)
    write_tokenizer(tmp_path, chat_template=template)
    checkpoint = opened(tmp_path)
    notes = " ".join(Prompter(checkpoint.tokenizer, checkpoint.settings).notes)
    assert [sign for sign in ("opens no assistant turn", "backslash") if sign in notes] == expected
