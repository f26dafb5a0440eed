"""Mistral Small 3.1 and later, and Ministral 3, with their image tower."""

from typing import Any

from handrail.models import ministral3, mistral
from handrail.models.base import BaseModelArgs, Flag, WrapperArgs
from handrail.models.facts import Facts, ImageFacts


class ModelArgs(WrapperArgs):
    tie_word_embeddings: Flag = True

    def text(self) -> BaseModelArgs:
        return self.text_of(mistral=mistral.ModelArgs, ministral3=ministral3.ModelArgs)


def _processor_defaults(config: Any) -> dict[str, Any]:
    return {"patch_size": config.vision_config.patch_size, "spatial_merge_size": config.spatial_merge_size}


FACTS = Facts(
    images=ImageFacts(
        package="pixtral",
        processor="Pixtral",
        image_processor="Pixtral",
        processor_defaults=_processor_defaults,
        imports_torchvision=True,
    ),
    gguf=ministral3.FACTS.gguf,
)
