"""One way to load a model, as the plan lists it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from handrail.planning.cache_layout import Capacity
from handrail.planning.memory import (
    ACTIVATION_BYTES,
)

Quantize = Literal["none", "int8", "int4"]


def size(count: int) -> str:
    """Format a number of bytes in GB or MB."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


@dataclass(frozen=True, slots=True)
class LoadOption:
    """One way to load a model: its device, type and quantisation, and the memory that it then needs."""

    fused: bool
    device: Literal["cpu", "cuda", "mps"]
    gpus: tuple[int, ...]
    dtype: str
    # The rounding that is done as the weights are loaded. With a stored format, it chooses `fused`'s integer kernels.
    quantize: Quantize
    stored_format: str | None
    attention: str | None
    weight_bytes: int
    need_bytes: int  # the weights, a small cache, and room to work and for named adapters
    room_bytes: int
    costs: tuple[str, ...] = ()  # the losses of speed or exactness that no setting asked for
    obstacle: str | None = None  # why this option cannot be used
    weight_only_int8: bool = False  # its 8-bit layers are `Int8Linear`, whether rounded at load or stored as LLM.int8
    graphs: bool = False  # the option allows decoding in CUDA graphs, though the model may still rule them out
    draft: "LoadOption | None" = None  # how the draft model is loaded; `need_bytes` includes its memory
    tower_bytes: int | None = None  # part of `need_bytes`; None if the model has no vision tower, 0 if it is left out
    kv_cache_dtype: str | None = None  # on `fused`; the other runners keep the cache in `dtype`
    step_bytes: int = ACTIVATION_BYTES  # part of `need_bytes`, on each device
    capacity: Capacity | None = None  # what its cache will hold; None with an obstacle, or on `sequential`

    def __str__(self) -> str:
        place = {"cpu": "the CPU", "mps": "the Apple GPU"}.get(self.device) or (
            f"GPU {self.gpus[0]}" if len(self.gpus) == 1 else f"{len(self.gpus)} GPUs"
        )
        ours = {"int8": "8-bit weights", "int4": "4-bit weights"}
        theirs = {"int8": "bitsandbytes 8-bit", "int4": "bitsandbytes NF4"}
        how = "as stored" if self.quantize == "none" else f"in {self.quantize.removeprefix('int')}-bit integers"
        stored = self.stored_format and f"{self.stored_format} {how}"
        weights = stored or (theirs if self.needs_bitsandbytes else ours).get(self.quantize)
        cache = f"KV cache in {self.kv_cache_dtype}" if self.kv_cache_dtype in ("float16", "int8") else None
        draft = "a draft model" if self.draft else None
        tower = None if self.tower_bytes is None else "the vision tower" if self.tower_bytes else "no vision tower"
        parts = (f"{self.dtype} on {place}", weights, self.attention or "fused kernels", cache, draft, tower)
        return ", ".join(filter(None, parts))

    def needs_as_much_as(self, other: "LoadOption") -> bool:
        """Return whether this option needs at least as much memory as `other`, on the same devices.

        If `other` ran out of memory, this option would too.
        """
        return (self.device, self.gpus) == (other.device, other.gpus) and self.need_bytes >= other.need_bytes

    @property
    def needs_bitsandbytes(self) -> bool:
        made_at_load = self.quantize != "none" and not self.weight_only_int8
        return not self.fused and (made_at_load or self.stored_format == "bitsandbytes")

    @property
    def memory(self) -> str:
        return f"needs {size(self.need_bytes)} of {size(self.room_bytes)} free"

    def as_json(self) -> dict[str, Any]:
        return {"summary": str(self)} | {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
