"""Whether a model takes images, and which of its tensors and files are for them. Nothing here imports torch."""

import importlib.util
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from handrail.checkpoint.config import own_class
from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.repo.folder import Folder
from handrail.repo.stored import Stored


class ProcessorNames(NamedTuple):
    """In transformers, and without the endings Processor and ImageProcessor."""

    module: str
    processor: str
    image_processor: str  # unless the saved one names its own


_IDEFICS3 = ProcessorNames("idefics3", "Idefics3", "Idefics3")
_QWEN3 = ProcessorNames("qwen3_vl", "Qwen3VL", "Qwen2VL")
# The families that are served. Their images become embeddings in the place of tokens.
PROCESSORS = {
    "gemma3": ProcessorNames("gemma3", "Gemma3", "Gemma3"),
    "gemma4": ProcessorNames("gemma4", "Gemma4", "Gemma4"),
    "gemma4_unified": ProcessorNames("gemma4_unified", "Gemma4Unified", "Gemma4Unified"),
    "idefics3": _IDEFICS3,
    "llava": ProcessorNames("llava", "Llava", "CLIP"),
    "mistral3": ProcessorNames("pixtral", "Pixtral", "Pixtral"),
    "qwen2_5_vl": ProcessorNames("qwen2_5_vl", "Qwen2_5_VL", "Qwen2VL"),
    "qwen2_vl": ProcessorNames("qwen2_vl", "Qwen2VL", "Qwen2VL"),
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "smolvlm": _IDEFICS3,  # its own adds only video, and needs num2words for that
}
NEEDS_TORCHVISION = ("gemma4_unified",)  # transformers has no image processor for these that works on Pillow alone
TEXT_ONLY = "it reads only text"
_SCALAR = re.compile(r"true|false|(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e-?[0-9]+)?")
_FRACTIONS = ("image_mean", "image_std", "rescale_factor", "pan_and_scan_min_ratio_to_activate")
_IN_TOWER = re.compile(r"(model\.)*(vision_\w+|visual|connector|multi_modal_projector|embed_vision)\.")


def in_tower(name: str) -> bool:
    """Of a tensor as it was saved. The projector counts as a part of the tower."""
    return _IN_TOWER.match(name) is not None


def why_no_images(config: Any, tensors: Mapping[str, Stored], places: Sequence[Folder], settings: Settings) -> str:
    """The cause and the fix, or nothing if images can be served."""
    family = config.model_type
    if not getattr(config, "vision_config", None):
        return TEXT_ONLY
    if not settings.images:
        return "the setting images is false"
    if family not in PROCESSORS or own_class(config, settings.trust_remote_code):
        kind = "the repo's own code" if family in PROCESSORS else f"the family {family}"
        return f"Handrail serves only text for {kind}. It serves images for {', '.join(PROCESSORS)}"
    if not any(map(in_tower, tensors)):
        return "its weights have no vision tower. Save the whole model again"
    try:
        if not processor_options(places)[1]:
            return "it has no preprocessor_config.json. Upload what processor.save_pretrained(folder) writes"
    except LoadError as error:
        return str(error).rstrip(".")
    if family in NEEDS_TORCHVISION and not importlib.util.find_spec("torchvision"):
        return f"the image processor of {family} needs torchvision. Install the release that matches torch"
    return ""


def processor_home(places: Sequence[Folder]) -> Folder | None:
    return next(filter(_image_options, places), None)


def processor_options(places: Sequence[Folder]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The saved options of the processor and of its image processor, each from the nearest folder that has them."""
    saved = next(filter(None, (folder.json("processor_config.json") for folder in places)), {})
    own = {name: value for name, value in saved.items() if not isinstance(value, dict)}
    return _typed(own), _typed(next(filter(None, map(_image_options, places)), {}))


def _typed(value: Any, name: str = "") -> Any:
    """A processor would take the string "false" as true, and fail on 512.0 as a size."""
    if isinstance(value, dict):
        return {key: _typed(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_typed(each, name) for each in value]
    if isinstance(value, str) and _SCALAR.fullmatch(text := value.strip().lower()):
        value = json.loads(text)
    return int(value) if type(value) is float and value.is_integer() and name not in _FRACTIONS else value


def _image_options(folder: Folder) -> dict[str, Any]:
    """transformers 5 saves them inside the processor's file."""
    nested = folder.json("processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else folder.json("preprocessor_config.json")
