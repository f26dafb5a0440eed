"""The vision tower and its projector, run by the model's own class with a stand-in for the text model.

The wrapper does all that it did in training, up to its call of the text model. What it passes there is the image's
encoding. So nothing here depends on how a family or a version of transformers goes about it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from handrail.checkpoint import tensor_check, versions
from handrail.checkpoint.checkpoint import Checkpoint
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import Layout
from handrail.checkpoint.tower import image_facts
from handrail.checkpoint.weights import Weights
from handrail.core.cancellation import check_cancelled
from handrail.hf.architecture import Absent, layout_of_model, wrapper_class
from handrail.hf.model import from_tensors
from handrail.media.adapter import TowerAdapter, spelled_for
from handrail.models import facts_of, image_attention
from handrail.planning.option import LoadOption
from handrail.repo.stored import FLOATS
from handrail.runners.gpu.transformers_model import moved

_VALUES_PER_WIDTH = 16  # a layer holds about this many times its width in values for each patch


@dataclass(frozen=True, slots=True)
class Encoding:
    """The embeddings that the tower gives for one image."""

    features: NDArray[np.float32]  # [1 + deepstack layers, tokens, hidden]
    positions: NDArray[np.int64] | None  # [axes, tokens], counted from the image's first token

    @property
    def nbytes(self) -> int:
        return self.features.nbytes


class Tower:
    """Encodes images into embeddings. Only one thread at a time may use it."""

    def __init__(self, checkpoint: Checkpoint, option: LoadOption) -> None:
        self.config = checkpoint.config.for_transformers()
        self.model, self.layout = load_tower(checkpoint, option, _without_text(wrapper_class(self.config)))
        self.device, self._dtype = self.model.device, getattr(torch, option.dtype)
        self.model.get_input_embeddings().like = torch.empty(0, dtype=self._dtype, device=self.device)
        self.bidirectional = image_attention(self.config) is not None
        self._multi_axis = image_facts(self.config.model_type).multi_axis_positions
        for layer in _layers(self.model):
            layer.register_forward_pre_hook(lambda *_: check_cancelled())
        # On a stream of its own, the tower does not hold up the steps of the text model.
        self._stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None  # type: ignore[no-untyped-call]

    @torch.inference_mode()
    def encode(self, inputs: Mapping[str, Any], token_id: int, adapter: TowerAdapter | None) -> Encoding:
        with self._on_stream():
            inputs = moved(inputs, self.device, self._dtype)
            given, is_image = self._reach_text_model(inputs, adapter), inputs["input_ids"][0] == token_id
            layers = [given["inputs_embeds"][0, is_image], *(given.get("deepstack_visual_embeds") or ())]
            features = np.stack([layer.float().cpu().numpy() for layer in layers])
            if not np.isfinite(features).all():
                raise FloatingPointError("its output is not finite. Check the processor's options, and dtype.")
            if not self._multi_axis:
                return Encoding(features, None)
            positions = given["position_ids"][-3:, 0, is_image].cpu().numpy()
            return Encoding(features, positions - positions.min())

    def working_bytes(self, inputs: Mapping[str, Any]) -> int:
        """Estimate the most memory that encoding takes: a layer's activations, and any table over pairs of patches."""
        tower, pixels = self.model.config.vision_config, inputs["pixel_values"]
        # Some processors cut the patches themselves.
        length = pixels.shape[-2] if pixels.ndim < 4 else pixels.shape[-2:].numel() // tower.patch_size**2
        patches = length * pixels.shape[: -2 if pixels.ndim < 4 else -3].numel()
        masked = facts_of(tower.model_type).masks_patch_pairs or (self._multi_axis and not versions.IS_5)
        pair = 2 if masked else 0
        if tower._attn_implementation == "eager":
            pair += 2 * getattr(tower, "num_attention_heads", 16)
        width = getattr(tower, "embed_dim", None) or getattr(tower, "hidden_size", pixels.shape[-1])
        return int(self._dtype.itemsize * patches * (_VALUES_PER_WIDTH * width + pair * length))

    def close(self) -> None:
        self.model = None

    def _reach_text_model(self, inputs: Mapping[str, Any], adapter: TowerAdapter | None) -> Mapping[str, Any]:
        """Run the model with the adapter, up to its call of the text model, and return that call's arguments."""
        with adapter.lora_on(self.model) if adapter else nullcontext():
            try:
                replaced = dict(adapter.replaced) if adapter else {}
                torch.func.functional_call(self.model, replaced, (), {**inputs, "use_cache": False})
            except _ReachedError as reached:
                return reached.inputs
        raise RuntimeError("the model never called its text part")

    def _on_stream(self) -> AbstractContextManager[Any]:
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.default_stream(self.device))  # where weights and adapters were put
        return torch.cuda.stream(self._stream)


def _layers(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return (layer for module in model.modules() if isinstance(module, torch.nn.ModuleList) for layer in module)


def load_tower(checkpoint: Checkpoint, option: LoadOption, kind: Any) -> tuple[Any, Layout]:
    """Load the tower's tensors into `kind`, which is the model's class without its text part."""
    assert checkpoint.tower
    config, stored = checkpoint.config, checkpoint.tower.stored
    if config.quantization and all(each.dtype in FLOATS for n, each in stored.items() if n.endswith("weight")):
        config = config.without_quantization()
    with torch.device("meta"):
        layout = layout_of_model(kind._from_config(_tower_config(config), attn_implementation="eager"))
    tensors = tensor_check.with_model_names({spelled_for(name, layout): stored[name] for name in stored}, layout, [])
    config = tensor_check.with_skipped_layers(config, tensors, layout)
    if config.quantization.get("quant_method") == "bitsandbytes":
        config = config.with_quantization({"bnb_4bit_compute_dtype": option.dtype})
    options = {
        versions.DTYPE_ARGUMENT: getattr(torch, option.dtype),
        "device_map": {"": option.gpus[0] if option.gpus else option.device},
    }
    model = from_tensors(kind, _tower_config(config), Weights(tensors), layout, str(checkpoint.files.base), options)
    return model, layout


def _tower_config(config: CheckpointConfig) -> Any:
    """Return a new config object of transformers, without the parts that the vision tower must be built without."""
    hf_config = config.for_transformers()
    if facts := facts_of(config.model_type).images:
        facts.isolate_tower(hf_config)
    return hf_config


class _ReachedError(Exception):
    def __init__(self, inputs: Mapping[str, Any]) -> None:
        self.inputs = inputs


class _NoEmbeddings(torch.nn.Module):
    like: torch.Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self._hidden_size = hidden_size

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.like.new_zeros(*ids.shape, self._hidden_size)


class _NoTextModel(torch.nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.embed_tokens = _NoEmbeddings(hidden_size)

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.embed_tokens

    def forward(self, **inputs: Any) -> NoReturn:
        raise _ReachedError(inputs)


@functools.cache
def _without_text(kind: Any) -> Any:
    """Return a subclass of a multimodal model's class whose text model is a stand-in without weights.

    When the stand-in is called, it raises `_ReachedError` with the inputs that it was given.
    """

    def build(model: Any, config: Any, *arguments: Any, **options: Any) -> None:
        kind.__init__(model, config, *arguments, **options)
        names = (name for name, _ in model.named_modules() if name.endswith(("language_model", "text_model")))
        outer, _, name = next(names, "model").rpartition(".")
        text = _NoTextModel(config.get_text_config().hidden_size)
        setattr(model.get_submodule(outer), name, text)
        model.lm_head, model.get_input_embeddings = Absent(), text.get_input_embeddings

    return tower_class(kind, build)


def tower_class(kind: Any, build: Callable[..., None]) -> Any:
    """Return a subclass of `kind` that is built by `build`, and in which transformers expects no text model."""

    def initialize(model: Any, *arguments: Any, **options: Any) -> None:
        build(model, *arguments, **options)
        model.all_tied_weights_keys, model._tied_weights_keys = {}, None
        if not versions.IS_5:  # where it names the text model, whose tensors 4.51 would insist on
            model.base_model_prefix = ""

    methods: dict[str, Any] = {"tie_weights": lambda *_, **__: None, "get_output_embeddings": lambda _: None}
    # transformers finds a class's renamings by its name, and trusts them only within its own modules.
    return type(kind.__name__, (kind,), methods | {"__init__": initialize, "__module__": kind.__module__})
