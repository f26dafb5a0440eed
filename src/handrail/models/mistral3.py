"""Mistral Small 3.1 and later, and Ministral 3, with their image tower."""

from handrail.models import ministral3, mistral
from handrail.models.base import BaseModelArgs, Flag, WrapperArgs


class ModelArgs(WrapperArgs):
    tie_word_embeddings: Flag = True

    def text(self) -> BaseModelArgs:
        return self.text_of(mistral=mistral.ModelArgs, ministral3=ministral3.ModelArgs)
