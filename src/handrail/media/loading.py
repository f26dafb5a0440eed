"""Loads the image encoder that suits a checkpoint. Importing this imports torch."""

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.media.encoder import Vision
from handrail.media.generic.encoder import GenericVision
from handrail.media.generic.processor import DelegatingTokenizer, PromptProcessor
from handrail.planning.option import LoadOption

AnyVision = Vision | GenericVision


def load_vision(checkpoint: Checkpoint, option: LoadOption) -> AnyVision:
    return (GenericVision if checkpoint.generic_images else Vision)(checkpoint, option)


def read_own_prompt(checkpoint: Checkpoint) -> str:
    """Return `ImageFormat.own_prompt` for a model on the generic route. This builds the processor, and no tower."""
    config, tokenizer = checkpoint.config.for_transformers(), DelegatingTokenizer.copy_of(checkpoint.tokenizer)
    trusted = checkpoint.settings.trust_remote_code
    return PromptProcessor(checkpoint.files.places, config, tokenizer, trusted).format.own_prompt
