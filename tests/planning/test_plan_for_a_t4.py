"""The commonest case, from the command line: Llama-3.1-8B on one T4."""

import json
import struct

import pytest
import torch
import transformers
from typer.testing import CliRunner

from handrail.cli.app import app
from handrail.core.settings import Settings
from handrail.hf.int8.linear import Int8Linear
from handrail.planning.footprint import CACHE_TOKENS
from handrail.planning.memory import kv_cache_room
from tests.support.uploads import write_tokenizer

pytestmark = pytest.mark.once

SHAPE = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 8192}


def upload_hollow(model, folder):
    """A header, and then a hole in the file where the values would be."""
    header, end = {}, 0
    for name, tensor in model.state_dict().items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    model.config.save_pretrained(folder)
    write_tokenizer(folder)


def test_it_gets_graphs_and_the_runner_finds_the_memory_that_was_planned(tmp_path, monkeypatch):
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).half()
    upload_hollow(model, tmp_path)
    command = ["check", str(tmp_path), "--hardware", "t4", "--no-generate"]
    assert "CUDA graphs" in CliRunner().invoke(app, command).stdout
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    plan = report["plan"]
    assert (plan["summary"], plan["graphs"]) == ("float16 on GPU 0, 8-bit weights, sdpa", True)
    assert report["requirements"] == []

    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            model.model.set_submodule(name, Int8Linear.rounded(layer.weight))
    held = sum(tensor.nbytes for tensor in model.state_dict().values())
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (plan["room_bytes"] - held, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: held)
    smallest_cache = CACHE_TOKENS * (32 + 2) * 2 * 8 * 128 * 2  # with what attention gathers
    spare = kv_cache_room("cuda", Settings(), step=plan["step_bytes"]) - smallest_cache
    assert plan["room_bytes"] - plan["need_bytes"] == pytest.approx(spare, abs=5e6)
