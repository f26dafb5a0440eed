import json

import numpy as np
import pytest

from handrail.checkpoint.quantized import find_quantized
from handrail.repo.tensor_files import tensors_in
from tests.support.quantized import FORMATS, save_quantized
from tests.support.uploads import small


@pytest.mark.parametrize("format", FORMATS)
def test_reads(format, tmp_path):
    reference = save_quantized(format, small(hidden_size=128, intermediate_size=192), tmp_path)
    config, tensors = json.loads((tmp_path / "config.json").read_text()), tensors_in(tmp_path / "model.safetensors")
    for name, weight in reference.state_dict().items():
        if weight.ndim == 2 and (matrix := find_quantized(config["quantization_config"], tensors, name, weight.shape)):
            for rows in (range(len(weight)), range(3, 50)):
                np.testing.assert_allclose(matrix.dequantize(rows), weight[rows.start : rows.stop], rtol=3e-7)
