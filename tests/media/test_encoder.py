"""When images are encoded and cached, and what is served when they cannot be encoded."""

import importlib.util
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import PIL.Image
import pytest
import torch

from handrail.core.cancellation import Cancelled, run_cancellable
from handrail.core.errors import EngineError, InputError, OverloadedError, PromptTooLongError
from handrail.core.prompt import Image, Text
from handrail.core.request import Request
from handrail.media import encoder, vision
from handrail.media.cache import LruCache
from handrail.media.tower import Tower
from handrail.planning.hardware import Hardware
from handrail.service.assembly import plan_for, start
from tests.support.families import save_family
from tests.support.uploads import edit_json, edit_tensors, opened, small, upload
from tests.support.vision import random_image, request, serving

pytestmark = pytest.mark.once


@pytest.fixture
def encoded():
    with mock.patch.object(Tower, "encode", autospec=True, side_effect=Tower.encode) as spy:
        yield spy


@pytest.fixture
def held(encoded):
    """Yield the events `began` and `go`. The tower sets `began` when it starts to encode, then waits for `go`."""
    began, go, encode = threading.Event(), threading.Event(), encoded.side_effect
    encoded.side_effect = lambda *arguments: began.set() or (go.wait(30) and encode(*arguments))
    yield began, go
    go.set()


def test_a_second_question_decodes_and_encodes_nothing(service, encoded):
    with mock.patch.object(vision, "open_image", side_effect=vision.open_image) as opened:
        first, second = (service.generate([request([[random_image(10), text]])])[0] for text in ("What?", "Where?"))
    assert (opened.call_count, encoded.call_count) == (1, 1)
    assert second.num_cached_tokens >= 32 > first.num_cached_tokens


def test_a_salt_divides_the_cache(service, encoded):
    service.prepare([request([[random_image(15)]], cache_salt=salt) for salt in (None, "a", "b", "a")])
    assert encoded.call_count == 3


def test_an_image_that_would_exhaust_the_host_is_refused(service, encoded, monkeypatch):
    monkeypatch.setattr(encoder, "available_memory", lambda: 100_000)
    with pytest.raises(InputError, match="needs about .* to encode"):
        service.prepare([request([[random_image(16)]])])
    assert not encoded.called


def test_callers_share_one_encoding_and_text_goes_on_meanwhile(service, encoded, held):
    began, go = held
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(service.generate, [request([[random_image(11), "What?"]])]) for _ in range(6)]
        assert began.wait(30)
        assert len(service.generate([request([["Only text."]])])[0].tokens) == 4
        go.set()
        assert len({reply.result()[0].text for reply in replies}) == 1
    assert encoded.call_count == 1


def test_a_caller_who_leaves_does_not_fail_another(service, held):
    (began, go), left = held, threading.Event()
    asked = [request([[random_image(12)]])]
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run_cancellable, lambda: service.prepare(asked), left)
        assert began.wait(30)
        second = pool.submit(service.prepare, asked)
        left.set()
        assert isinstance(first.exception(30), Cancelled)
        go.set()
        assert second.result()[0].engine_request.image_spans


def test_a_prompt_that_is_too_long_never_reaches_the_tower(service, encoded):
    with pytest.raises(PromptTooLongError):
        service.prepare([request([[random_image(13), "x" * 500]])])
    assert not encoded.called


def test_pillow_images_are_told_apart_by_their_colours(service):
    red, blue = (PIL.Image.new("P", (20, 20)) for _ in range(2))
    red.putpalette([255, 0, 0])
    blue.putpalette([0, 0, 255])
    prepared = service.prepare([Request(Text("", images=(Image(each),))) for each in (red, blue, red.convert("RGB"))])
    digests = [one.engine_request.image_spans[0].digest for one in prepared]
    assert digests[0] == digests[2] != digests[1]


def test_a_thin_strip_is_refused(service):
    with pytest.raises(InputError, match="1 by 300 pixels, and one side may be at most 200 times"):
        service.prepare([request([[random_image(0, (1, 300))]])])


def test_a_fault_in_the_tower_stays_with_its_request(service, encoded):
    encode, encoded.side_effect = encoded.side_effect, MemoryError()
    with pytest.raises(EngineError, match="Send a smaller image"):
        service.prepare([request([[random_image(14)]])])
    encoded.side_effect = encode
    assert service.generate([request([[random_image(14)]])])


def test_an_encoding_that_is_not_finite_never_reaches_the_engine(oracle, tmp_path):
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "preprocessor_config.json", image_mean=[float("nan"), 0.5, 0.5])
    with serving(tmp_path) as service, pytest.raises(EngineError, match="not finite"):
        service.prepare([request([[random_image(0)]])])


def test_unfinished_requests_hold_a_bounded_amount(oracle, monkeypatch):
    monkeypatch.setattr(encoder, "ENCODING_BYTES", 4000)
    monkeypatch.setattr(vision, "_LEAST_ALIVE_BYTES", 8000)
    with mock.patch.object(vision, "available_memory", lambda: 0):
        served = serving(oracle.folder)
    with served as service:
        waiting = service.prepare([request([[random_image(seed)]]) for seed in range(2)])  # 5,120 bytes each
        with pytest.raises(OverloadedError, match="images of unfinished requests"):
            service.prepare([request([[random_image(2)]])])
        list(service.outputs(waiting))
        del waiting
        for seed in range(2, 8):
            assert service.generate([request([[random_image(seed)]])])


def test_the_cache_drops_the_least_recently_used():
    cache, computed = LruCache(4, len), []
    for key in ("aa", "bb", "aa", "cc", "aa", "bb", "too long", "too long", "bb"):
        assert cache.get(key, lambda key=key: computed.append(key) or key) == key
    assert computed == ["aa", "bb", "cc", "bb", "too long", "bb"]


def _without(word):
    return lambda folder: edit_tensors(
        folder / "model.safetensors", lambda tensors: {n: t for n, t in tensors.items() if word not in n}
    )


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (lambda _: None, {"images": False}, "the setting images is false"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), {}, "not valid JSON"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", size="big"), {}, "processor failed to load"),
        (_without("connector"), {}, "lacks tensors.*connector"),
        (lambda folder: shutil.rmtree(folder) or upload(small(), folder), {}, "it reads only text"),
    ],
    ids=["turned off", "no processor", "damaged processor", "bad processor", "no projector", "text model"],
)
def test_text_is_served_and_an_image_gets_the_cause(oracle, tmp_path, change, settings, cause):
    change(shutil.copytree(oracle.folder, folder := tmp_path / "model"))
    with serving(folder, **settings) as service:
        assert not service.info.takes_images and not service.info.plan["tower_bytes"]
        assert service.generate([request([["Text."]], {"logit_bias": {}})])
        with pytest.raises(InputError, match=f"image: is an image, and this model takes none: .*{cause}"):
            service.prepare([request([[random_image(0)]], {"logit_bias": {}})])


def test_without_images_fused_imports_nothing_heavy(oracle):
    script = (
        "import sys, handrail; handrail.EndpointHandler(sys.argv[1], images=False, device='cpu', threads=1).close();"
        "print({'torch', 'transformers', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, oracle.folder], text=True) == "set()\n"


@pytest.mark.skipif(bool(importlib.util.find_spec("torchvision")), reason="torchvision is installed")
def test_a_need_for_torchvision_is_told_before_loading(tmp_path):
    save_family("gemma4_unified", tmp_path)
    edit_json(tmp_path / "config.json", vision_config={"model_type": "gemma4_unified_vision"})
    edit_tensors(tmp_path / "model.safetensors", lambda found: found | {"model.embed_vision.x": torch.ones(1)})
    (tmp_path / "preprocessor_config.json").write_text('{"patch_size": 16}')
    assert any("needs torchvision" in note for note in opened(tmp_path).notes)


def test_the_plan_counts_the_tower_and_leaves_it_out_if_it_must(oracle):
    checkpoint = opened(oracle.folder, runner="packed")
    whole, bare = (
        plan_for(each).usable[0] for each in (checkpoint, opened(oracle.folder, runner="packed", images=False))
    )
    values = sum(
        tensor.numel() for name, tensor in oracle.model.named_parameters() if "text" not in name and "head" not in name
    )
    assert whole.tower_bytes == 4 * values < whole.need_bytes - bare.need_bytes
    with closing(start(checkpoint, plan_for(checkpoint, Hardware(host_memory=bare.need_bytes)))) as service:
        assert (service.info.plan["dtype"], service.info.plan["quantize"]) == ("float32", "none")
        with pytest.raises(InputError, match="only without its vision tower"):
            service.prepare([request([[random_image(0)]])])
