"""From a recipe's `quantize` group to a scheme."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from shardwright.models.shards import stacked_with
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import model_tensors
from shardwright.quantization.scheme import CALIBRATED, Method, Scheme
from shardwright.system.errors import ShardwrightError


@dataclass(frozen=True)
class Settings:
    method: Method
    group_size: int | None = None
    ignore: Sequence[str] = ()
    head: bool = False
    calibration: str | None = None
    column: str | None = None
    window: int | None = None
    windows: int | None = None

    @property
    def calibrates(self) -> bool:
        return self.method in CALIBRATED

    def extent(self, spec: ModelSpec) -> tuple[int, int]:
        """The calibration windows, and the tokens of each. Wider matrices need more."""
        windows, window = (32, 512) if spec.hidden < 2048 else (128, 2048)
        return self.windows or windows, min(self.window or window, spec.context)


def choose_scheme(spec: ModelSpec, settings: Settings) -> Scheme:
    """What a sweep over methods sets for one of them is of no concern to the others."""
    if settings.method == "none":
        return spec.source_scheme or Scheme()
    if spec.source_scheme:
        raise ShardwrightError(
            f"This checkpoint is already quantized ({spec.source_scheme.format}), and rounding it "
            "again would lose more. Leave `quantize` at none, which keeps its values and scales."
        )
    if settings.calibrates and settings.calibration is None:
        raise ShardwrightError(
            f"quantize={settings.method} needs text like that which the model will see. For "
            "example: quantize.calibration=samples.txt (or .jsonl, .parquet), or "
            "quantize.calibration=hf://datasets/OWNER/NAME/FILE.parquet."
        )
    scheme = Scheme(settings.method, head=settings.head, floats=_left_out(spec, settings.ignore))
    if scheme.quantizes_activations:
        return scheme
    return replace(scheme, group_size=_group_size(spec, scheme, settings.group_size))


def _group_size(spec: ModelSpec, scheme: Scheme, asked: int | None) -> int | None:
    matrices = filter(scheme.applies_to, model_tensors(spec))
    common = math.gcd(*(tensor.shape(spec)[1] for tensor in matrices))
    if asked is None:
        return math.gcd(common, 128) if scheme.format == "int4" else None
    if common % asked:
        fitting = [str(size) for size in (16, 32, 64, 128, 256) if common % size == 0]
        raise ShardwrightError(
            f"quantize.group_size={asked} does not divide this model's widths. "
            f"Use a divisor of {common}, such as {', '.join(fitting) or common}."
        )
    return asked


def _left_out(spec: ModelSpec, patterns: Sequence[str]) -> tuple[str, ...]:
    matrices = [tensor for tensor in model_tensors(spec) if tensor.is_layer_matrix]
    stacks: set[tuple[str, str]] = set()
    for pattern in patterns:
        found = [t for t in matrices if fnmatchcase(f"{t.part}.{t.module}", pattern)]
        if not found:
            modules = ", ".join(tensor.module for tensor in matrices if tensor.layer == 0)
            raise ShardwrightError(
                f"quantize.ignore: '{pattern}' matches no matrix. Their names run from "
                f"layer-000.q to {matrices[-1].part}.down, with the modules {modules}. "
                'For example: quantize.ignore=\'["*.down","layer-000.*"]\'.'
            )
        stacks.update(map(stacked_with, found))
    return tuple(tensor.name for tensor in matrices if stacked_with(tensor) in stacks)
