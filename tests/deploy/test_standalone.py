import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

from handrail.checkpoint.merge import MergedWeights
from handrail.core.errors import ExportError
from handrail.core.prompt import RawText, Text
from handrail.deploy.standalone import new_folder, write_descriptions, write_weights
from handrail.prompts.prompter import Prompter
from tests.checkpoint.test_config import OWN_CODE
from tests.support.uploads import TEMPLATE, assert_loads, edit_json, opened, upload_adapter


def test_the_folder_has_the_same_prompts_and_end_tokens(tmp_path):
    upload_adapter(tmp_path / "own", tmp_path / "base")
    edit_json(tmp_path / "base/tokenizer_config.json", tokenizer_class="LlamaTokenizer", add_bos_token=True)
    (tmp_path / "own/chat_template.jinja").write_text("é" + TEMPLATE)
    (tmp_path / "own/generation_config.json").write_text('{"eos_token_id": 3, "temperature": 0.5, "do_sample": true}')
    (tmp_path / "own/args.json").write_text('{"template": "x", "system": "Be brief.", "hub_token": "secret"}')
    edit_json(tmp_path / "own/adapter_config.json", peft_version="0.17")
    served = opened(tmp_path / "own")
    weights = MergedWeights(served)
    with new_folder(tmp_path / "out", served) as folder:
        write_descriptions(folder, served, weights.config)
        write_weights(folder, ((name, weights.read(name)) for name in weights), shard_bytes=30_000)
    written = opened(tmp_path / "out")
    for prompt in (Text("Hi 12"), RawText("Hi")):
        ours, theirs = (Prompter(c.tokenizer, c.settings).encode(prompt, 99, False, "") for c in (served, written))
        assert ours.ids == theirs.ids
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("Hi") == list(ours.ids)
    assert ours.ids[0] == 1
    assert (written.eos_token_ids, written.settings) == ({2, 3}, served.settings)
    texts = [file.read_text() for file in (tmp_path / "out").glob("*.json")]
    assert not any("secret" in text or str(tmp_path) in text for text in texts)


def test_a_repos_own_code_goes_with_it(repo, model, tmp_path):
    (repo / "homegrown.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "homegrown.Config", "AutoModelForCausalLM": "homegrown.Model"}
    edit_json(repo / "config.json", auto_map=classes, model_type="homegrown")
    served = opened(repo, trust_remote_code=True)
    with new_folder(tmp_path / "out") as folder:
        write_descriptions(folder, served, served.config)
        write_weights(folder, served.weights.stored.items())
    assert_loads(tmp_path / "out", model, trust_remote_code=True)


def test_only_one_shard_is_held(tmp_path):
    alive = []

    def tensors():
        for number in range(6):
            assert sum(each() is not None for each in alive) <= 3
            alive.append(weakref.ref(values := np.full(10, number, np.float32)))
            yield f"t{number}", values

    write_weights(tmp_path, tensors(), shard_bytes=80)
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert places["t5"] == "model-00003-of-00003.safetensors"
    assert [load_file(tmp_path / file)[name][0] for name, file in places.items()] == list(range(6))


def test_a_new_folder_is_whole_or_absent(repo, tmp_path, monkeypatch):
    checkpoint = opened(repo)
    for path, cause in ((repo / "out", "inside the model's folder"), (tmp_path, "is not an empty folder")):
        with pytest.raises(ExportError, match=cause), new_folder(path, checkpoint):
            pass
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / "out", checkpoint) as folder:
        (folder / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [repo]
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    with new_folder(Path(), checkpoint) as folder:
        (folder / "whole").touch()
    assert list(Path().iterdir()) == [Path("whole")]
