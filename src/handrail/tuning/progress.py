"""How `tune` reports its progress."""

from collections.abc import Callable

# It is given the name of a stage, how much of that stage is done, and the stage's total.
Progress = Callable[[str, int, int], None]
