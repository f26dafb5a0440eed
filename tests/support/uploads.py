"""Tiny repos as people upload them, with a tokenizer small enough to load hundreds of times."""

import json
import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from handrail.core.errors import LoadError
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.sampling import SamplingParams
from handrail.opening.checkpoint import open_checkpoint
from handrail.repo.torch_tensors import read_tensor
from handrail.service.assembly import load_service, plan_for
from handrail.service.torch_runners import load_transformers_model
from tests.support.models import logits_of, tiny

SPECIAL = ("<unk>", "<s>", "</s>", "<|turn|>")
ROWS = len(SPECIAL) + 256
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
IDS = (1, 77, 130, 9, 201, 45, 3, 258, 99, 12, 180, 66)
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def small(model_type="llama", seed=0, **options):
    return tiny(model_type, seed, **{"vocab_size": ROWS} | options)


def gemma3(tied=True, **options):
    text = small("gemma3_text", head_dim=8, sliding_window=4, tie_word_embeddings=tied, **options).config.to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=tower | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
        initializer_range=0.2,
    )
    return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def write_tokenizer(folder, added=(), **settings):
    vocabulary = {token: n for n, token in enumerate((*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *added])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | {"chat_template": TEMPLATE} | settings, indent=2))


def upload(model, folder, tokenizer=True, **options):
    model.save_pretrained(folder, **options)
    if tokenizer:
        write_tokenizer(folder)
    return model


def upload_adapter(folder, base, config=None, rows=None, model=None, save=None, **lora):
    """Save a base in `base`, and in `folder` an adapter whose every trainable tensor has moved."""
    model = upload(model or small(), base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    config = config or peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | lora)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 5 if parameter.requires_grad else 0
    embedded = bool(rows) or bool({"embed_tokens", "lm_head"} & set(lora.get("target_modules", ())))
    model.save_pretrained(folder, **{"save_embedding_layers": embedded} | (save or {}))
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return model


def train_in_full(model, pattern):
    """Move the parameters whose names match, and return them by name."""
    trained = {name: each.data for name, each in model.named_parameters() if re.search(pattern, name)}
    for tensor in trained.values():
        tensor += torch.randn_like(tensor) / 10
    return trained


def write_tensors(tensors, file):
    (save_file if file.suffix == ".safetensors" else torch.save)(tensors, file)


def save_value_head(file):
    """Save a head for `small` under TRL's names, and return it."""
    head = torch.nn.Linear(32, 1)
    torch.nn.init.constant_(head.bias, 0.7)
    write_tensors(head.state_dict(prefix="v_head.summary."), file)
    return head


def edit_json(file, drop=(), **changes):
    values = {name: value for name, value in json.loads(file.read_text()).items() if name not in drop}
    file.write_text(json.dumps(values | changes, indent=2))


def edit_tensors(file, change):
    tensors = change({name: tensor.clone() for name, tensor in load_file(file).items()})
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})


def served_logprobs(service, ids=IDS):
    parameters = SamplingParams.parse({"max_new_tokens": 1, "details": True, "decoder_input_details": True})
    [reply] = service.generate([Request(TokenIds(ids), parameters)])
    return np.array([token.logprob for token in reply.prefill[1:]])


def true_logprobs(model, ids=IDS):
    logprobs = torch.from_numpy(logits_of(model, ids)).log_softmax(-1)
    return np.array([logprobs[n, token] for n, token in enumerate(ids[1:])])


def assert_serves(folder, model, tolerance=2e-4, ids=IDS, **settings):
    """Returns the plan that was taken."""
    with closing(load_service(str(folder), settings)) as service:
        np.testing.assert_allclose(served_logprobs(service, ids), true_logprobs(model, ids), atol=tolerance)
        return service.info.plan


def assert_loads(folder, model, **settings):
    """Cheaper than serving: the model that `packed` and `sequential` are given, and the terms that `fused` is given."""
    checkpoint = opened(folder, runner="sequential", **settings)
    option = plan_for(checkpoint).usable[0]
    np.testing.assert_allclose(
        logits_of(load_transformers_model(checkpoint, option), IDS), logits_of(model, IDS), atol=2e-4
    )
    if checkpoint.adapter and checkpoint.adapter.plain and not checkpoint.config.quantization:
        bare = load_transformers_model(replace(checkpoint, adapter=None), option)
        tied = bare.get_input_embeddings().weight is bare.get_output_embeddings().weight
        for name, lora in checkpoint.adapter.lora.items():
            _merge(bare.get_submodule(name), lora)
        np.testing.assert_allclose(logits_of(bare, IDS), logits_of(model, IDS), atol=2e-4)
        assert (checkpoint.layout.output in checkpoint.weights) != tied
    return checkpoint


def _merge(layer, lora):
    change = torch.from_numpy(lora.b @ lora.a) * lora.scale
    weight = layer.weight + (change if isinstance(layer, torch.nn.Linear) else change.T)  # GPT-2's is [in, out]
    if lora.magnitude is not None:
        weight = weight * (torch.from_numpy(lora.magnitude) / weight.norm(dim=1))[:, None]
    layer.weight = torch.nn.Parameter(weight)


def assert_holds(checkpoint, model):
    saved = model.state_dict()
    assert set(checkpoint.weights) == set(saved)
    assert all(torch.equal(read_tensor(checkpoint.weights.stored[name]), tensor) for name, tensor in saved.items())


def opened(folder, **settings):
    return open_checkpoint(str(folder), settings).download()


def refusal(folder, **settings):
    with pytest.raises(LoadError) as caught:
        opened(folder, **settings)
    return str(caught.value)


def mark_as_8_bit(folder):
    """What bitsandbytes leaves in a checkpoint, without needing the package."""
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_8bit": True})
    weight, scale = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.SCB"
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: tensors | {weight: tensors[weight].char(), scale: tensors[weight].abs().amax(1)},
    )
