"""Quantize whole matrices. Round-to-nearest finds only scales: each rank rounds its own slice."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from shardwright.engines import artifacts
from shardwright.engines.folder import TOKENIZER
from shardwright.models.scheme import Scheme
from shardwright.models.shards import part_file
from shardwright.models.spec import ModelSpec
from shardwright.models.tensors import TensorSpec, layer_part
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.planning import host
from shardwright.quantization.settings import Settings, choose_scheme, rounded_part
from shardwright.system import files, hardware, resources
from shardwright.tokenization.datasets import Dataset
from shardwright.tokenization.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from shardwright.quantization.quantized import Report


def survey(inputs: artifacts.Inputs, memory: int, device: str, recipe: dict[str, Any]) -> Survey:
    if not (settings := Settings(**recipe)).calibrates:
        return Survey()
    text = files.file_digest(_dataset(settings).path)
    return Survey(identity=[text, hardware.numerics(device), resources.cores()])


def run(context: Context, device: str, recipe: dict[str, Any]) -> dict[str, Any]:
    model, settings = artifacts.model(context.inputs), Settings(**recipe)
    scheme = choose_scheme(model.spec, settings, model.scheme)
    files.write_json(context.output / artifacts.SCHEME, scheme)
    rounded = rounded_part(scheme, model.scheme)
    formats = rounded.distinct_formats or scheme.distinct_formats
    metrics: dict[str, Any] = {
        "method": scheme.method,
        "group_size": formats[0].group_size if formats else None,
        "zero_points": any(format.zero_point for format in formats),
        "head": scheme.quantizes_head,
    }
    if settings.method == "none":
        return metrics
    if model.scheme:
        metrics["notes"] = _conversions(model.spec, model.scheme, rounded)
    if not (matrices := [tensor for tensor in model.spec.tensors() if rounded.format_of(tensor)]):
        return metrics
    reports: list[Report] = []
    if settings.calibrates:
        metrics["calibration_tokens"], reports = _calibrate(context, rounded, settings, device)
        matrices = [tensor for tensor in matrices if not tensor.is_layer_matrix]
    merged: Report = {"relative_errors": {}}
    for report in (*reports, *_round_to_nearest(context, rounded, matrices)):
        for kind, figures in report.items():
            merged.setdefault(kind, {}).update(figures)
    worst = max(merged["relative_errors"].values(), default=0.0)
    return metrics | {"worst_relative_error": worst, **merged}


def _conversions(spec: ModelSpec, source: Scheme, rounded: Scheme) -> list[str]:
    """What became of the matrices of a quantized source, as sentences."""
    modules: dict[str, list[str]] = defaultdict(list)
    for tensor in spec.tensors():
        before, after = source.format_of(tensor), rounded.format_of(tensor)
        if after:
            old = before.name if before else "float"
            modules[f"Converted {{}} from {old} to {after.name}."].append(tensor.module)
        elif before:
            modules[f"Kept {{}} in {before.name}, as the source has them."].append(tensor.module)
    return [sentence.format(", ".join(dict.fromkeys(own))) for sentence, own in modules.items()]


def _dataset(settings: Settings) -> Dataset:
    return Dataset.locate(str(settings.calibration), "quantize.calibration", settings.column)


def _round_to_nearest(
    context: Context, scheme: Scheme, matrices: list[TensorSpec]
) -> Iterable["Report"]:
    from shardwright.quantization.scales import write_scales

    checkpoint = artifacts.checkpoint(context.inputs, as_floats=True)
    advance = context.progress(sum(tensor.size for tensor in matrices))
    dequantizes = bool(artifacts.model(context.inputs).scheme)
    pace = host.scanning(context.memory, context.threads, dequantizes)
    write = partial(
        write_scales,
        checkpoint=checkpoint,
        scheme=scheme,
        block_values=pace.block_values,
        advance=advance,
    )
    writers = {
        part_file(part): partial(write, matrices=list(members))
        for part, members in groupby(matrices, lambda tensor: tensor.part)
    }
    return context.write_files(writers, pace.threads).values()


def _calibrate(
    context: Context, scheme: Scheme, settings: Settings, device: str
) -> tuple[int, list["Report"]]:
    model, device = artifacts.model(context.inputs), hardware.settle_device(device)
    folder = context.inputs["convert"].path / TOKENIZER
    count, length = settings.extent(model.spec)
    windows = _dataset(settings).spread_windows(
        load_tokenizer(folder, model.tokenizer), vocab=model.spec.vocab, count=count, length=length
    )

    from shardwright.calibration.layers import Calibrator
    from shardwright.planning.calibration import spills
    from shardwright.quantization.quantized import QuantizedCheckpoint

    checkpoint = artifacts.checkpoint(context.inputs, as_floats=True)
    result = QuantizedCheckpoint(checkpoint, scheme, context.output)
    found = replace(settings, windows=len(windows), window=len(windows[0]))
    layers = range(len(model.spec.layers))
    spill = context.scratch if spills(model.spec, found, device, context.memory) else None
    calibrator = Calibrator(result, windows, device, spill, context.progress(len(layers)))
    reports: list[Report] = []
    for layer in layers:  # one by one: none may start after another has failed
        write = partial(calibrator.write_layer, layer=layer)
        reports += context.write_files({part_file(layer_part(layer)): write}).values()
    return sum(map(len, windows)), reports
