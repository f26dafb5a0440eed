"""Named adapters for a runner that a test has built on a transformers model."""

import copy
import warnings
from dataclasses import replace

import peft
import torch

from handrail.checkpoint.adapter import read_adapter
from handrail.checkpoint.adapter_config import read_adapter_config
from handrail.core.engine_request import LoadedAdapter
from handrail.core.identity import Identity
from handrail.hf.architecture import layout_of_model
from handrail.repo.folder import Folder
from handrail.repo.locate import open_repo
from tests.support.runners import assert_matches

SHAPES = {
    "narrow": {"r": 3, "target_modules": ["q_proj", "v_proj"], "rank_pattern": {"v_proj": 1}, "use_rslora": True},
    "wide": {"r": 20, "target_modules": ["q_proj", "k_proj", "o_proj", "gate_proj", "down_proj", "lm_head"]},
    "dora": {"r": 4, "target_modules": ["k_proj", "v_proj", "up_proj", "lm_head"], "use_dora": True},
}


def trained(base, folder, **options):
    """peft's model on a copy of the base, with a random adapter, and what Handrail reads from its folder."""
    torch.manual_seed(len(folder.name))
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(init_lora_weights=False, **options))
        for name, parameter in model.eval().requires_grad_(False).named_parameters():
            if "magnitude" in name:
                parameter.mul_(1 + torch.randn_like(parameter) / 8)
        model.save_pretrained(folder, save_embedding_layers=False)
    saved = Folder(open_repo(str(folder)))
    return model, read_adapter(saved, read_adapter_config(saved), "base", layout_of_model(base), [])[0]


def load(runner, adapter):
    return LoadedAdapter(Identity(adapter.file.parent.name, "base", adapter.digest()), runner.load_adapter(adapter))


def using(adapter, request):
    return replace(request, adapter=adapter)


def assert_each_matches(oracles, replies):
    for reply in replies:
        assert_matches(oracles[reply.request.adapter], [reply])
