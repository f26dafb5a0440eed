"""Ways to load a model, best first."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Quantize = Literal["none", "int8", "int4"]


def size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


@dataclass(frozen=True, slots=True)
class Rung:
    fused: bool
    device: Literal["cpu", "cuda", "mps"]
    gpus: tuple[int, ...]
    dtype: str
    quantize: Quantize  # made at load
    stored_format: str | None
    attention: str | None
    weight_bytes: int
    need_bytes: int  # the weights, a small cache and room to work
    room_bytes: int
    costs: tuple[str, ...] = ()  # what it gives up that nobody asked it to
    obstacle: str | None = None  # why it cannot be taken

    def __str__(self) -> str:
        place = {"cpu": "the CPU", "mps": "the Apple GPU"}.get(self.device) or (
            f"GPU {self.gpus[0]}" if len(self.gpus) == 1 else f"{len(self.gpus)} GPUs"
        )
        ours = {"int8": "8-bit weights", "int4": "4-bit weights"}
        theirs = {"int8": "bitsandbytes 8-bit", "int4": "bitsandbytes NF4"}
        stored = self.stored_format and f"{self.stored_format} as stored"
        weights = stored or (ours if self.fused else theirs).get(self.quantize)
        return ", ".join(filter(None, (f"{self.dtype} on {place}", weights, self.attention or "fused kernels")))

    @property
    def memory(self) -> str:
        return f"needs {size(self.need_bytes)} of {size(self.room_bytes)} free"

    def as_json(self) -> dict[str, Any]:
        return {"summary": str(self)} | {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}


@dataclass(frozen=True, slots=True)
class Plan:
    ladder: tuple[Rung, ...]  # all that the settings allow, with or without an obstacle
    notes: tuple[str, ...] = ()

    @property
    def rungs(self) -> tuple[Rung, ...]:
        return tuple(rung for rung in self.ladder if not rung.obstacle)

    def above(self, rung: Rung) -> tuple[Rung, ...]:
        return self.ladder[: self.ladder.index(rung)]
