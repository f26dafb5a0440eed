"""A tiny random model of any image-text family, with its own processor, and what its own `generate` computes.

The model is that of `families`, and the processor has its defaults. The tokenizer gets whatever tokens the processor
asks for or writes. `RECIPES` has what a family's defaults lack, or what makes its images small.
"""

import copy
import importlib.util
import inspect
import json
import re
from collections import Counter
from unittest import mock

import numpy as np
import torch
import transformers
from transformers.models.auto import image_processing_auto, processing_auto

from handrail.checkpoint.versions import IS_5
from tests.support.families import VOCAB_SIZE, _randomize, tiny_config
from tests.support.uploads import ROWS, write_tokenizer
from tests.support.vision import Oracle, random_image, request, template

HAS_TORCHVISION = bool(importlib.util.find_spec("torchvision"))
CONTEXT = 8192
_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


def _square(side):
    return {"height": side, "width": side}


# "config" has options by their dotted names. "images" and "processor" are the options of those two, and "classes" are
# their classes if transformers' tables lack the family. "part" is what the template writes for an image.
# "tokens" and "roles" are tokens that the tokenizer must have from the start, by their text and by their attribute.
# With "image_token_has_no_logit", the output layer ends just before the image token, as in Llama 3.2 Vision.
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_SECTIONS = {"text_config.rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_WINDOWS = {"config": {"vision_config.window_size": 64}}
_LLAVA = {"processor": {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}}
_SAM = {"vision_config.sam_config.downsample_channels": [32, 64]}
_INTERNVL = {
    "config": {"vision_config.image_size": [56, 56]},
    "images": {"size": _square(56), "max_patches": 4},
    "processor": {"image_seq_length": 4},
}
RECIPES = {
    "aria": {"config": {"vision_config.image_size": 980, "vision_config.patch_size": 14}},
    "aya_vision": {
        "classes": ("AyaVisionProcessor", "GotOcr2"),
        "config": {"vision_config.image_size": 56},
        "images": {"size": _square(56), "max_patches": 4},
        "processor": {"img_size": 56},
    },
    "cosmos3_omni": {"classes": ("Qwen3VLProcessor", "Qwen2VL"), "config": _SECTIONS},
    "deepseek_ocr2": {"config": _SAM},
    "deepseek_vl": {"processor": {"num_image_tokens": 196}},
    "deepseek_vl_hybrid": {
        "config": {"high_res_vision_config.global_attn_indexes": [0]},
        "processor": {"num_image_tokens": 196},
    },
    "ernie4_5_vl_moe": {"config": {"text_config.rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "exaone4_5": _WINDOWS,
    "glm4v_moe": {"classes": ("Glm4vProcessor", "Glm4v")},
    "glm_ocr": {"classes": ("Glm46VProcessor", "Glm46V"), "config": _SECTIONS},
    "glmga": {"classes": ("Glm46VProcessor", "Glmga")},
    "hunyuan_vl": {
        "roles": ["image_token", "image_start_token", "image_end_token"],
        "part": "<image_start_token><image_token><image_end_token>",
    },
    "hyperclovax_vision_v2": _WINDOWS,
    "llama4": {"config": {"vision_config.intermediate_size": 256}, "processor": {"patch_size": 14}},
    "llava_next_video": _LLAVA | {"images": {"crop_size": _square(336), "size": {"shortest_edge": 336}}},
    "llava_onevision": {"processor": {"num_image_tokens": 729, "vision_feature_select_strategy": "full"}},
    "mistral_large4": {"processor": {"spatial_merge_size": 2}},
    "ovis2_5": _WINDOWS,
    "qianfan_ocr": _INTERNVL | {"part": "<image>", "tokens": ["<image>"]},
    "unlimited_ocr": {"config": _SAM | {"text_config.num_key_value_heads": 4}},
    "vipllava": _LLAVA | {"config": {"vision_feature_layers": [-1], "vision_config.image_size": 224}},
    "got_ocr2": {
        "config": {"text_config.sliding_window": None},  # 4.51 masks by this size even when the window is off
        "images": {"size": _square(1024)},
        "tokens": ["<|im_start|>", "<|im_end|>"],
        "part": "<imgpad>",
    },
    "idefics2": {
        "config": {"vision_config.image_size": 64, "perceiver_config.resampler_n_latents": 4},
        "images": {"size": {"shortest_edge": 32, "longest_edge": 64}},
        "processor": {"image_seq_len": 4},
        "part": "<image>",
    },
    "internvl": _INTERNVL,
    "mllama": {
        "config": {
            "vision_config.image_size": 28,
            "vision_config.num_global_layers": 1,
            "vision_config.intermediate_layers_indices": [0],
            "vision_config.vision_output_dim": 128,
            **({} if IS_5 else {"text_config.rope_scaling": {"rope_type": "default"}}),
        },
        "images": {"size": _square(28)},
        "image_token_has_no_logit": True,
    },
    "paddleocr_vl": {"config": _SECTIONS},
    "paligemma": {
        "config": {"vision_config.image_size": 28},
        "images": {"size": _square(28), "image_seq_length": 4},
        "tokens": ["<image>"],
        "part": "<image>",
    },
}


class AnyOracle(Oracle):
    """Saves a family's model and processor in `folder`."""

    def __init__(self, family, folder):
        self.family, self.folder, self._recipe = family, folder, RECIPES.get(family, {})
        config = _config(family, self._recipe)
        self.processor = self._with_tokens(config)
        if self._recipe.get("image_token_has_no_logit"):
            config.text_config.vocab_size = config.image_token_index
        self.template = template(self._part(self.processor))
        self.processor.image_processor.save_pretrained(folder)
        saved = self._options | {"processor_class": type(self.processor).__name__}
        (folder / "processor_config.json").write_text(json.dumps(saved))
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": self.template}))
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        _randomize(model)
        model.save_pretrained(folder)
        self.model = self.load()

    def inputs(self, turns):
        """A chat without images gets only the tokenizer, as some processors refuse it."""
        if all(isinstance(part, str) for turn in turns for part in turn):
            return dict(self.processor.tokenizer([self.text(turns)], return_tensors="pt"))
        inputs = super().inputs(turns)
        return inputs | {name: inputs[name].float() for name in ["pixel_values"] if torch.is_tensor(inputs.get(name))}

    def assert_matches(self, service, *chats, model=None, **fields):
        """They are sent as one batch."""
        prepared = service.prepare([request(turns, vocab_size=service.info.vocab_size, **fields) for turns in chats])
        outputs = sorted(service.outputs(prepared), key=lambda output: output.index)
        for turns, one, output in zip(chats, prepared, outputs, strict=True):
            assert_generates(model or self.model, self.inputs(turns), one.prompt_token_ids, output.tokens)
        return outputs

    def _part(self, processor):
        return self._recipe.get("part") or f"({processor.image_token})"

    def _with_tokens(self, config):
        """Return the processor, with a tokenizer that has its tokens, and put their ids in the config."""
        named = {role: f"<{role}>" for role in self._recipe.get("roles", ())}
        tokens = list(self._recipe.get("tokens", ()))
        for _ in range(40):
            write_tokenizer(self.folder, [*named.values(), *tokens], pad_token="<unk>", extra_special_tokens=named)
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
            tokenizer.model_input_names = ["input_ids", "attention_mask"]
            known = set(tokenizer.get_vocab())
            try:
                processor = self._processor(tokenizer, config)
                wanted = [str(v) for name, v in vars(processor).items() if re.search("_(token|tag)$", name) and v]
                if not (new := [each for each in wanted if _TAG.fullmatch(each) and each not in known]):
                    text = [self._part(processor)]
                    [ids] = processor(images=[random_image(0, (224, 224))], text=text, return_tensors="pt")["input_ids"]
                    new = [each for each in _TAG.findall(tokenizer.decode(ids)) if each not in known]
            except AttributeError as error:
                if not (role := re.search(r"no attribute '?(\w+_token)(_id)?\b", str(error))) or role[1] in named:
                    raise
                named[role[1]] = f"<{role[1]}>"
                continue
            if not new:
                _number_tokens(config, processor, Counter(int(id) for id in ids if id >= ROWS).most_common(1)[0][0])
                return processor
            tokens += dict.fromkeys(new)
        raise ValueError("The processor keeps asking for tokens.")

    def _processor(self, tokenizer, config):
        name, images = self._recipe.get("classes") or (processing_auto.PROCESSOR_MAPPING_NAMES[self.family], None)
        kind, tower = getattr(transformers, name), config.vision_config
        image_kind = getattr(transformers, _image_class(self.family, images))
        patch = {"patch_size": tower.patch_size} if type(getattr(tower, "patch_size", None)) is int else {}
        fitted = dict(patch) if getattr(image_kind(), "patch_size", None) else {}
        if "height" in dict(image_kind().size or {}) and image_kind().size["height"]:
            fitted |= {"size": _square(side)} if type(side := getattr(tower, "image_size", None)) is int else {}
        image_processor = image_kind(**fitted | self._recipe.get("images", {}))
        taken = inspect.signature(kind.__init__).parameters
        lacks_patch = "patch_size" in taken and taken["patch_size"].default in (None, 16)
        self._options = (patch if lacks_patch else {}) | self._recipe.get("processor", {})
        options = {name: image_processor for name in taken if name.endswith("_processor")} | self._options
        options |= {"feature_extractor": None} if "feature_extractor" in taken else {}
        # The parts for video and sound need packages that tests lack.
        unchecked = {"check_argument_for_proper_class": mock.Mock(), "tokenizer_class": "AutoTokenizer"}
        with mock.patch.multiple(kind, create=True, **unchecked):
            return kind(tokenizer=tokenizer, **options)


@torch.no_grad()
def generated_logprobs(model, inputs, reply):
    """Return the logprobs that `generate` has before each token of `reply`, when it is made to pick those."""
    length = inputs["input_ids"].shape[1]
    output = model.generate(
        **{name: value for name, value in inputs.items() if name != "labels"},
        do_sample=False,
        max_new_tokens=len(reply),
        eos_token_id=VOCAB_SIZE - 1,
        prefix_allowed_tokens_fn=lambda _, so_far: [reply[len(so_far) - length]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).log_softmax(-1)


def assert_generates(model, inputs, prompt, tokens):
    """Assert that the prompt is the processor's, and that each token is the likeliest text, with the same logprob."""
    assert inputs["input_ids"][0].tolist() == list(prompt), "The prompt's ids differ."
    reply = [token.id for token in tokens]
    rows = generated_logprobs(model, inputs, reply)
    expected = rows[range(len(reply)), reply]
    np.testing.assert_allclose([token.logprob for token in tokens], expected, atol=5e-4)
    assert (rows[:, :ROWS].amax(-1) <= expected + 5e-4).all(), "A token is not the greedy choice."


def _image_class(family, name):
    if name:
        return f"{name}ImageProcessor{'Pil' if IS_5 and not HAS_TORCHVISION else ''}"
    names = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[family]
    return names.get("torchvision" if HAS_TORCHVISION else "pil", max(names.values())) if IS_5 else names[0]


def _config(family, recipe):
    config = tiny_config(family)
    config.get_text_config().max_position_embeddings = CONTEXT
    for path, value in recipe.get("config", {}).items():
        *outer, name = path.split(".")
        owner = config
        for part in outer:
            owner = getattr(owner, part)
        setattr(owner, name, copy.deepcopy(value))
    return config


def _number_tokens(config, processor, image_token_id):
    """Give the config the processor's ids. Any other token that it names gets an id that no text has."""
    spare = iter(range(VOCAB_SIZE - 2, ROWS, -1))
    vocabulary = processor.tokenizer.get_vocab()
    for part in {id(part): part for part in (config, config.get_text_config())}.values():
        for name, value in part.to_dict().items():
            if re.fullmatch(r"image_(token_id|token_index|patch_id)", name):
                setattr(part, name, image_token_id)
            elif (role := re.fullmatch(r"(.*_token)_(id|index)", name)) and type(value) is int and value >= ROWS:
                setattr(part, name, vocabulary.get(str(getattr(processor, role[1], ""))) or next(spare))
