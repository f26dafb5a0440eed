"""SmolVLM2, whose text part is that of Idefics 3."""

from handrail.models import idefics3


class ModelArgs(idefics3.ModelArgs):
    pass
