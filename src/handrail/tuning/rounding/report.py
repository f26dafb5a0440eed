"""What calibrated rounding did."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RoundingReport:
    rows: int  # how many of the task's rows were used
    tokens: int  # the tokens that were run, with the general text's
    matrices: int  # how many were rounded
    weight_bytes: int  # the size of the files of weights
    device: str
