"""From a recipe's `quantize` group to the format of each matrix."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal

from shardwright.formats import weights
from shardwright.formats.dtypes import Dtype
from shardwright.formats.weights import Element, WeightFormat
from shardwright.models.scheme import Scheme
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import TensorSpec
from shardwright.system.errors import ShardwrightError

_CALIBRATION_TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class Method:
    """What a choice of `quantize` stores, and how it finds the values."""

    element: Element
    activations: Literal["int8", "fp8"] | None = None
    max_group_size: int | None = None
    """The default group is the largest divisor of this that fits. None is a whole row."""
    solver: Literal["rtn", "smooth", "search", "gptq"] = "rtn"
    """Round-to-nearest; the same after smoothing; a search of scales; or GPTQ's error feedback."""
    fixed: Callable[[Dtype], WeightFormat] | None = None
    """A published format, whose groups are no choice. Without text it is rounded to nearest."""


METHODS = {
    "int8": Method("int8"),
    "int4": Method("int4", max_group_size=128),
    "fp8": Method("fp8", activations="fp8"),
    "smoothquant": Method("int8", activations="int8", solver="smooth"),
    "awq": Method("int4", max_group_size=128, solver="search"),
    "gptq": Method("int4", max_group_size=128, solver="gptq"),
    "fp8-block": Method("fp8", fixed=partial(weights.fp8, block=(128, 128))),
    "nvfp4": Method("fp4", solver="gptq", fixed=weights.nvfp4),
    "mxfp4": Method("fp4", solver="gptq", fixed=weights.mxfp4),
}


@dataclass(frozen=True)
class Settings:
    method: str
    group_size: int | None = None
    ignore: Sequence[str] = ()
    head: bool = False
    calibration: str | None = None
    column: str | None = None
    window: int | None = None
    windows: int | None = None

    @property
    def calibrates(self) -> bool:
        if self.method == "none" or (method := METHODS[self.method]).solver == "rtn":
            return False
        return method.fixed is None or self.calibration is not None

    @property
    def uses_hessians(self) -> bool:
        return self.calibrates and METHODS[self.method].solver != "smooth"

    def extent(self, spec: ModelSpec) -> tuple[int, int]:
        """The calibration windows, and the tokens of each. Wider matrices need more."""
        windows, window = (32, 512) if spec.hidden < 2048 else (128, 2048)
        return self.windows or windows, min(self.window or window, spec.context)


def windows_at_once(length: int, device: str) -> int:
    """It does not depend on the memory budget, because it decides the last bits of the sums."""
    return max(1, _CALIBRATION_TOKENS_AT_ONCE[device] // length)


def choose_scheme(spec: ModelSpec, settings: Settings, source: Scheme | None = None) -> Scheme:
    """`source` is the checkpoint's own, if it is already quantized.

    A method ignores the settings that it has no use for, so that one sweep can cover them all.
    """
    if settings.method == "none":
        return source or Scheme()
    if settings.calibrates and settings.calibration is None:
        raise ShardwrightError(
            f"quantize={settings.method} needs text like that which the model will see. For "
            "example: quantize.calibration=samples.txt (or .jsonl, .parquet), or "
            "quantize.calibration=hf://datasets/OWNER/NAME/FILE.parquet."
        )
    method, tensors = METHODS[settings.method], spec.tensors()
    matrices = _not_ignored([t for t in tensors if t.is_layer_matrix], settings.ignore)
    if settings.head:
        matrices += [tensor for tensor in tensors if tensor.role == "head"]
    stored = source.formats if source else {}
    matrices = [t for t in matrices if not _stays(stored.get(t.stored_name), method, settings)]
    if source and not matrices:
        return source
    format = _format(matrices, method, settings, spec.dtype)
    return Scheme(settings.method, stored | {tensor.stored_name: format for tensor in matrices})


def rounded_part(scheme: Scheme, source: Scheme | None) -> Scheme:
    """The matrices that the quantize stage rounds. The others are as the source has them."""
    stored = source.formats if source else {}
    formats = {name: one for name, one in scheme.formats.items() if stored.get(name) != one}
    return Scheme(scheme.method, formats)


def _stays(stored: WeightFormat | None, method: Method, settings: Settings) -> bool:
    """Rounding again would only lose more, if a matrix has fewer bits or the format already."""
    if stored is None:
        return False
    plain = WeightFormat(method.element, activations=method.activations)
    wanted = method.fixed(stored.compute_dtype) if method.fixed else plain
    takes_groups = not (method.fixed or method.activations)
    regrouped = takes_groups and settings.group_size not in (None, stored.group_size)
    same = (stored.name, stored.activations) == (wanted.name, wanted.activations)
    return stored.bits < wanted.bits or (same and not regrouped and not stored.act_order)


def _format(
    matrices: Sequence[TensorSpec], method: Method, settings: Settings, dtype: Dtype
) -> WeightFormat:
    if method.fixed is None:
        size = None if method.activations else _group_size(matrices, method, settings)
        return WeightFormat(method.element, size, dtype, activations=method.activations)
    format = method.fixed(dtype)
    for tensor in matrices:
        if format.element == "fp4" and tensor.shape[1] % (format.group_size or 1):
            raise ShardwrightError(
                f"{format.name} has groups of {format.group_size}, which do not divide the "
                f"{tensor.shape[1]} columns of {tensor.name}. Use int4, or leave it out with "
                f"quantize.ignore='[\"*.{tensor.module}\"]'."
            )
    return format


def _group_size(matrices: Sequence[TensorSpec], method: Method, settings: Settings) -> int | None:
    common, asked = math.gcd(*(tensor.shape[1] for tensor in matrices)), settings.group_size
    if asked is None:
        return method.max_group_size and math.gcd(common, method.max_group_size)
    if common % asked:
        fitting = [str(size) for size in (16, 32, 64, 128, 256) if common % size == 0]
        raise ShardwrightError(
            f"quantize.group_size={asked} does not divide this model's widths. "
            f"Use a divisor of {common}, such as {', '.join(fitting) or common}."
        )
    return asked


def _not_ignored(matrices: list[TensorSpec], patterns: Sequence[str]) -> list[TensorSpec]:
    """Ignoring a matrix also ignores those that are fused with it."""
    ignored: set[str] = set()
    for pattern in patterns:
        found = [t for t in matrices if fnmatchcase(f"{t.part}.{t.module}", pattern)]
        if not found:
            first, last = matrices[0], matrices[-1]
            modules = ", ".join(dict.fromkeys(tensor.module for tensor in matrices))
            raise ShardwrightError(
                f"quantize.ignore: '{pattern}' matches no matrix. Their names run from "
                f"{first.part}.{first.module} to {last.part}.{last.module}, with the modules "
                f'{modules}. For example: quantize.ignore=\'["*.down","layer-000.*"]\'.'
            )
        ignored.update(tensor.stored_name for tensor in found)
    return [tensor for tensor in matrices if tensor.stored_name not in ignored]
