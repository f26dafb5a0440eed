"""Whether a model takes images, and which of its tensors and files are for them. Nothing here imports torch."""

import importlib.util
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import NOT_FOR_TEXT, Layout
from handrail.core.errors import LoadError
from handrail.core.settings import Settings
from handrail.models import facts_of
from handrail.models.facts import ImageFacts
from handrail.repo.folder import Folder
from handrail.repo.stored import Stored

TEXT_ONLY = "it reads only text"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# The words by which transformers names the parts that take or make sound.
SOUND = re.compile(r"(^|[._])(audio|speech|sound|talker|token2wav|code2wav)([._]|$)")
_SCALAR = re.compile(r"true|false|(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e-?[0-9]+)?")
_FRACTIONS = ("image_mean", "image_std", "rescale_factor", "pan_and_scan_min_ratio_to_activate")
# transformers' names for the modules that encode images, and for a wrapper's own parameters that do.
_IN_TOWER = re.compile(r"(model\.)*((vision_\w+|visual|connector|multi_modal_projector|embed_vision)\.|image_\w+$)")


def in_tower(name: str) -> bool:
    """Return whether a tensor, by its saved name, belongs to the vision tower or its projector."""
    return _IN_TOWER.match(name) is not None


def is_generic(config: CheckpointConfig, settings: Settings) -> bool:
    """Return whether a model's images would take the generic route, which needs no facts about its family."""
    return facts_of(config.model_type).images is None or bool(config.own_class(settings.trust_remote_code))


def tower_test(config: CheckpointConfig, layout: Layout, settings: Settings) -> Callable[[str], bool]:
    """Return a function that tells whether a saved tensor, of the model or of an adapter, is the vision tower's.

    On the generic route, the tower is all that the text model's `layout` was built without, apart from sound.
    """

    def is_left_out(name: str) -> bool:
        is_unused = not layout.place(layout.loadable(name)) and layout.why_unused(name) == NOT_FOR_TEXT
        return is_unused and not SOUND.search(name)

    if config.own_class(settings.trust_remote_code):  # its model is built whole
        return lambda name: False
    return is_left_out if is_generic(config, settings) else in_tower


def why_no_images(
    config: CheckpointConfig, tower: Mapping[str, Stored], places: Sequence[Folder], settings: Settings
) -> str:
    """Return why images cannot be served and how to fix that, or an empty string if they can."""
    family, images = config.model_type, facts_of(config.model_type).images
    if not config.has_vision_tower:
        return TEXT_ONLY
    if not settings.images:
        return "the setting images is false"
    if not tower and not config.own_class(settings.trust_remote_code):
        return "its weights have no vision tower. Save the whole model again"
    try:
        if not processor_options(places)[1]:
            return "it has no preprocessor_config.json. Upload what processor.save_pretrained(folder) writes"
    except LoadError as error:
        return str(error).rstrip(".")
    if images and images.needs_torchvision and not importlib.util.find_spec("torchvision"):
        return f"the image processor of {family} needs torchvision. Install the release that matches torch"
    return ""


def image_facts(model_type: str) -> ImageFacts:
    """Return how a family takes images. Call it only for a model whose images are not `is_generic`."""
    images = facts_of(model_type).images
    assert images
    return images


def processor_home(places: Sequence[Folder]) -> Folder | None:
    """Return the nearest folder that has the image processor's options, or None."""
    return next(filter(_image_options, places), None)


def processor_options(places: Sequence[Folder]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the saved options of the processor and of its image processor, each from the nearest folder with any."""
    saved = next(filter(None, (folder.json("processor_config.json") for folder in places)), {})
    own = {name: value for name, value in saved.items() if not isinstance(value, dict)}
    return _typed(own), _typed(next(filter(None, map(_image_options, places)), {}))


def _typed(value: Any, name: str = "") -> Any:
    """Correct the types of saved options. A processor would take the string "false" as true, and fail on 512.0."""
    if isinstance(value, dict):
        return {key: _typed(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [_typed(each, name) for each in value]
    if isinstance(value, str) and _SCALAR.fullmatch(text := value.strip().lower()):
        value = json.loads(text)
    return int(value) if type(value) is float and value.is_integer() and name not in _FRACTIONS else value


def _image_options(folder: Folder) -> dict[str, Any]:
    """Return the image processor's options, which transformers 5 saves inside the processor's file."""
    nested = folder.json("processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else folder.json("preprocessor_config.json")
