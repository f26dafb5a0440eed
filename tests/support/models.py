"""Tiny random models, and what transformers makes of them."""

import functools
import shutil
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
SMALL_VOCABULARY = 49152


def tiny(model_type="llama", seed=0, dtype=torch.bfloat16, **options):
    """A float32 model whose weights `dtype` holds exactly. Norms and biases are random too, so none can be skipped."""
    options = {
        "vocab_size": SMALL_VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    } | options
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn_like(parameter) / 4 if parameter.ndim == 1 else 0
            parameter.copy_((parameter + noise).to(dtype))
    return model


@functools.cache
def _tokenizer_file(name):
    return hf_hub_download(SMALL, name)


def add_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(_tokenizer_file(name), Path(folder) / name)


def save(model, folder, **options):
    """Save as a trainer would, with SmolLM2's tokenizer. Returns the folder."""
    model.save_pretrained(folder, **options)
    add_tokenizer(folder)
    return Path(folder)


@functools.cache
def small_tokenizer():
    """Shared between tests: do not change it."""
    return transformers.AutoTokenizer.from_pretrained(SMALL)


@torch.no_grad()
def logits_of(model, ids):
    """The oracle: one uncached forward pass. A row for each position."""
    return model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].float().numpy()


def greedy_of(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits_of(model, ids)[-1].argmax()))
    return ids[-count:]
