"""The names that a described mixture's tensors may have in a file.

`models` describes a layer's experts as transformers 5 holds them, stacked in two parameters. Most files store each
expert by itself, and some families have older names for their modules.
"""

import re
from collections.abc import Callable, Collection

from handrail.models.config import ExpertLinear, ModelConfig

_ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(\w+)\.weight")


def renamed(model: ModelConfig, saved: str) -> str:
    """Return a saved name with the family's older names of modules replaced."""
    for old, new in model.renamings:
        saved = saved.replace(old, new)
    return saved


def renamer_of(model: ModelConfig) -> Callable[[str], tuple[str, str]]:
    """Return the `Layout.renamer` that does what transformers 5 does with this model's names."""
    stacked = {(each.name.rpartition(".")[0], each.own_name): each.name for each in _stackable(model)}

    def rename(saved: str) -> tuple[str, str]:
        found = _ONE_EXPERT.fullmatch(name := renamed(model, saved))
        return name, stacked.get((found[1], found[2]), name) if found else name

    return rename


def stored_apart(model: ModelConfig, names: Collection[str]) -> set[ExpertLinear]:
    """Return the projections of experts that the files do not stack. `names` are the tensors' names, `renamed`."""
    firsts = {name.partition(".experts.0.")[0] for name in names if ".experts.0." in name}
    return {each for each in _stackable(model) if each.name.partition(".experts.")[0] in firsts}


def stored_shapes(model: ModelConfig, names: Collection[str]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the model's tensors, with each layer's experts stacked or apart as `names` has them."""
    shapes = model.tensor_shapes()
    for linear in stored_apart(model, names):
        shapes.pop(linear.name, None)
        for expert in range(linear.num_experts):
            shapes |= linear.of_expert(expert).tensor_shapes()
    return shapes


def _stackable(model: ModelConfig) -> list[ExpertLinear]:
    """Return the projections that transformers stacks as it loads them. It never does so for transposed ones."""
    linears = (linear for mixture in model.mixtures for linear in mixture.experts.modules())
    return [each for each in linears if isinstance(each, ExpertLinear) and not each.transposed]
