"""Choosing a matrix's integers and scales so that its outputs, not its weights, stay close."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.formats.weights import WeightFormat
from shardwright.quantization.rounding import RANGE, STEPS_TO_PEAK, smallest_scale

DAMPINGS = (0.01, 0.1, 1.0)  # of the Hessian's mean diagonal
_SEARCHED_STEPS = (7.0, 7.3, 7.6, 7.9, 8.2, 8.5, 8.8, 9.2, 9.7)  # steps from zero to a group's peak
_BLOCK = 64
_SEARCHED_VALUES = {"cpu": 1 << 17, "cuda": 1 << 24}  # at a time


@dataclass(frozen=True)
class Quantized:
    values: Tensor
    """int8 [rows, columns]"""
    scales: Tensor
    """[rows, groups] in the model's dtype."""

    def dequantized(self) -> Tensor:
        groups = self.values.view(*self.scales.shape, -1)
        return (groups * self.scales.float()[..., None]).flatten(1)


@dataclass(frozen=True)
class Hessian:
    """The Cholesky factor of a damped Hessian, with the least active column first."""

    order: Tensor
    factor: Tensor
    damping: float

    @classmethod
    def of(cls, hessian: Tensor) -> "Hessian | None":
        """None if no damping makes it positive definite. The Hessian is overwritten."""
        diagonal = hessian.diagonal().clone()
        order = diagonal.argsort(stable=True)
        for damping in DAMPINGS:
            hessian.diagonal().copy_(diagonal + damping * diagonal.mean())
            factor, failed = torch.linalg.cholesky_ex(hessian[order[:, None], order])
            if not failed and factor.diagonal().isfinite().all():
                return cls(order, factor, damping)
        return None

    def column_costs(self) -> Tensor:
        """The squared Cholesky diagonal: what a column's error costs after GPTQ's updates."""
        return self.factor.diagonal()[self.order.argsort()].square()

    def solve(self, rows: Tensor) -> Tensor:
        """rows @ inverse(hessian)"""
        solved = torch.cholesky_solve(rows[:, self.order].T, self.factor).T
        return solved[:, self.order.argsort()]


class Quantizer:
    """Chooses the integers and the scales of an integer format."""

    def __init__(self, format: WeightFormat) -> None:
        assert format.scale_dtype
        self._format, self._dtype = format, format.scale_dtype
        self._least, self._most = RANGE[format.element]

    def nearest(self, weight: Tensor, scales: Tensor) -> Quantized:
        steps = weight.view(*scales.shape, -1) / scales.float()[..., None]
        return Quantized(self._round(steps).flatten(1).to(torch.int8), scales)

    def round_to_nearest(self, weight: Tensor) -> Quantized:
        """With scales from each group's largest magnitude."""
        scales = self._storable(self._peaks(weight) / STEPS_TO_PEAK[self._format.element])
        return self.nearest(weight, scales)

    def search_scales(self, weight: Tensor, costs: Tensor) -> Tensor:
        """For each group, the int4 scale with the least error. `costs` weighs the columns."""
        rows = max(1, _SEARCHED_VALUES[weight.device.type] // weight.shape[1])
        return torch.cat([self._search(block, costs) for block in weight.split(rows)])

    def gptq(self, weight: Tensor, scales: Tensor, hessian: Hessian) -> Quantized:
        """GPTQ (Frantar et al., 2022) in activation order, with static groups.

        The most active column is rounded first, and the rest make up for each error.
        """
        order, factor = hessian.order, hessian.factor
        errors = weight.T[order]  # each row turns from a column's weights into its errors
        steps = scales.T.float().contiguous().unbind()
        groups = (order // (len(order) // len(steps))).tolist()
        values = torch.empty_like(errors, dtype=torch.int8)
        for stop in range(len(order), 0, -_BLOCK):
            block = slice(max(stop - _BLOCK, 0), stop)
            shares = (factor[block.start :, block] / factor.diagonal()[block]).T
            wanted = errors[block].addmm(shares[:, stop - block.start :], errors[stop:])
            own, shares = errors[block], shares[:, : stop - block.start].triu(1)
            for column in reversed(range(len(own))):
                step, row = steps[groups[block.start + column]], wanted[column]
                self._round(row.addmv_(own.T, shares[column]).div_(step))
                own[column].addcmul_(row, step, value=-1)
            values[block] = wanted
        return Quantized(values[order.argsort()].T.contiguous(), scales)

    def refit_scales(self, weight: Tensor, quantized: Quantized, hessian: Tensor) -> Quantized:
        """With the integers fixed, move each group's scale in turn to its least-squares value."""
        scales, size = quantized.scales.clone(), weight.shape[1] // quantized.scales.shape[1]
        errors = weight - quantized.dequantized()
        for group in range(scales.shape[1]):
            own = slice(group * size, (group + 1) * size)
            values, before = quantized.values[:, own].float(), scales[:, group].float()
            gradient = ((errors @ hessian[own].T) * values).sum(1)
            curvature = ((values @ hessian[own, own]) * values).sum(1)
            after = self._storable(before + (gradient / curvature).where(curvature > 0, 0))
            errors[:, own] -= values * (after.float() - before)[:, None]
            scales[:, group] = after
        return Quantized(quantized.values, scales)

    def _search(self, weight: Tensor, costs: Tensor) -> Tensor:
        peaks = self._peaks(weight)
        groups, costs = weight.view(*peaks.shape, -1), costs.view(peaks.shape[1], -1)
        best, least = peaks, torch.full_like(peaks, torch.inf)
        for steps_to_peak in _SEARCHED_STEPS:
            scales = self._storable(peaks / steps_to_peak).float()
            steps = groups / scales[..., None]
            errors = self._round(steps.clone()).sub_(steps).square_().mul_(costs).sum(-1)
            errors *= scales.square()
            best, least = scales.where(errors < least, best), errors.minimum(least)
        return self._storable(best)

    def _peaks(self, weight: Tensor) -> Tensor:
        """Each group's largest size, in int4 with the sign that maps it to the longer range."""
        groups = weight.view(len(weight), self._format.num_groups(weight.shape[1]), -1)
        low, high = groups.amin(-1), groups.amax(-1)
        return (-low).where(-low > high, high if self._format.element == "int8" else -high)

    def _round(self, steps: Tensor) -> Tensor:
        return steps.round_().clamp_(self._least, self._most)

    def _storable(self, scales: Tensor) -> Tensor:
        sizes = scales.abs().clamp(min=smallest_scale(self._dtype))
        return sizes.copysign(scales).to(getattr(torch, self._dtype))
