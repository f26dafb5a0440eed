"""SmolVLM2, whose text part is that of Idefics 3."""

from handrail.models import idefics3


class ModelArgs(idefics3.ModelArgs):
    pass


FACTS = idefics3.FACTS  # its own processor adds only video, and needs num2words for that
