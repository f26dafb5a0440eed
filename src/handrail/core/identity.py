"""The identity of a model or an adapter, as replies, logs and metrics report it."""

from dataclasses import dataclass

from handrail.core.version import VERSION


@dataclass(frozen=True, slots=True)
class Identity:
    name: str
    base: str
    digest: str  # a hash of the weights, the tokenizer, the templates and the settings that change an answer

    @property
    def fingerprint(self) -> str:
        return f"handrail-{VERSION}-{self.digest[:12]}"
