"""A config that is read without transformers means what it would mean with it."""

import json
from contextlib import nullcontext
from unittest import mock

import pytest
import transformers

from handrail.checkpoint import config as reader
from handrail.checkpoint import versions
from handrail.checkpoint.layout import describe_model
from handrail.checkpoint.plain_config import PlainConfig
from handrail.core.errors import LoadError
from handrail.repo.locate import find_repo
from tests.support.families import DESCRIBED
from tests.support.uploads import edit_json, opened

INSTALLED = [family for family in DESCRIBED if family in transformers.CONFIG_MAPPING]
SIZES = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 6, "num_attention_heads": 8}
LINEAR, MROPE = {"rope_type": "linear", "factor": 8.0}, {"type": "mrope", "mrope_section": [4, 6, 6]}


def meaning(folder, values, plain):
    """All that loading takes from a config.json, read without transformers or with it."""
    (folder / "config.json").write_text(json.dumps(values))
    notes = []
    try:
        with nullcontext() if plain else mock.patch.object(reader, "parse_plain", return_value=None):
            config = reader.read_config(find_repo(str(folder)), None, False, notes)
    except LoadError as error:
        return str(error)
    assert isinstance(config._parsed, PlainConfig) == plain
    ends = set(map(str, config.saved_eos_tokens)) - {"None"}
    return describe_model(config, False), reader.context_length(config, True, notes), config.vocab_size, ends, notes


def edits(values):
    """Each value left out, and spoilt in several ways."""
    for name, value in values.items():
        if name == "text_config":
            yield from ((f"{name}.{label}", values | {name: inner}) for label, inner in edits(value))
        yield f"no {name}", {other: values[other] for other in values if other != name}
        for spoilt in (None, "many", *([value + 0.5] if isinstance(value, int | float) else ())):
            yield f"{name} = {spoilt!r}", values | {name: spoilt}


def test_the_families_that_transformers_has_are_told_without_it():
    assert [family for family in DESCRIBED if versions.has_family(family)] == INSTALLED


@pytest.mark.parametrize("family", INSTALLED)
def test_values_and_their_defaults_are_those_of_transformers(tmp_path, family_repos, family):
    if family not in family_repos:
        pytest.skip("this transformers cannot build the tiny model")
    saved, differences = json.loads((family_repos[family] / "config.json").read_text()), []
    for label, values in [("as saved", saved), *edits(saved)]:
        if reader.parse_plain(values, "config.json", []) is None:
            assert label != "as saved"
        elif meaning(tmp_path, values, plain=True) != meaning(tmp_path, values, plain=False):
            differences.append(label)
    assert not differences, "; ".join(differences)


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "rope_scaling": LINEAR, **SIZES}},
        {"model_type": "qwen2_5_vl", "vocab_size": 99, "rope_scaling": MROPE, "tie_word_embeddings": True, **SIZES},
    ],
    ids=["Gemma 3 leaves most out", "Qwen2.5-VL is flat"],
)
def test_a_wrapper_as_its_publisher_writes_it(tmp_path, values):
    assert meaning(tmp_path, values, plain=True) == meaning(tmp_path, values, plain=False)


def test_what_publishers_and_trainers_add_is_usual(repo):
    added = {"is_llama_config": True, "transformers.js_config": {}, "unsloth_version": "1", "_name_or_path": "a/b"}
    edit_json(repo / "config.json", auto_map={"AutoConfig": "own.Config"}, rope_theta=10000, **added)
    assert isinstance(opened(repo).config._parsed, PlainConfig)
