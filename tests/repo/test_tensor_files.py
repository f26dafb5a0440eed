import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from handrail.core.errors import LoadError
from handrail.repo.stored import FLOATS, as_float32
from handrail.repo.tensor_files import tensors_in
from handrail.repo.torch_tensors import LazyTensor, read_tensor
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
    torch.testing.assert_close({name: read_tensor(each) for name, each in stored.items()}, tensors, rtol=0, atol=0)
    lazy = {name: LazyTensor.of(each) for name, each in stored.items()}
    torch.testing.assert_close({name: each[...] for name, each in lazy.items()}, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_numpy_widens_each_type_as_torch_does(tmp_path, dtype):
    tensor = torch.randn(3, 5).to(getattr(torch, dtype))
    save_file({"a": tensor}, tmp_path / "weights")
    stored = tensors_in(tmp_path / "weights")["a"]
    assert stored.dtype == dtype
    assert as_float32(stored.read()).tolist() == tensor.float().tolist()


def test_a_state_dict_is_described_without_its_file(tmp_path):
    save_file(samples(), tmp_path / "weights")
    half = LazyTensor.of(tensors_in(tmp_path / "weights")["half"])
    assert type(half.to("cpu")) is type(torch.stack([half, half])) is torch.Tensor
    (tmp_path / "weights").unlink()
    assert (half.shape, half.dtype, half.numel(), half.is_floating_point()) == ((3, 5), torch.bfloat16, 15, True)


def copy_keeping_the_time(other, file):
    before = file.stat()
    shutil.copyfile(other, file)
    while file.stat().st_ctime_ns == before.st_ctime_ns or file.stat().st_mtime_ns != before.st_mtime_ns:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("write", [save_file, write_views])
@pytest.mark.parametrize(
    "change",
    [shutil.copyfile, copy_keeping_the_time, os.replace, lambda _, f: os.truncate(f, 99), lambda _, f: f.unlink()],
)
def test_a_file_that_changes_after_its_header_was_read_is_refused(tmp_path, write, change):
    file, other, tensors = tmp_path / "first", tmp_path / "other", samples()
    write(tensors, file)
    os.utime(file, (0, 0))
    write({name: tensor + 1 for name, tensor in samples().items()}, other)
    stored = tensors_in(file)
    before = {name: read_tensor(each) for name, each in stored.items()}
    change(other, file)
    torch.testing.assert_close(before, tensors, rtol=0, atol=0)
    for name in stored.keys() - {"empty"}:
        with pytest.raises(LoadError, match="changed while it was being read"):
            stored[name].read()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("write", [save_file, torch.save])
def test_a_file_larger_than_memory_is_read_a_tensor_at_a_time(tmp_path, write):
    import resource

    write({str(n): torch.full((1 << 20,), n, dtype=torch.int32) for n in range(32)}, tmp_path / "weights")
    used = int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0]) << 10
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + (64 << 20), limits[1]))  # half of the file
    try:
        found = [int(tensor[-1]) for tensor in map(LazyTensor.of, tensors_in(tmp_path / "weights").values())]
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert sorted(found) == list(range(32))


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


@pytest.mark.once
@pytest.mark.parametrize("write", [torch.save, write_legacy])
def test_a_file_named_safetensors_is_never_unpickled(tmp_path, monkeypatch, write):
    write(samples(), tmp_path / "model.safetensors")
    monkeypatch.delattr(torch, "load")
    with pytest.raises(LoadError, match=r"model\.safetensors is a pickle"):
        tensors_in(tmp_path / "model.safetensors", trusted=True)
