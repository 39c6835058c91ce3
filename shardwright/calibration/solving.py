"""Choosing a matrix's integers and scales so that its outputs, not its weights, stay close."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.checkpoints.loading import as_array
from shardwright.formats.dequantize import pack
from shardwright.formats.floats import Array, to_fp4
from shardwright.formats.weights import WeightFormat
from shardwright.quantization import rounding
from shardwright.quantization.rounding import RANGE, STEPS_TO_PEAK, smallest_scale

DAMPINGS = (0.01, 0.1, 1.0)  # of the Hessian's mean diagonal
_SEARCHED_STEPS = (7.0, 7.3, 7.6, 7.9, 8.2, 8.5, 8.8, 9.2, 9.7)  # steps from zero to a group's peak
# FP4 is solved in steps of one half, which makes its values the integers 0 to 4, 6, 8 and 12.
# Its peak is tried near both of the last two, as e4m3 has eight scales to an octave.
_FP4_STEPS = {"e4m3": (7.6, 8.3, 9.0, 9.8, 10.7, 11.4, 12.1, 12.9, 14.0), "e8m0": (6.0, 12.0)}
_FP4_STEPS_TO_PEAK = {"e4m3": 12.0, "e8m0": 9.3}
_MANTISSA_BITS = {"e4m3": 3, "e8m0": 0}
_BLOCK = 64
_SEARCHED_VALUES = {"cpu": 1 << 17, "cuda": 1 << 24}  # at a time


@dataclass(frozen=True)
class Quantized:
    values: Tensor
    """int8 [rows, columns]"""
    scales: Tensor
    """[rows, groups] in the model's dtype, or for FP4 in float32."""

    def dequantized(self) -> Tensor:
        groups = self.values.view(*self.scales.shape, -1)
        return (groups * self.scales.float()[..., None]).flatten(1)

    def stored(self, format: WeightFormat, rows: slice) -> tuple[Array, Array, float]:
        """Some rows as an engine holds them, and the global scale if the format has one."""
        values, scales = as_array(self.values[rows]), as_array(self.scales[rows])
        if format.element != "fp4":
            return pack(format, values), scales, 1.0
        global_scale = rounding.find_global_scale(2 * float(self.scales.max()))
        codes = to_fp4(values.astype("float32") / 2)
        stored = rounding.stored_scales(2 * scales, format, global_scale)
        return pack(format, codes), stored, global_scale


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
    """Chooses the values and the scales of an integer format or of FP4."""

    def __init__(self, format: WeightFormat) -> None:
        assert format.scale_dtype
        self._format, self._dtype = format, format.scale_dtype
        self._least, self._most = RANGE[format.element]
        self._steps_to_peak = _FP4_STEPS_TO_PEAK.get(self._dtype, STEPS_TO_PEAK[format.element])
        self._searched_steps = _FP4_STEPS.get(self._dtype, _SEARCHED_STEPS)

    def nearest(self, weight: Tensor, scales: Tensor) -> Quantized:
        steps = weight.view(*scales.shape, -1) / scales.float()[..., None]
        return Quantized(self._round(steps).flatten(1).to(torch.int8), scales)

    def round_to_nearest(self, weight: Tensor) -> Quantized:
        """With scales from each group's largest magnitude."""
        scales = self._storable(self._peaks(weight) / self._steps_to_peak)
        return self.nearest(weight, self._within_range(scales))

    def search_scales(self, weight: Tensor, costs: Tensor) -> Tensor:
        """For each group, the scale with the least error. `costs` weighs the columns."""
        rows = max(1, _SEARCHED_VALUES[weight.device.type] // weight.shape[1])
        return self._within_range(
            torch.cat([self._search(one, costs) for one in weight.split(rows)])
        )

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
        return Quantized(quantized.values, self._within_range(scales))

    def _search(self, weight: Tensor, costs: Tensor) -> Tensor:
        peaks = self._peaks(weight)
        groups, costs = weight.view(*peaks.shape, -1), costs.view(peaks.shape[1], -1)
        best, least = peaks, torch.full_like(peaks, torch.inf)
        for steps_to_peak in self._searched_steps:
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
        return (-low).where(-low > high, -high if self._format.element == "int4" else high)

    def _round(self, steps: Tensor) -> Tensor:
        """In place."""
        if self._format.element != "fp4":
            return steps.round_().clamp_(self._least, self._most)
        # The spacing is 1, from 4 on 2, and from 8 on 4: half the power of two below a value.
        spacing = steps.abs().clamp_(2, 8).view(torch.int32).bitwise_and_(0x7F800000)
        spacing = spacing.view(torch.float32).mul_(0.5)
        return steps.div_(spacing).round_().mul_(spacing).clamp_(2 * self._least, 2 * self._most)

    def _storable(self, scales: Tensor) -> Tensor:
        least = smallest_scale(self._dtype)
        if self._format.element == "fp4":  # with any exponent, until `_within_range`
            last_bit = 1 << (23 - _MANTISSA_BITS[self._dtype])
            bits = scales.clamp(min=least).view(torch.int32) + last_bit // 2
            return bits.bitwise_and_(-last_bit).view(torch.float32)
        return scales.abs().clamp(min=least).copysign(scales).to(getattr(torch, self._dtype))

    def _within_range(self, scales: Tensor) -> Tensor:
        """A whole matrix's scales, as far as e4m3 reaches below the largest."""
        if not self._format.has_global_scale:
            return scales
        global_scale = rounding.find_global_scale(float(scales.max()))
        relative = (scales / global_scale).clamp_(min=rounding.SMALLEST_E4M3)
        return relative.to(torch.float8_e4m3fn).float().mul_(global_scale)
