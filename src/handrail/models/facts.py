"""What Handrail must know of a family beyond its layers, whichever runner serves it.

A function here that takes a `config` is given transformers' config of the whole model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from handrail.models.config import Attention, ModelConfig
from handrail.models.gguf import GGUFFacts


@dataclass(frozen=True, kw_only=True)
class ImageAttention:
    """The rule by which an image's tokens attend to each other, in a model where they also see later ones."""

    max_span: int  # the most tokens that one image can have
    sliding_only: bool = False  # the layers with full attention stay causal
    window_spares_spans: bool = False  # a token sees all of its image, even what lies behind the sliding window

    def applied_to(self, model: ModelConfig) -> ModelConfig:
        """Return a text model's description with this attention in its layers."""

        def change(attention: Attention) -> Attention:
            bidirectional = bool(attention.sliding_window) or not self.sliding_only
            return replace(attention, bidirectional=bidirectional, window_spares_spans=self.window_spares_spans)

        return replace(model.with_attentions(change), max_span=self.max_span)


@dataclass(frozen=True, kw_only=True)
class ImageFacts:
    """The classes and options with which a family turns an image into embeddings that take the place of tokens."""

    package: str  # the package of `transformers.models` that holds the processor
    processor: str  # the processor's class, without the ending Processor
    image_processor: str  # the class's name without the ending ImageProcessor, used if the saved files name none
    # Returns the options that decide how many tokens an image gets, for an upload without processor_config.json.
    processor_defaults: Callable[[Any], dict[str, Any]] = lambda config: {}
    # Returns None if an image's tokens are causal, like text.
    attention: Callable[[Any], ImageAttention | None] = lambda config: None
    # Switches off, in a copy of the config, the parts that the vision tower must be built without.
    isolate_tower: Callable[[Any], None] = lambda config: None
    multi_axis_positions: bool = False  # RoPE gives an image's tokens a time, a row and a column
    needs_torchvision: bool = False  # transformers has no image processor for the family that works on Pillow alone
    imports_torchvision: bool = False  # the processor imports a helper from the image processor for torchvision


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is special about a family, apart from its layers. The defaults apply to a family without a module too."""

    images: ImageFacts | None = None  # None if any images take the generic route, through the model's own `generate`
    gguf: GGUFFacts | None = None  # None if `handrail export` writes no GGUF of the family
    overflows_float16: bool = False  # its activations pass float16's largest number
    context_is_scaled: bool = False  # max_position_embeddings already includes the factor of its RoPE scaling
    text_module: str | None = None  # where a wrapper keeps its text model, if that is not transformers' usual place
    reached_by_text: tuple[str, ...] = ()  # modules that are named like towers, but that text passes through
    linear_classes: tuple[str, ...] = ()  # its subclasses of torch's Linear that compute only the product
    own_experts: bool = False  # its experts are named as in transformers' common interface, but do not follow it
    loads_experts_apart: bool = False  # transformers can stack its experts from a file that stores each by itself
    masks_patch_pairs: bool = False  # the family is a vision tower that builds a mask over all pairs of patches
    # Returns config.json's values as AutoConfig takes them. `installed` tells whether transformers has a family.
    auto_config: Callable[[Mapping[str, Any], Callable[[str], bool]], dict[str, Any]] = lambda saved, installed: {
        **saved
    }
