"""Remembers which form of each part a packed model got, and why, for as long as that model lives."""

from weakref import WeakKeyDictionary

from handrail.core.parts import Part
from handrail.runners.packed.model import PackedModel

_CHOICES: WeakKeyDictionary[PackedModel, dict[str, Part]] = WeakKeyDictionary()


def record(packed: PackedModel, part: Part) -> None:
    """Note the choice for a part, in place of any earlier one of the same name."""
    _CHOICES[packed] = _CHOICES.get(packed, {}) | {part.name: part}  # a new dict, as another thread may be reading


def recorded(packed: PackedModel) -> list[Part]:
    return list(_CHOICES.get(packed, {}).values())
