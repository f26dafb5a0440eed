"""Each family's answers about images, against transformers' with the same processor, and with peft's adapters."""

import io
import json
import shutil
from dataclasses import replace

import PIL.Image
import pytest
import torch

from handrail.check.report import check_model
from handrail.checkpoint.versions import IS_5
from handrail.core.errors import InputError
from handrail.core.sampling import SamplingParams
from handrail.core.settings import Settings
from handrail.media.files import on_white, open_image
from handrail.media.processor import Processor, RecordingTokenizer
from handrail.models import is_described
from tests.support.uploads import edit_json, edit_tensors, opened
from tests.support.vision import FAMILIES, random_image, request, serving

ONE = [[random_image(0), "What is this?"]]
OTHER = [[random_image(1), "What is this?"]]  # the same token ids
SEVERAL = [
    ["Compare", random_image(2, (20, 36)), " with\n", random_image(0)],
    ["Alike."],
    [random_image(3), "And this?"],
]
TEXT = [["No image here."]]
CASES = [
    *((family, "packed" if IS_5 or "qwen" not in family else "sequential") for family in FAMILIES),
    *(pytest.param(family, "fused", marks=pytest.mark.once) for family in FAMILIES if is_described(family)),
]


@pytest.mark.parametrize(("family", "runner"), CASES)
def test_alone_and_in_a_mixed_batch(oracles, family, runner):
    oracle = oracles(family)
    with serving(oracle.folder, runner=runner) as service:
        oracle.assert_matches(service, ONE)
        # transformers 4.51 lets Gemma 3's images see later ones, which is a fault that 5 has mended.
        oracle.assert_matches(service, SEVERAL if IS_5 or family != "gemma3" else SEVERAL[2:], TEXT, OTHER, ONE)
        [best] = service.generate([replace(request(ONE), params=SamplingParams(), candidate_labels=("cat", "dog"))])
    ids = [token.id for token in best.tokens]
    rows = oracle.model(**oracle.inputs(ONE, ids[:-1]), use_cache=False).logits[0, -len(ids) :].log_softmax(-1)
    assert [token.logprob for token in best.tokens] == pytest.approx(rows[range(len(ids)), ids].tolist(), abs=3e-4)


def in_every_mode():
    """Files of black ink on a clear ground, which is stored as black too, and of images that are not in RGB."""
    ink = PIL.Image.new("RGBA", (40, 24), (0, 0, 0, 0))
    ink.putalpha(random_image(0).convert("L"))
    files = [(ink, "PNG", {}), (ink, "WEBP", {}), (ink.convert("LA"), "PNG", {})]
    files += [(random_image(1).quantize(4), kind, {"transparency": 1}) for kind in ("PNG", "GIF")]
    files += [(random_image(1).quantize(4).convert("1").convert("RGB"), "PNG", {"transparency": (0, 0, 0)})]
    files += [(random_image(2).convert("L").convert("I;16"), "PNG", {}), (random_image(3).convert("CMYK"), "JPEG", {})]
    for image, kind, options in files:
        image.save(file := io.BytesIO(), kind, **options)
        yield file.getvalue()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_mode_becomes_what_the_models_processor_makes_of_it(oracles, family):
    oracle = oracles(family)
    checkpoint = opened(oracle.folder)
    ours = Processor(checkpoint.files.places, oracle.model.config, RecordingTokenizer.copy_of(checkpoint.tokenizer))
    # Under transformers 4, these misread or refuse some modes.
    takes_any = IS_5 or family not in ("idefics3", "smolvlm", "gemma3", "mistral3")
    for data in in_every_mode():
        original, image = PIL.Image.open(io.BytesIO(data)), open_image(data, "photo", Settings())
        if not takes_any:
            original = on_white(image) if family == "gemma3" else original.convert(image.mode)
        assert torch.equal(ours(image).inputs["pixel_values"], oracle.inputs([[original]])["pixel_values"])


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "llava", "llava_next", "mistral3"])
def test_without_processor_config_an_image_gets_the_same_tokens(oracles, tmp_path, family):
    oracle = oracles(family)
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("processor_config.json"))
    checkpoints = [opened(folder) for folder in (oracle.folder, tmp_path)]
    saved, derived = (
        Processor(each.files.places, oracle.model.config, RecordingTokenizer.copy_of(each.tokenizer))(
            random_image(0)
        ).text
        for each in checkpoints
    )
    assert derived == saved


def test_black_ink_on_a_clear_ground(oracle, service):
    ink = PIL.Image.open(io.BytesIO(next(in_every_mode())))
    oracle.assert_matches(service, [[ink, "What is this?"]], [[ink.convert("RGB"), "What is this?"]])


def test_a_processor_that_takes_only_rgb_gets_the_image_on_white(oracles, tmp_path):
    oracle = oracles("llava")
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "preprocessor_config.json", do_convert_rgb=False)
    checkpoint = opened(tmp_path)
    ours = Processor(checkpoint.files.places, oracle.model.config, RecordingTokenizer.copy_of(checkpoint.tokenizer))
    clear, white = PIL.Image.new("RGBA", (40, 24), (0, 0, 0, 0)), PIL.Image.new("RGB", (40, 24), "white")
    assert torch.equal(ours(clear).inputs["pixel_values"], oracle.inputs([[white]])["pixel_values"])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["connector"], "use_rslora": True}),
        ("llava", {"target_modules": ["v_proj", "linear_1"], "use_dora": True, "rank_pattern": {"linear_1": 3}}),
        ("llava_next", {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]}),
        ("qwen2_5_vl", {"target_modules": ["qkv", "proj", "mlp.0"]}),  # `proj` is also the convolution
    ],
    ids=["whole projector", "DoRA", "tiles", "tower alone"],
)
def test_an_adapter_on_the_tower(oracles, tmp_path, family, options):
    oracle = oracles(family)
    model = oracle.adapted(tmp_path, **options)
    with serving(tmp_path) as service:
        oracle.assert_matches(service, ONE, model=model)


def test_an_adapter_that_the_other_transformers_saved(oracles, tmp_path):
    oracle = oracles("gemma3")
    model = oracle.adapted(tmp_path, target_modules=["fc2"])
    spellings = ["model.model.vision_tower.vision_model.", "model.model.model.vision_tower."]
    ours, theirs = (name.replace("model.", "base_model.", 1) for name in (spellings[::-1] if IS_5 else spellings))
    edit_tensors(
        tmp_path / "adapter_model.safetensors",
        lambda tensors: {theirs + name.split(ours)[1]: tensor for name, tensor in tensors.items()},
    )
    with serving(tmp_path) as service:
        oracle.assert_matches(service, ONE, model=model)


@pytest.mark.once
def test_named_adapters_have_their_own_towers_and_processors(oracle, tmp_path, monkeypatch):
    own = oracle.adapted(tmp_path / "own", target_modules=["q_proj"], modules_to_save=["connector"])
    both = oracle.adapted(tmp_path / "both", 2, target_modules=["v_proj"])
    tower = oracle.adapted(tmp_path / "tower", 3, target_modules=["fc1"])
    saved = json.loads((oracle.folder / "preprocessor_config.json").read_text())
    (tmp_path / "tower/preprocessor_config.json").write_text(json.dumps(saved | {"do_image_splitting": False}))
    with serving(tmp_path / "own", adapters={name: str(tmp_path / name) for name in ("both", "tower")}) as service:
        shutil.rmtree(tmp_path / "both")
        oracle.assert_matches(service, ONE, model=own)
        oracle.assert_matches(service, ONE, model=both, adapter_id="both")
        oracle.assert_matches(service, OTHER, model=own)
        monkeypatch.setattr(oracle.processor.image_processor, "do_image_splitting", False)
        [output] = oracle.assert_matches(service, ONE, model=tower, adapter_id="tower")
        assert len(service.tokenize(request(ONE, model="tower")).ids) == output.num_prompt_tokens


def test_an_adapters_own_processor_as_transformers_5_saves_it(oracle, tmp_path, monkeypatch):
    model = oracle.adapted(tmp_path, target_modules=["q_proj"])
    saved = json.loads((oracle.folder / "preprocessor_config.json").read_text())
    saved |= {"do_image_splitting": "false", "max_image_size": {"longest_edge": 16.0}}  # as people type them
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": saved}))
    monkeypatch.setattr(oracle.processor.image_processor, "do_image_splitting", False)
    with serving(tmp_path) as service:
        oracle.assert_matches(service, ONE, model=model)


def test_qwens_limits_on_pixels_as_transformers_5_saves_them(oracles, tmp_path):
    oracle = oracles("qwen2_5_vl")
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    size = {"shortest_edge": 64, "longest_edge": 1600}
    edit_json(tmp_path / "preprocessor_config.json", drop=["min_pixels", "max_pixels"], size=size)
    with serving(tmp_path) as service:
        oracle.assert_matches(service, [[random_image(0, (90, 60))]])


@pytest.mark.once
def test_a_kind_of_adapter_that_the_tower_does_not_take_leaves_text_served(oracle, tmp_path):
    oracle.adapted(tmp_path, target_modules=["q_proj"], init_lora_weights="olora")
    with serving(tmp_path) as service:
        assert service.generate([request(TEXT)])
        with pytest.raises(InputError, match="adapts the vision tower.*merge_and_unload"):
            service.prepare([request(ONE)])


@pytest.mark.once
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_verify_compares_an_image(oracles, tmp_path, monkeypatch, family):
    oracles(family).adapted(tmp_path, target_modules=["fc1", "qkv"])
    report = check_model(str(tmp_path), {"runner": "sequential"}, verify=True)
    assert (report.fault, len(report.verification["prompt_tokens"])) == (None, 5)
    if family == "idefics3":
        monkeypatch.setattr("handrail.media.vision.read_tower_adapter", lambda *_: None)
        assert "disagrees" in check_model(str(tmp_path), {"runner": "sequential"}, verify=True).fault


@pytest.mark.once
def test_check_brings_an_image_for_a_prompt_template_that_needs_one(oracle):
    settings = {"runner": "sequential", "prompt_template": "<image>Q: {question} A:", "system_prompt": "Be brief."}
    assert check_model(str(oracle.folder), settings, verify=True).fault is None
