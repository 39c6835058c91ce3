"""Quantizing one matrix, given what calibration has summed about its inputs."""

from torch import Tensor

from shardwright.calibration.solving import DAMPINGS, Hessian, Quantized, Quantizer
from shardwright.formats.weights import WeightFormat


def fit(
    weight: Tensor, format: WeightFormat, solver: str, sums: Tensor, error: Tensor | None = None
) -> tuple[Quantized, str | None]:
    """The matrix, and a remark if it was ill-conditioned.

    `sums` is the sum over tokens of x x^T, and `error` that of (wanted - actual) x^T.
    """
    quantizer = Quantizer(format)
    hessian = Hessian.of(sums) if error is None or error.isfinite().all() else None
    if hessian is None:
        return quantizer.round_to_nearest(weight), "singular Hessian: rounded plainly"
    # The least-squares weights for the wanted outputs.
    target = weight if error is None else hessian.solve(error).add_(weight)
    if solver == "gptq":
        scales = quantizer.search_scales(target, hessian.column_costs())
        rounded = quantizer.gptq(target, scales, hessian)
    else:
        rounded = quantizer.nearest(target, quantizer.search_scales(target, sums.diagonal()))
    remark = None
    if hessian.damping > DAMPINGS[0]:
        remark = f"singular Hessian: damped by {hessian.damping:.0%}"
    return quantizer.refit_scales(target, rounded, sums), remark
