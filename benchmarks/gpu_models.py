"""The models of benchmarks/gpu.py: random weights in real shapes, made on the device, so that nothing is downloaded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from handrail.checkpoint.adapter import Adapter, read_adapter
from handrail.checkpoint.adapter_config import read_adapter_config
from handrail.checkpoint.versions import DTYPE_ARGUMENT
from handrail.hf.architecture import layout_of_model
from handrail.hf.int8.linear import Int8Linear, use_kernel
from handrail.hf.lora import LoraLinear
from handrail.repo.folder import Folder
from handrail.repo.locate import open_repo

CONTEXT = 4224
# The bytes kept beside the weights: the KV cache of 128 sequences, a step's activations and graphs, and named adapters.
_WORKING_BYTES = 5_500_000_000


class Shape(NamedTuple):
    name: str
    model_type: str
    layers: int
    config: dict[str, Any]

    def build(self, layers: int, device: torch.device) -> Any:
        dtype = torch.float32
        if device.type == "cuda":
            dtype = torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
        common = {"max_position_embeddings": CONTEXT, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
        config = transformers.AutoConfig.for_model(self.model_type, num_hidden_layers=layers, **self.config, **common)
        torch.manual_seed(0)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, **{DTYPE_ARGUMENT: dtype})
        model.eval().requires_grad_(False)
        model.lm_head.weight *= 4  # so that top_p keeps a few tokens, as with a trained model, and not most of them
        return model

    def layers_that_fit(self, free_bytes: int) -> int:
        """Return how many of the layers a card has room for in 16 bits. It is at least one."""
        one, two = (2 * self.build(layers, torch.device("meta")).num_parameters() for layers in (1, 2))
        return max(1, min(self.layers, 1 + (free_bytes - _WORKING_BYTES - one) // (two - one)))

    def toy(self) -> "Shape":
        small = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "head_dim": 8}
        small |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        small |= {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
        config = {name: small.get(name, value) for name, value in self.config.items()}
        return Shape(f"a toy {self.model_type}", self.model_type, 1, config)


LLAMA = Shape(
    "Llama-3.1-8B",
    "llama",
    32,
    {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_theta": 500000.0,
    },
)
MIXTURE = Shape(
    "Qwen3-30B-A3B",
    "qwen3_moe",
    48,
    {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "head_dim": 128,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
)


def step_bytes(model: Any) -> int:
    """Return the bytes of weights that one step of a dense model reads."""
    adapter = (it for layer in model.modules() if isinstance(layer, LoraLinear) for it in layer.buffers(recurse=False))
    return (
        sum(it.nbytes for it in (*model.state_dict().values(), *adapter)) - model.get_input_embeddings().weight.nbytes
    )


def _with_peft_lora(model: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).eval().requires_grad_(False)
    for name, factor in model.named_parameters():
        if "lora_B" in name:
            factor.normal_(0, 0.005)
    return model


def with_lora(model: Any) -> Any:
    """Return the model with a LoRA in the layers that Handrail serves a checkpoint's own adapter with."""
    from handrail.hf.peft_model import replace_lora_layers

    replace_lora_layers(model := _with_peft_lora(model))
    return model


def adapter_for(model: Any, folder: str) -> Adapter:
    """Save a random LoRA for the model in the folder, and read it as a named adapter. The model stays as it was."""
    adapted = _with_peft_lora(model)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    vars(adapted.unload()).pop("peft_config", None)
    files = Folder(open_repo(folder))
    return read_adapter(files, read_adapter_config(files), "", layout_of_model(model), [])[0]


def in_int8(model: Any) -> Any:
    _quantize(model, Int8Linear.rounded)
    if model.device.type == "cuda":
        use_kernel(model, model.dtype)
    return model


def in_int4(model: Any) -> Any:
    from bitsandbytes.nn import Linear4bit, Params4bit

    def nf4(weight: torch.Tensor) -> torch.nn.Module:
        form = {"quant_type": "nf4", "compress_statistics": True}
        layer = Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, device="meta", **form)
        layer.weight = Params4bit(weight, requires_grad=False, module=layer, **form).to(weight.device)
        return layer

    _quantize(model, nf4)
    return model


def _quantize(model: Any, make: Callable[[torch.Tensor], torch.nn.Module]) -> None:
    """Replace each linear layer of the decoder with `make(weight)`, so that no quantised checkpoint is needed."""
    for name in [name for name, layer in model.model.named_modules() if type(layer) is torch.nn.Linear]:
        model.model.set_submodule(name, make(model.model.get_submodule(name).weight.data))
    model.is_quantized = True
