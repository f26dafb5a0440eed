"""The kernels and whole models on aarch64, under qemu-user. `make test-arm` runs these."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from handrail import EndpointHandler
from tests.runners.fused.test_model import IDS, built, saved
from tests.support.models import logits_of
from tests.support.uploads import upload_adapter

ROOT = os.environ.get("ARM_ROOT", "")
pytestmark = pytest.mark.skipif(not ROOT, reason="`make test-arm` installs what this needs")

PROJECT = Path(__file__).parents[3]
WITH_SDOT, WITHOUT_SDOT = "neoverse-n1", "cortex-a72"


def python(cpu, *arguments, **variables):
    command = ["qemu-aarch64", "-L", ROOT, "-cpu", cpu, f"{ROOT}/usr/bin/python3", *arguments]
    variables |= {"PYTHONPATH": f"{ROOT}/packages:{PROJECT}/src", "PYTHONPYCACHEPREFIX": f"{ROOT}/bytecode"}
    result = subprocess.run(command, env=variables, cwd=PROJECT, stdout=subprocess.PIPE, text=True, check=False)
    assert result.returncode == 0, result.stdout
    return result.stdout


def emulated(cpu, folder, quantize):
    """Return the logits of `IDS` and a greedy reply's tokens."""
    np.save(folder / "ids.npy", IDS)
    printed = json.loads(
        python(cpu, "-m", "tests.support.arm_guest", folder, quantize, XDG_CACHE_HOME=folder / "cache")
    )
    assert printed["target"].startswith("aarch64")
    assert ("dotprod" in printed["target"]) == (cpu == WITH_SDOT)
    whole, in_chunks = np.load(folder / "logits.npy")
    np.testing.assert_array_equal(whole, in_chunks)
    return whole, printed["tokens"]


@pytest.mark.parametrize("cpu", [WITH_SDOT, WITHOUT_SDOT])
def test_the_kernels_own_tests_pass(cpu):
    files = [f"tests/runners/fused/test_{name}.py" for name in ("integer", "kernels")]
    only = "not best_instruction and not vector_code"  # these two only compile, which is the same everywhere
    assert " passed" in python(cpu, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", only, *files)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_moe"])
def test_a_model_with_an_adapter_equals_peft_and_starts_again_from_the_disk_cache(tmp_path, family):
    folder = tmp_path / "adapter"
    expected = logits_of(upload_adapter(folder, tmp_path / "base", model=built(family), target_modules=["o_proj"]), IDS)
    logits, tokens = emulated(WITH_SDOT, folder, "none")
    np.testing.assert_allclose(logits, expected, atol=3e-4)
    with EndpointHandler(str(folder)) as handler:
        [reply] = handler(
            {"inputs": "Hello", "parameters": {"max_new_tokens": 12, "details": True, "ignore_eos": True}}
        )
    assert tokens == [token["id"] for token in reply["details"]["tokens"]]
    np.testing.assert_array_equal(emulated(WITH_SDOT, folder, "none")[0], logits)


@pytest.mark.parametrize(
    ("cpu", "quantize", "most"), [(WITH_SDOT, "int8", 0.05), (WITH_SDOT, "int4", 0.45), (WITHOUT_SDOT, "int4", 0.45)]
)
def test_lighter_weights_and_caches_are_close(tmp_path, cpu, quantize, most):
    expected = logits_of(saved(tmp_path, "qwen3"), IDS)
    assert np.linalg.norm(emulated(cpu, tmp_path, quantize)[0] - expected) / np.linalg.norm(expected) < most
