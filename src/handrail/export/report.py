"""What an export tells its user."""

from dataclasses import dataclass, field


@dataclass
class ExportReport:
    """Whole sentences, which each step of an export adds to."""

    written: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    rounding: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)  # the other program would give the model another prompt
