"""Idefics 3 and the first SmolVLM, whose text part is Llama."""

from handrail.models import llama
from handrail.models.base import BaseModelArgs, WrapperArgs


class ModelArgs(WrapperArgs):
    scale_factor: int = 2  # of the connector; transformers checks it

    def text(self) -> BaseModelArgs:
        return self.text_of(llama=llama.ModelArgs)
