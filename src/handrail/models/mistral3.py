"""Mistral Small 3.1 and later, and Ministral 3, with their image tower."""

from handrail.models import ministral3, mistral
from handrail.models.base import BaseModelArgs, Flag, WrapperArgs

_TEXT_ARGS = {"mistral": mistral.ModelArgs, "ministral3": ministral3.ModelArgs}


class ModelArgs(WrapperArgs):
    tie_word_embeddings: Flag = True

    def text(self) -> BaseModelArgs:
        if not (text_args := _TEXT_ARGS.get(self.text_config.get("model_type", "mistral"))):
            raise ValueError("the text part is of another family")
        return text_args.model_validate(self.text_config)
