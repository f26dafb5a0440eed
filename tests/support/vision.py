"""Tiny random vision-language models with their processors, and what transformers computes for a chat with images."""

import base64
import io
import json
from contextlib import closing
from unittest import mock

import numpy as np
import peft
import PIL.Image
import torch
import transformers

from handrail.checkpoint.versions import DTYPE_ARGUMENT, IS_5
from handrail.core.prompt import Chat, Image, Message
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.media.processor import processor_class
from handrail.models import MODEL_TYPES, facts_of
from handrail.service.assembly import load_service
from tests.support.families import _randomize
from tests.support.uploads import ROWS, edit_json, write_tokenizer

_TEXT = {
    "vocab_size": ROWS + 60, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN_VIT = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA_4 = {
    "image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>",
    "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>", "video_token": "<|video|>",
}  # fmt: skip


def _idefics3(family):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    config = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT | {"image_size": 16}}
    return {
        "tokens": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles],
        "config": config | {"scale_factor": 2, "image_token_id": ROWS, "pad_token_id": 0},
        "images": (
            "Idefics3" if family == "idefics3" else "SmolVLM",
            {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        ),
        "processor": {"image_seq_len": 4},
    }


def _llava(_):
    tower = _VIT | {"model_type": "clip_vision_model", "image_size": 16}
    return {
        "tokens": ["<image>"],
        "config": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": tower, "image_token_index": ROWS},
        "images": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
        "processor": {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    }


def _llava_next(family):
    recipe, grids = _llava(family), {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
    return recipe | {"config": recipe["config"] | grids, "images": ("LlavaNext", recipe["images"][1] | grids)}


def _qwen(family):
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    text, tower = dict(_TEXT), dict(_QWEN_VIT)
    if family == "qwen2_vl":
        tower = {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
    elif family == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        rope |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
        tower |= {"num_position_embeddings": 16} | ({"deepstack_visual_indexes": [0, 1]} if "vl" in family else {})
    if "3_5" in family:
        rope |= {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
    if "moe" in family:
        text |= _EXPERTS | ({"shared_expert_intermediate_size": 16} if "3_5" in family else {})
    text = (
        {"text_config": text | {"rope_parameters": rope | {"rope_theta": 100.0}}}
        if IS_5
        else text | {"rope_scaling": rope, "rope_theta": 100.0}
    )
    names = ("image", "vision_start", "vision_end", "video")
    return {
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "part": "<|vision_start|><|image_pad|><|vision_end|>",
        "config": text | {"vision_config": tower} | {f"{name}_token_id": ROWS + at for at, name in enumerate(names)},
        "images": ("Qwen2VL", {"patch_size": 4, "min_pixels": 64, "max_pixels": 1600}),
    }


def _gemma3(_):
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    kinds = {"layer_types": ["sliding_attention", "full_attention"]} if IS_5 else {"sliding_window_pattern": 2}
    config = {
        "text_config": _TEXT | kinds | {"sliding_window": 24},
        "vision_config": _VIT | {"image_size": 32, "vision_use_head": False},
    }
    return {
        "tokens": list(named.values()),
        "named": named,
        "part": "<start_of_image>",
        "config": config
        | {
            "mm_tokens_per_image": 16,
            "image_token_index": ROWS,
            "boi_token_index": ROWS + 1,
            "eoi_token_index": ROWS + 2,
        },
        "images": ("Gemma3", {"size": {"height": 32, "width": 32}}),
        "processor": {"image_seq_length": 16},
    }


def _gemma4(_):
    text = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24, "global_head_dim": 32}
    text |= {"vocab_size_per_layer_input": ROWS + 60, "hidden_size_per_layer_input": 16}
    tower = _VIT | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64, "pooling_kernel_size": 2}
    config = {"text_config": text | {"use_bidirectional_attention": "vision"}, "vision_config": tower}
    return {
        "tokens": list(_GEMMA_4.values()),
        "named": _GEMMA_4,
        "config": config | {"image_token_id": ROWS, "audio_token_id": ROWS + 3, "video_token_id": ROWS + 6},
        "images": ("Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
    }


def _mistral3(_):
    tower = _VIT | {"model_type": "pixtral", "image_size": 32, "head_dim": 16}
    text = _TEXT | {"model_type": "mistral", "sliding_window": None}
    return {
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "config": {"text_config": text, "vision_config": tower, "image_token_index": ROWS, "spatial_merge_size": 2},
        "images": ("Pixtral", {"size": {"longest_edge": 32}, "patch_size": {"height": 4, "width": 4}}),
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    }


_RECIPES = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "llava": _llava,
    "llava_next": _llava_next,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
}
_RECIPES |= {family: _qwen for family in MODEL_TYPES if family.startswith("qwen") and facts_of(family).images}
FAMILIES = sorted(family for family in _RECIPES if family in transformers.CONFIG_MAPPING)


def template(part):
    return (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + part + "' }}{% endfor %}{% endif %}</s>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


class Oracle:
    """Saves a family's model in `folder`. As in Qwen2.5-VL's repo, only the processor's template knows images."""

    def __init__(self, family, folder):
        recipe, self.folder = _RECIPES[family](family), folder
        config = transformers.CONFIG_MAPPING[family](**recipe["config"])
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        _randomize(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        write_tokenizer(folder, recipe["tokens"], pad_token="<unk>", extra_special_tokens=recipe.get("named", {}))
        self.template = template(recipe.get("part", recipe["tokens"][0]))
        name, options = recipe["images"]
        files = {
            "chat_template.json": {"chat_template": self.template},
            "preprocessor_config.json": options | {"image_processor_type": f"{name}ImageProcessor"},
            "processor_config.json": recipe.get("processor", {}),
        }
        for file, values in files.items():
            (folder / file).write_text(json.dumps(values))
        self.family, self.model, self.processor = family, self.load(), load_processor(family, folder)

    def load(self):
        options = {DTYPE_ARGUMENT: torch.float32, "attn_implementation": "eager"}
        return transformers.AutoModelForImageTextToText.from_pretrained(self.folder, **options).eval()

    def adapted(self, folder, seed=1, **options):
        """With an adapter, saved in `folder`, whose every tensor has moved."""
        torch.manual_seed(seed)
        model = peft.get_peft_model(self.load(), peft.LoraConfig(r=2, lora_alpha=4, **options)).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += torch.randn_like(parameter) / 10 if parameter.requires_grad else 0
        model.save_pretrained(folder, save_embedding_layers=False)
        edit_json(folder / "adapter_config.json", base_model_name_or_path=str(self.folder))
        return model

    def text(self, turns):
        """`turns` alternate from the user's, and each is a list of texts and Pillow images."""
        messages = [
            {
                "role": _role(at),
                "content": [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in turn],
            }
            for at, turn in enumerate(turns)
        ]
        return self.processor.tokenizer.apply_chat_template(
            messages, chat_template=self.template, add_generation_prompt=True, tokenize=False
        )

    def inputs(self, turns, reply=()):
        images = [part for turn in turns for part in turn if not isinstance(part, str)]
        inputs = dict(self.processor(text=[self.text(turns)], images=images or None, return_tensors="pt"))
        if not reply:
            return inputs
        for name, more in {"input_ids": reply, "attention_mask": [1] * len(reply)}.items():
            inputs[name] = torch.cat([inputs[name], torch.tensor([more], dtype=torch.long)], 1)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(reply)))
        return inputs

    @torch.no_grad()
    def assert_matches(self, service, *chats, model=None, **fields):
        """They are sent as one batch."""
        prepared = service.prepare([request(turns, **fields) for turns in chats])
        outputs = sorted(service.outputs(prepared), key=lambda output: output.index)
        for turns, one, output in zip(chats, prepared, outputs, strict=True):
            reply = [token.id for token in output.tokens]
            inputs = self.inputs(turns, reply[:-1])
            assert inputs["input_ids"][0].tolist() == [*one.prompt_token_ids, *reply[:-1]]
            rows = (model or self.model)(**inputs, use_cache=False).logits[0, -len(reply) :].log_softmax(-1)
            np.testing.assert_allclose([t.logprob for t in output.tokens], rows[range(len(reply)), reply], atol=3e-4)
        return outputs


def load_processor(family, folder):
    """transformers' own, which has no video or audio part only because those need packages that tests lack."""
    kind = processor_class(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    images = transformers.AutoImageProcessor.from_pretrained(folder, **({} if IS_5 else {"use_fast": False}))
    others = set(kind.get_attributes() if IS_5 else ()) - {"tokenizer", "image_processor"}
    options = json.loads((folder / "processor_config.json").read_text()) | dict.fromkeys(others)
    unchecked = {"check_argument_for_proper_class": mock.Mock(), "image_processor_class": "BaseImageProcessor"}
    with mock.patch.multiple(kind, create=True, tokenizer_class="AutoTokenizer", **unchecked):
        return kind(image_processor=images, tokenizer=tokenizer, **options)


def serving(folder, **settings):
    """On the runner that starts soonest, unless told."""
    return closing(load_service(str(folder), {"runner": "sequential", "threads": 1} | settings))


def random_image(seed, size=(40, 24)):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*reversed(size), 3), dtype=np.uint8))


def as_base64(image):
    image.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def request(turns, params=(), vocab_size=ROWS + 60, **fields):
    messages = []
    for at, turn in enumerate(turns):
        message = Message(role=_role(at), content="")
        for part in turn:
            if isinstance(part, str):
                message["content"] += part
            else:
                message.setdefault("images", []).append(Image(as_base64(part), offset=len(message["content"])))
        messages.append(message)
    # A random model may choose an image's token, which transformers would take for a part of an image.
    text_only = dict.fromkeys(map(str, range(ROWS, vocab_size)), -100)
    usual = {"max_new_tokens": 4, "do_sample": False, "details": True, "ignore_eos": True, "logit_bias": text_only}
    return Request(Chat(tuple(messages)), SamplingParams.parse(usual | dict(params)), **fields)


def _role(at):
    return "assistant" if at % 2 else "user"
