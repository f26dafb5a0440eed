"""Idefics 3 and the first SmolVLM, whose text part is Llama."""

from typing import Any

from handrail.models import llama
from handrail.models.base import BaseModelArgs, WrapperArgs
from handrail.models.facts import Facts, ImageFacts


class ModelArgs(WrapperArgs):
    scale_factor: int = 2  # an option of the connector, listed here because transformers checks its type

    def text(self) -> BaseModelArgs:
        return self.text_of(llama=llama.ModelArgs)


def _processor_defaults(config: Any) -> dict[str, Any]:
    tower = config.vision_config
    return {"image_seq_len": (tower.image_size // tower.patch_size) ** 2 // config.scale_factor**2}


FACTS = Facts(
    text_module="model.text_model",
    images=ImageFacts(
        package="idefics3", processor="Idefics3", image_processor="Idefics3", processor_defaults=_processor_defaults
    ),
)
