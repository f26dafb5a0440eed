"""The versions that one name stands for, how its traffic is divided between them, and the steps that change that."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, Literal, Self, TypeVar

from handrail.core.errors import InputError
from handrail.core.identity import Identity

V = TypeVar("V")
W = TypeVar("W")

Role = Literal["live", "candidate", "previous"]
# Which of a name's versions a request gets. A number from 0 to 1 is the request's position in the traffic, which
# decides whether it falls into the candidate's share. "shadow" gets a candidate that is in shadow mode.
Routing = float | Literal["live", "shadow"]


@dataclass(frozen=True, slots=True)
class VersionSource:
    """Where a version came from, with enough to load it again and to tell whether its files have changed since."""

    identity: Identity
    path: str  # an absolute path, or a Hub id with its commit
    on_hub: bool
    files_digest: str  # unlike the identity's digest, it does not depend on the server's settings

    def has_same_files(self, other: "VersionSource") -> bool:
        return self.files_digest == other.files_digest or self.identity.digest == other.identity.digest


@dataclass(frozen=True, slots=True)
class Rollout(Generic[V]):
    """One name's live version, a candidate that may replace it, and the version that it replaced."""

    name: str
    live: V
    candidate: V | None = None
    previous: V | None = None
    share: float = 0.0  # the part of the name's requests that the candidate answers
    shadow: bool = False  # whether the candidate repeats requests whose callers the live version has answered

    @property
    def versions(self) -> dict[Role, V]:
        roles: dict[Role, V | None] = {"live": self.live, "candidate": self.candidate, "previous": self.previous}
        return {role: version for role, version in roles.items() if version is not None}

    def share_of(self, role: Role) -> float:
        return {"live": round(1 - self.share, 12), "candidate": self.share, "previous": 0.0}[role]

    def map(self, convert: Callable[[V], W]) -> "Rollout[W]":
        new = {role: convert(version) for role, version in self.versions.items()}
        return Rollout(self.name, new["live"], new.get("candidate"), new.get("previous"), self.share, self.shadow)

    def with_candidate(self, candidate: V | None, shadow: bool = False) -> Self:
        return replace(self, candidate=candidate, share=0.0, shadow=shadow)

    def promoted(self, share: float) -> Self:
        """Give the candidate a share of the traffic. With all of it, the candidate becomes the live version."""
        if self.candidate is None:
            raise InputError("name", f"{self.name} has no candidate to promote. Add one with `handrail load`.")
        if share < 1:
            return replace(self, share=share, shadow=False)
        return replace(self.with_candidate(None), live=self.candidate, previous=self.live)

    def rolled_back(self) -> Self:
        """Drop the candidate, or if there is none, drop the live version for the previous one."""
        if self.candidate is not None:
            return self.with_candidate(None)
        if self.previous is None:
            problem = f"{self.name} has no candidate to drop, and no previous version to go back to."
            raise InputError("name", f"{problem} Load the version that you want with `handrail load`.")
        return replace(self, live=self.previous, previous=None)
