"""What a runner reports about each of its parts that has a faster and a plainer form."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Part:
    """One part of a runner, such as its attention, and the form of it that serves requests."""

    name: str
    in_use: str  # such as "Triton" or "plain torch"
    stepped_down: str | None = None  # why a faster form was tried and dropped, if one was
