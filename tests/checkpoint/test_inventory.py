import shutil

import pytest

from handrail.checkpoint.inventory import all_lookups
from handrail.repo.code_files import named_files, with_imports
from handrail.repo.folder import LocalRepo
from tests.support.deploy import write_files
from tests.support.uploads import edit_json, opened
from tests.support.vision import Oracle, serving


def test_the_list_has_every_file_that_a_start_opens(tmp_path, monkeypatch):
    """A file that the loader comes to read must be listed, or it would be missing on the host."""
    oracle = Oracle("llava", tmp_path / "base")
    oracle.adapted(tmp_path / "run/checkpoint-5", target_modules="all-linear")
    oracle.adapted(tmp_path / "acme", target_modules="all-linear")
    for name in ("preprocessor_config.json", "chat_template.json", "tokenizer_config.json"):
        shutil.copy(oracle.folder / name, tmp_path / "run")
    edit_json(tmp_path / "run/checkpoint-5/adapter_config.json", base_model_name_or_path="base")
    write_files(tmp_path, {"run/additional_chat_templates/rag.jinja": "{{ 1 }}", "run/train.jsonl": "{}"})
    settings = {"subfolder": "run", "adapters": {"acme": "acme"}, "chat_template": "{{ messages[0].content }}"}
    read = set()
    monkeypatch.setattr(LocalRepo, "fetch", lambda repo, files: read.update(repo.root / file for file in files))
    with serving(tmp_path, **settings):
        read = {file for file in read if file.name != "README.md"}  # the card is uploaded, and is no part of the model
        at_the_start = set(read)
    listed = {path for lookup in all_lookups(opened(tmp_path, **settings)) for path in lookup.paths}
    assert tmp_path / "run/preprocessor_config.json" in at_the_start <= listed
    assert tmp_path / "run/train.jsonl" not in listed


@pytest.mark.once
@pytest.mark.parametrize(
    ("code", "needed"),
    [
        ("import json, handrail, numpy", []),
        ("def f():\n    from rules import A", ["rules.py", "words.txt"]),
        ("from pack.a import b", ["pack/__init__.py", "pack/a.py", "pack/b.py"]),
        ("importlib.import_module('rules')", ["rules.py", "words.txt"]),
        ("sys.path.append(os.path.join(here, 'pack'))\nimport b", ["pack/b.py"]),
        ("open(f'{path}/data/labels.json')", ["data/labels.json"]),
        ("Path(path) / 'data' / 'labels.json'", ["data/labels.json"]),
        ("payload['data'], payload['test']", []),
        ("'train.jsonl'\nif __name__ == '__main__':\n    open('train.jsonl')", []),
        ("open('train.jsonl', 'a'), logging.FileHandler('words.txt')", []),
        ("import (", []),
    ],
)
def test_what_code_needs_is_read_from_its_text(tmp_path, code, needed):
    files = dict.fromkeys(["json.py", "train.py", "train.jsonl", "test", "words.txt", "pack/__init__.py"], "")
    files |= {"rules.py": "A = open('words.txt')", "pack/a.py": "from . import b", "pack/b.py": "", "mine.py": code}
    write_files(tmp_path, files | {"data/labels.json": "", "data/customers.csv": ""})
    modules = with_imports(tmp_path, [tmp_path / "mine.py"])
    assert modules | named_files(tmp_path, modules) == {tmp_path / name for name in ("mine.py", *needed)}
