import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from handrail.core.errors import LoadError
from handrail.loading.tensor_files import map_all, tensors_in
from tests.support.uploads import POINTER

pytestmark = pytest.mark.once


def samples():
    torch.manual_seed(0)
    return {
        "large": torch.randn(700, 500),
        "half": torch.randn(3, 5).bfloat16(),
        "bytes": torch.arange(7, dtype=torch.uint8),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 4),
    }


def write_unaligned(tensors, file):
    """Early writers did not pad the header."""
    data = save(tensors)
    size = int.from_bytes(data[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" " + data[8 + size :])


def write_views(tensors, file):
    tensors |= {"rows": tensors["large"][100:300], "turned": tensors["large"].T, "same": tensors["half"]}
    torch.save(tensors, file)


def write_compressed(tensors, file):
    torch.save(tensors, file)
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def write_legacy(tensors, file):
    torch.save(tensors, file, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("write", [save_file, write_unaligned, torch.save, write_views, write_compressed, write_legacy])
def test_tensors_come_back_as_saved(tmp_path, write):
    tensors = samples()
    write(tensors, tmp_path / "weights")
    stored = tensors_in(tmp_path / "weights")
    for found in ({name: each.read() for name, each in stored.items()}, map_all(stored)):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("write", [save_file, torch.save])
def test_pages_go_with_the_tensor_and_the_file_is_never_written(tmp_path, write):
    file = tmp_path / "weights"
    write(samples(), file)
    large = tensors_in(file)["large"]
    tensor = large.read().zero_()
    assert Path("/proc/self/maps").read_text().count(str(file)) == 1
    del tensor
    assert str(file) not in Path("/proc/self/maps").read_text()
    assert torch.equal(large.read(), samples()["large"])


@pytest.mark.parametrize("write", [save_file, torch.save, write_legacy])
@given(share=st.floats(0, 0.999))
def test_a_file_cut_anywhere_is_refused(tmp_path, write, share):
    file = tmp_path / "weights"
    write({"a": torch.ones(40), "b": torch.ones(9)}, file)
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * share)])
    with pytest.raises(LoadError, match="weights is (cut short|empty|damaged)"):
        tensors_in(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: POINTER.encode(), "LFS pointer"),
        (lambda data: b"<!doctype html><title>404</title>", "damaged"),
        (lambda data: bytes(len(data)), "damaged"),
        (lambda data: data + b"\n", "do not fill"),
        (lambda data: data.replace(b"[4]", b"[5]"), "does not fit its shape"),
        (lambda data: data.replace(b"F32", b"X32"), "type X32"),
    ],
)
def test_damage_is_named(tmp_path, change, cause):
    (tmp_path / "weights").write_bytes(change(save({"a": torch.ones(4)})))
    with pytest.raises(LoadError, match=cause):
        tensors_in(tmp_path / "weights")


def test_a_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"a": Touch()}, tmp_path / "weights")
    with pytest.raises(LoadError, match="could run code"):
        tensors_in(tmp_path / "weights")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("entry", [b"[" * 2000, b'{"dtype": "F32", "shape": [0, 1e308], "data_offsets": [0, 0]}'])
def test_a_header_too_deep_or_a_shape_too_large_is_damage(tmp_path, entry):
    header = b'{"a": %s}' % entry
    (tmp_path / "weights").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(LoadError, match="is damaged"):
        tensors_in(tmp_path / "weights")
