import errno
import fcntl
import logging
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from handrail.planning.cache_layout import CacheSize
from handrail.runners.fused import disk_cache, jit, weight_cache
from handrail.runners.fused.disk_cache import DiskCache
from handrail.runners.fused.machine import Target
from handrail.runners.fused.runner import FusedModel
from tests.runners.fused.test_model import saved, work
from tests.support.uploads import edit_json, opened, small, upload, upload_adapter

pytestmark = pytest.mark.once

LIMIT = 10**9


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(DiskCache, "_quiet_from", 0.0)
    return tmp_path / "cache/handrail"


def start(model, quantize="none", limit=LIMIT):
    """Return a model's logits as bytes, and whether its weights came from the cache."""
    checkpoint = opened(model, disk_cache_bytes=limit)
    with closing(FusedModel(checkpoint, quantize, CacheSize(80, 80, 80), 2, Target.host())) as served:
        is_mapped = not served.program.packed[0][0][0].stored.flags.writeable
        return served.forward([work(0, 40)])[0].tobytes(), is_mapped


def names(folder):
    return sorted(path.stem for path in folder.iterdir())


@given(st.lists(st.binary(max_size=300), max_size=5), st.data())
def test_an_entry_is_read_back_whole_or_not_at_all(folder, monkeypatch, strings, data):
    monkeypatch.setattr(disk_cache, "_CHUNK", 128)
    (cache := DiskCache(LIMIT)).write("a", strings)
    assert [each.tobytes() for each in cache.read("a")] == strings
    whole = (file := folder / "a.entry").read_bytes()
    shutil.copy(file, folder / "b.entry")
    assert cache.read("b") is None
    at = data.draw(st.integers(0, len(whole) - 1))
    for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], whole + b"\0"):
        file.write_bytes(damaged)
        assert cache.read("a") is None


def test_the_least_lately_used_entries_make_room_and_nothing_else_is_deleted(folder):
    cache = DiskCache(350_000)
    for age, name in zip((30, 20, 10), "abc", strict=True):
        cache.write(name, [bytes(100_000)])
        os.utime(folder / f"{name}.entry", (time.time() - age,) * 2)
    (folder / "notes.txt").write_text("mine")
    assert cache.read("a")
    cache.write("d", [bytes(100_000)])
    with pytest.raises(OSError, match="more than disk_cache_bytes"):
        cache.write("too-large", [bytes(400_000)])
    assert names(folder) == ["a", "c", "d", "notes"]
    (lowered := DiskCache(1000)).trim_later()
    lowered.close()
    assert names(folder) == ["notes"]


@pytest.mark.parametrize("scarce", ["disk", "memory"])
def test_half_of_the_disk_and_of_the_memory_stays_free(folder, monkeypatch, scarce):
    if scarce == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))
    else:
        monkeypatch.setattr(disk_cache, "available_memory", lambda: 300_000)
    with pytest.raises(OSError, match=scarce):
        DiskCache(LIMIT).write("large", [bytes(200_000)])
    DiskCache(LIMIT).write("small", [bytes(100_000)])
    assert names(folder) == ["small"]


def test_another_process_s_unfinished_file_is_left_alone_until_it_is_abandoned(folder):
    folder.mkdir(0o700, parents=True)
    (partial := folder / "a.partial").write_bytes(b"theirs")
    with partial.open("rb") as held, pytest.raises(FileExistsError):
        fcntl.flock(held, fcntl.LOCK_EX)
        DiskCache(LIMIT).write("a", [b"ours"])
    assert partial.read_bytes() == b"theirs"
    DiskCache(LIMIT).write("a", [b"ours"])
    assert [path.name for path in folder.iterdir()] == ["a.entry"]


@pytest.mark.parametrize("name", [".", "a.entry"])
def test_only_the_owner_can_read_it_and_what_others_could_write_is_ignored(folder, name):
    (cache := DiskCache(LIMIT)).write("a", [b"code"])
    assert (folder / name).stat().st_mode & 0o077 == 0
    (folder / name).chmod(0o777)
    assert cache.read("a") is None


def test_nothing_is_written_during_a_step(folder):
    cache = DiskCache(LIMIT)
    with DiskCache.paused():
        cache.later(lambda: cache.write("a", [b"x"]))
        time.sleep(0.3)
        assert not folder.exists()
    cache.close()
    assert names(folder) == ["a"]


@pytest.mark.parametrize(("family", "quantize"), [("llama", "none"), ("mistral", "int8"), ("qwen3_moe", "int4")])
def test_a_later_start_of_a_copy_maps_the_weights_and_gives_the_same_bits(tmp_path, family, quantize):
    saved(tmp_path / "model", family)
    logits, is_mapped = start(tmp_path / "model", quantize)
    assert not is_mapped
    assert start(shutil.copytree(tmp_path / "model", tmp_path / "copy"), quantize) == (logits, True)
    assert start(tmp_path / "model", quantize, limit=0) == (logits, False)


def test_a_weight_that_changes_in_place_is_noticed_even_with_the_old_time(repo, monkeypatch):
    monkeypatch.setattr(weight_cache, "_SETTLED_SECONDS", 0)
    before, file = start(repo)[0], repo / "model.safetensors"
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(opened(repo).weights.stored["model.layers.0.mlp.up_proj.weight"].offset)
        stream.write(np.float32(3).tobytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start(repo) == start(repo, limit=0) != (before, False)


def test_a_change_through_a_mapping_that_was_dirty_already_is_noticed(repo, monkeypatch):
    monkeypatch.setattr(weight_cache, "_SETTLED_SECONDS", 0)
    offset = opened(repo).weights.stored["model.layers.0.mlp.up_proj.weight"].offset
    weight = np.memmap(repo / "model.safetensors", np.float32, "r+", offset, 1)
    weight[0] = 2
    before = start(repo)
    weight[0] = 3
    assert start(repo) == start(repo, limit=0) != before


def test_a_file_s_hash_is_computed_once(repo, monkeypatch):
    monkeypatch.setattr(weight_cache, "_arm_stamp", lambda _: True)
    start(repo)
    monkeypatch.setattr(weight_cache, "_hash_share", None)
    assert start(repo)[1]


def test_int4_is_rounded_again_for_another_config_and_not_for_an_adapter(tmp_path):
    upload_adapter(adapter := tmp_path / "adapter", base := tmp_path / "base")
    assert [start(each, "int4")[1] for each in (base, adapter)] == [False, True]
    edit_json(base / "config.json", rms_norm_eps=0.1)
    assert [start(each, "int4")[1] for each in (base, adapter)] == [False, True]


def test_a_damaged_cache_is_mended(repo, folder):
    jit._slot.cache_clear()
    logits, _ = start(repo)
    assert any(name.startswith("kernel-") for name in names(folder))
    for file in folder.iterdir():
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 0x40
        file.write_bytes(data)
    jit._slot.cache_clear()
    assert [start(repo), start(repo)] == [(logits, False), (logits, True)]


@pytest.mark.parametrize("trouble", ["a file in its place", "full"])
def test_a_cache_that_cannot_be_written_costs_nothing(repo, folder, monkeypatch, caplog, trouble):
    caplog.set_level(logging.INFO, "handrail")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "full":
        monkeypatch.setattr(disk_cache, "_chunks", full)
    else:
        folder.parent.write_text("")
    assert [start(repo), start(repo)] == [start(repo, limit=0)] * 2
    assert not list(folder.glob("*"))
    assert ("No space left" if trouble == "full" else "Not a directory") in caplog.text


SCRIPT = """
import sys
from handrail import EndpointHandler
from handrail.runners.fused import jit, packer
if sys.argv[2] == "1":
    jit.object_code = packer.Packer.blank = None
print(EndpointHandler(sys.argv[1], disk_cache_bytes=10**9)({"inputs": "Hi", "parameters": {"max_new_tokens": 8}}))
"""


def test_a_process_that_just_exits_leaves_the_next_nothing_to_compile_or_pack(tmp_path):
    upload(small(dtype=torch.bfloat16).bfloat16(), tmp_path / "model")
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", SCRIPT, tmp_path / "model", turn], env=os.environ | {"PYTHONHASHSEED": turn}
        )
        for turn in "01"
    )
    assert b"generated_text" in first
    assert first == second
