"""Loads the image encoder that suits a checkpoint. Importing this imports torch."""

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.media.encoder import Vision
from handrail.media.generic.encoder import GenericVision
from handrail.planning.plan import LoadOption

AnyVision = Vision | GenericVision


def load_vision(checkpoint: Checkpoint, option: LoadOption) -> AnyVision:
    return (GenericVision if checkpoint.generic_images else Vision)(checkpoint, option)
