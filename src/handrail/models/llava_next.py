"""LLaVA-NeXT (LLaVA 1.6), which encodes an image as a small overview and a grid of tiles, each as LLaVA would."""

from handrail.models import llava
from handrail.models.facts import Facts, ImageFacts

FACTS = Facts(
    images=ImageFacts(
        package="llava_next",
        processor="LlavaNext",
        image_processor="LlavaNext",
        processor_defaults=llava.processor_defaults,
    )
)
