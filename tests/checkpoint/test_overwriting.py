"""A served model owes nothing to its files."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from handrail.core.errors import LoadError
from handrail.service.assembly import load_service, plan_for, start
from tests.support.uploads import opened, served_logprobs, small, true_logprobs, upload, upload_adapter

RUNNERS = ["fused", "packed", "sequential"]
PICKLES = {"model": "pytorch_model.bin", "adapter_model": "adapter_model.bin"}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("pickled", [False, True])
def test_files_overwritten_while_serving_change_nothing(tmp_path, runner, pickled):
    wide = small(intermediate_size=8192)  # large tensors are read otherwise than small ones
    model = upload_adapter(tmp_path / "lora", tmp_path / "base", model=wide, modules_to_save=["lm_head"])
    for file in list(tmp_path.rglob("*.safetensors")) if pickled else ():
        torch.save(load_file(file), file.with_name(PICKLES[file.stem]))
        file.unlink()
    files = [*tmp_path.rglob("*.safetensors"), *tmp_path.rglob("*.bin")]
    assert len(files) == 2
    with closing(load_service(str(tmp_path / "lora"), {"runner": runner, "device": "cpu"})) as service:
        if sys.platform == "linux":
            maps = Path("/proc/self/maps").read_text()
            assert not any(str(file) in maps for file in files)
        for file in files:
            file.write_bytes(bytes(file.stat().st_size))
        np.testing.assert_allclose(served_logprobs(service), true_logprobs(model), atol=2e-3)


@pytest.mark.parametrize("runner", RUNNERS)
def test_weights_saved_again_in_mid_load_are_refused(repo, runner):
    checkpoint = opened(repo, runner=runner, device="cpu")
    upload(small(seed=1), repo)
    with pytest.raises(LoadError, match="model.safetensors changed while it was being read"):
        start(checkpoint, plan_for(checkpoint))
