"""Which model answers, in the words of replies, the log and the metrics."""

from dataclasses import dataclass

from handrail.core.version import VERSION


@dataclass(frozen=True, slots=True)
class Identity:
    name: str
    base: str
    digest: str  # of the base's weights and the adapter's, as they are stored

    @property
    def fingerprint(self) -> str:
        return f"handrail-{VERSION}-{self.digest[:12]}"
