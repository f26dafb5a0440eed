"""The guard that a built model holds every tensor that it was given.

transformers and peft rename, join and transpose tensors as they load them, and drop one whose place is taken. So the
guard goes by values alone: each tensor's count of values and a checksum, which neither names nor order can change.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import NamedTuple

import torch

from handrail.checkpoint.weights import Weights
from handrail.repo.stored import Stored
from handrail.repo.torch_tensors import LazyTensor, placeholder, read_tensor

_VALUES_AT_ONCE = 1 << 22


class Fingerprint(NamedTuple):
    """A tensor's number of values and their checksum. Neither depends on the values' order."""

    size: int
    checksum: int


class Ledger:
    """A record of the tensors that a loader has read, for finding any that it dropped.

    Give the loader `state_dict()`, and afterwards call `unaccounted`. No tensor is read from its file twice.
    """

    def __init__(self, weights: Weights, dtype: torch.dtype, dry_run: bool = False) -> None:
        self._weights = weights
        self._dry_run = dry_run  # tensors have shapes alone, so only their sizes are compared
        # Some layers stay in float32 in a 16-bit model. All values are rounded to 16 bits, so that both types match.
        self._rounding = torch.float16 if dtype == torch.float16 else torch.bfloat16
        self._read: dict[str, Fingerprint] = {}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the tensors for a loader. Each is read, and its fingerprint recorded, when the loader uses it."""
        return {
            name: placeholder(stored) if self._dry_run else LazyTensor.of(stored, partial(self._note, name))
            for name, stored in self._weights.stored.items()
        }

    def unaccounted(self, held: Iterable[torch.Tensor], names: Collection[str] | None = None) -> list[str]:
        """Return the names of the given tensors whose values are not among `held`, the loaded model's tensors.

        Only `names` are checked, if given. `held` must list a tied tensor once for each of its names.
        """
        free: dict[Fingerprint, list[int]] = defaultdict(list)
        for tensor in held:
            free[self._fingerprint(tensor)].append(id(tensor))
        found, left = set[int](), dict[str, Fingerprint]()
        for name in self._weights if names is None else names:
            if free[given := self._given(name)]:
                found.add(free[given].pop())
            else:
                left[name] = given
        # Tensors that were joined or split, such as experts, must add up to the model's unmatched tensors.
        # Joining the factors of a LoRA pads them with zeros, so the model's tensors may be larger.
        rest = {tensor: mark for mark, tensors in free.items() for tensor in tensors if tensor not in found}
        given, made = _total(left.values()), _total(rest.values())
        if given.checksum == made.checksum and given.size <= made.size:
            return []
        return [name for name in left if name not in self._read] or list(left)

    def _note(self, name: str, stored: Stored) -> torch.Tensor:
        tensor = read_tensor(stored)
        self._read[name] = self._fingerprint(tensor)
        return tensor

    def _given(self, name: str) -> Fingerprint:
        """Return the fingerprint of a tensor as it was read. If it was never read, the result matches no tensor."""
        return self._read.get(name) or Fingerprint(math.prod(self._weights.shape(name)), 0 if self._dry_run else -1)

    def _fingerprint(self, tensor: torch.Tensor) -> Fingerprint:
        """Return a tensor's size and checksum.

        The checksum adds up the values' bits as 16-bit integers that wrap around, which is as fast as reading them.
        """
        if self._dry_run:
            return Fingerprint(tensor.numel(), 0)
        parts = tensor.detach().flatten().split(_VALUES_AT_ONCE)  # type: ignore[no-untyped-call]
        sums = [part.to(self._rounding).view(torch.int16).sum(dtype=torch.int16) for part in parts]
        return Fingerprint(tensor.numel(), int(torch.stack(sums).sum()) % 2**16)


def _total(marks: Collection[Fingerprint]) -> Fingerprint:
    return Fingerprint(sum(mark.size for mark in marks), sum(mark.checksum for mark in marks) % 2**16)
