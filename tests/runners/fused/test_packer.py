from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from handrail.repo.tensor_files import tensors_in
from handrail.repo.torch_tensors import to_numpy
from handrail.runners.fused.calibration import input_moments
from handrail.runners.fused.formats import BFLOAT16, DTYPES, INT4, INT8, TIGHT
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import Arena
from handrail.runners.fused.packer import Packer
from handrail.runners.fused.sources import UnreadRows
from tests.support import packed_weights

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def packer():
    with ThreadPoolExecutor(2) as pool:
        yield Packer(Target.host(), Arena(), pool)


def random(outputs, inputs, seed=0):
    return torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed))


def packed(packer, weight, format):
    return packer.pack_pieces([to_numpy(weight)], format, weight.shape[1])[0][0]


def unpacked(matrix, weight):
    return packed_weights.unpacked(matrix, len(weight))


@given(st.sampled_from(list(DTYPES)), st.integers(1, 70), st.integers(1, 70))
def test_stored_types_lose_nothing_at_any_size(packer, format, outputs, inputs):
    weight = random(outputs, inputs).to(getattr(torch, DTYPES[format]))
    np.testing.assert_array_equal(unpacked(packed(packer, weight, format), weight), weight.float())


@given(st.integers(1, 70), st.integers(4, 200), st.integers(-90, 100))
def test_twelve_bits_hold_bfloat16_exactly(packer, outputs, inputs, exponent):
    weight = (random(outputs, inputs) * 2.0**exponent).bfloat16()
    weight[0, :3] = torch.tensor([0.0, -(2.0 ** (exponent - 30)), 1e-39])
    weight[1:2] = 0
    [[matrix]] = packer.tighten([to_numpy(weight)], inputs)
    assert matrix.format is TIGHT
    assert len(matrix.exceptions) >= 3
    np.testing.assert_array_equal(unpacked(matrix, weight), weight.float())


@pytest.mark.parametrize(
    "spoil", [lambda w: w[:, ::2].zero_(), lambda w: w[3, 3].fill_(torch.inf), lambda w: w[0].mul_(1e-36)]
)
def test_values_that_twelve_bits_do_not_suit_stay_as_they_are(packer, spoil):
    spoil(weight := random(64, 64).bfloat16())
    assert packer.tighten([to_numpy(weight)], 64) is None
    np.testing.assert_array_equal(unpacked(packed(packer, weight, BFLOAT16), weight), weight.float())


@pytest.mark.parametrize(("format", "limit"), [(INT8, 127), (INT4, 7.5)])
def test_rounding_beats_the_plain_kind(packer, format, limit):
    weight = random(50, 320) * random(50, 320, seed=1).mul(0.3).exp()  # trained weights have such long tails
    groups = weight.view(50, -1, 32)
    step = groups.abs().amax(-1, keepdim=True) / limit
    plain = ((groups / step).round() * step - groups).norm()
    assert np.linalg.norm(unpacked(packed(packer, weight, format), weight) - weight.numpy()) < plain


def test_knowing_the_inputs_lowers_the_error_of_the_outputs(packer):
    weight, inputs = random(64, 256), random(400, 256, seed=1).numpy() + 0.5
    inputs[:, ::40] *= 20
    blind, [[guided]] = packed(packer, weight, INT4), packer.blank([weight], INT4, 256)
    packer.fill([[guided]], [to_numpy(weight)], [input_moments(inputs[:200])])
    errors = [np.linalg.norm(inputs[200:] @ (unpacked(m, weight) - weight.numpy()).T) for m in (blind, guided)]
    assert errors[1] < 0.6 * errors[0]


def test_quantising_does_not_hide_a_broken_weight(packer):
    weight = random(2, 64)
    weight[0, 5] = torch.nan
    assert np.isnan(unpacked(packed(packer, weight, INT8), weight)).any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("format", [BFLOAT16, TIGHT])
def test_part_of_a_file_is_packed_bit_by_bit_into_pieces(packer, tmp_path, format):
    weight = random(1500, 1000).bfloat16()
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    rows = UnreadRows(tensors_in(tmp_path / "model.safetensors")["weight"], range(7, 1490))
    [pieces] = packer.tighten([rows], 384) if format is TIGHT else packer.pack_pieces([rows], format, 384)
    assert [piece.inputs for piece in pieces] == [384, 384, 232]
    np.testing.assert_array_equal(np.hstack([unpacked(piece, rows.rows) for piece in pieces]), weight[7:1490].float())
