"""No family's name decides anything outside `models` and the differences between library versions."""

import ast
import re
from pathlib import Path

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import handrail
from handrail.models import MODEL_TYPES

pytestmark = pytest.mark.once

SOURCE = Path(handrail.__file__).parent
# These say what one version of transformers does or has.
VERSIONS = {"checkpoint/versions.py", "checkpoint/tokenizer_versions.py", "deploy/container.py"}
# Words that look like a family's name, and mean something else in these files.
HOMONYMS = {
    ("check/training/trainers/__init__.py", "llama-factory"),  # a trainer
    ("check/training/trainers/llama_factory.py", "LLaMA-Factory"),
    ("checkpoint/trainer.py", "llamaboard_config.yaml"),  # a file of LLaMA-Factory's
    ("opening/tensors.py", "gemma"),  # a quant_method
    ("planning/memory.py", "mamba"),  # a layer type
    ("repo/weight_files.py", "vit"),  # a file of ms-swift's
    ("runners/sequential/cache_mode.py", "mamba"),  # a layer type
}
STEMS = tuple({re.match("[a-z_]+?(?=[0-9]|$)", model_type)[0] for model_type in MODEL_TYPES})


def family_names(source):
    """Yield each family's module that is imported, and each one-word string that is or starts as a family's name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(word := node.value, str) and " " not in word:
            if word in CONFIG_MAPPING_NAMES or word.lower().lstrip("^(").startswith(STEMS):
                yield word
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                found = re.search(r"handrail\.models\.(\w+)", f"{getattr(node, 'module', '')}.{alias.name}")
                if found and found[1] in MODEL_TYPES:
                    yield found[1]


def test_no_other_file_names_a_family():
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    found = {
        (name, word)
        for name, path in files.items()
        if not name.startswith("models/") and name not in VERSIONS
        for word in family_names(path.read_text(encoding="utf-8"))
    }
    assert found == HOMONYMS


@pytest.mark.parametrize(
    "source",
    [
        'config.model_type == "bloom"',
        'family.startswith("qwen")',
        'LAYERS = {"FalconLinear": 1}',
        "from handrail.models import gemma3",
        "from handrail.models.mistral import FACTS",
        "import handrail.models.llama",
    ],
)
def test_each_way_to_name_one_is_found(source):
    assert list(family_names(source))
