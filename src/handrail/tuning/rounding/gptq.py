"""Rounds a matrix so that its outputs change least on given inputs.

This is GPTQ (Frantar et al., 2022): inputs are rounded one after another, and those that remain make up for the error
so far. It is written as Babai's nearest-plane algorithm, which needs one Cholesky factor and no inverse. Groups stay
whole and are taken largest inputs first, so each group's scale can be chosen by trying several on the weights as they
then stand.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from handrail.repo.quantized import INTEGER_GROUP as GROUP

_BLOCK = 8 * GROUP  # the inputs whose errors are passed on in one product
_CHUNK = 2048  # the tokens in one product
# The levels to which a group's largest weight is mapped by the scales that are tried.
_REACHES = {4: torch.linspace(6.4, 9.2, 12), 8: torch.linspace(122.0, 128.0, 4)}
# Damping is a share of each input's own variance, which grows as the sample gets thinner, and a share of the median's.
_OWN_DAMPING, _COMMON_DAMPING = 2.0, 0.1
_LEAST_SCALE = 2.0**-24  # float16's smallest


class Rounded(NamedTuple):
    """A matrix as symmetric integers, with one scale for each `GROUP` consecutive inputs of an output."""

    levels: Tensor  # [output, input] in int8
    scales: Tensor  # [output, group] in bfloat16
    bits: int

    def dequantize(self) -> Tensor:
        return (self.levels.view(*self.scales.shape, GROUP) * self.scales.float()[..., None]).flatten(1)


class Hessian:
    """The damped second moments of a layer's inputs, factored. Layers that read the same inputs share one."""

    def __init__(self, inputs: Tensor, importance: Tensor) -> None:
        """`inputs` is [token, input], and `importance` says how much each token counts. There may be no tokens."""
        self._inputs, self._importance, size = inputs, importance, inputs.shape[1]
        variances = sum((own @ part.square() for part, own in self._chunks()), inputs.new_zeros(size))
        grouped = variances.view(-1, GROUP)
        within = grouped.argsort(dim=1, stable=True) + torch.arange(0, size, GROUP, device=inputs.device)[:, None]
        self._order = within[grouped.sum(dim=1).argsort(stable=True)].flatten()  # the last is rounded first
        moments = inputs.new_zeros(size, size)
        band = max(_BLOCK, size // 8)
        for part, own in self._chunks():
            part = part.index_select(1, self._order).mul_(own.sqrt()[:, None])
            for start in range(0, size, band):  # the factorisation reads only the lower triangle
                moments[start:, start : start + band] += part[:, start:].T @ part[:, start : start + band]
        thinness = size / max(1, int(importance.count_nonzero()))
        floor = torch.maximum(variances.median(), 0.01 * variances.mean()) if variances.any() else 1.0
        self._damping = (_OWN_DAMPING * thinness * variances + _COMMON_DAMPING * floor)[self._order]
        moments.diagonal().add_(self._damping)
        self._factor = torch.linalg.cholesky(moments)

    def fit(self, weight: Tensor, outputs: Tensor) -> Tensor:
        """Return the weights that best map the inputs to `outputs`, held near `weight` by the damping."""
        products = weight.new_zeros(weight.shape[::-1])
        for (part, own), wanted in zip(self._chunks(), torch.split(outputs, _CHUNK), strict=True):
            products += part.T @ (wanted * own[:, None])
        products = products[self._order].addcmul_(weight.T[self._order], self._damping[:, None])
        products = torch.linalg.solve_triangular(self._factor, products, upper=False)
        fitted: Tensor = torch.linalg.solve_triangular(self._factor.T, products, upper=True)
        return fitted[self._order.argsort()].T

    def round(self, weight: Tensor, bits: int) -> Rounded:
        """Round `weight`, which is [output, input], to integers of 4 or 8 bits."""
        factor, weight = self._factor, weight.T[self._order].contiguous()
        levels = torch.empty_like(weight, dtype=torch.int8)
        scales = weight.new_empty(len(weight) // GROUP, weight.shape[1])
        errors = weight  # each group's errors take the place of its weights
        for first in reversed(range(0, len(weight), _BLOCK)):
            last = min(first + _BLOCK, len(weight))
            earlier = factor[last:, first:last].T @ errors[last:]
            for start in reversed(range(first, last, GROUP)):
                group, done = slice(start, start + GROUP), slice(start + GROUP, last)
                owed = earlier[start - first :][:GROUP] + factor[done, group].T @ errors[done]
                upper = factor[group, group].T
                wanted = weight[group] + torch.linalg.solve_triangular(upper, owed, upper=True)
                levels[group], scales[start // GROUP] = _round_group(wanted, upper, bits)
                errors[group] -= levels[group] * scales[start // GROUP]
        groups = (self._order[::GROUP] // GROUP).argsort()
        return Rounded(levels[self._order.argsort()].T.contiguous(), scales[groups].T.contiguous().bfloat16(), bits)

    def _chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(torch.split(self._inputs, _CHUNK), torch.split(self._importance, _CHUNK), strict=True)


def _round_group(wanted: Tensor, upper: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the levels and scales that leave the least of `upper @ error`, for weights given as [input, output].

    A scale has a sign, so that the largest weight can take the extra negative level.
    """
    highest, lowest, outputs = wanted.amax(dim=0), wanted.amin(dim=0), wanted.shape[1]
    peaks = torch.where(highest + lowest < 0, lowest, highest)
    tried = _storable(peaks / -_REACHES[bits].to(wanted.device)[:, None])  # [try, output]
    errors = (wanted[:, None] / tried).flatten(1)  # in levels; a row holds weights until it is rounded
    levels, feedback, limit = torch.empty_like(errors), upper / upper.diagonal()[:, None], 2 ** (bits - 1)
    for index in reversed(range(GROUP)):
        level = torch.mv(errors[index:].T, feedback[index, index:], out=levels[index])
        errors[index].sub_(level.round_().clamp_(-limit, limit - 1))
    seen, aim = (upper @ levels).view(GROUP, -1, outputs), (upper @ wanted)[:, None]
    squares, products = seen.square().sum(dim=0), (seen * aim).sum(dim=0)
    scales = _storable(products / squares.clamp(min=torch.finfo().tiny))
    best = seen.mul_(scales).sub_(aim).square_().sum(dim=0).argmin(dim=0)
    chosen = best * outputs + torch.arange(outputs, device=wanted.device)
    return levels.index_select(1, chosen), scales.flatten()[chosen]


def _storable(scales: Tensor) -> Tensor:
    """Round scales to values other than 0 that both bfloat16 and float16 hold exactly."""
    scales = scales.bfloat16().half().float()
    return scales.masked_fill_(scales == 0, _LEAST_SCALE)
