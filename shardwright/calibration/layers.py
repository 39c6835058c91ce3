"""Quantizing the layers in order, each fitted to what the float model computes there.

Two residual streams go through the model: the float model's, and that of the matrices which are
already quantized. The last matrix of each sublayer is fitted to the float stream, and so makes up
for the errors of all before it, as in GPTAQ's asymmetric calibration (Li et al., 2025).
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardwright.calibration import smoothing
from shardwright.calibration.activation_cache import ActivationCache
from shardwright.calibration.forward import FloatWeights, Forward
from shardwright.calibration.layer_weights import LayerWeights
from shardwright.calibration.solving import DAMPINGS, Hessian, Quantizer
from shardwright.calibration.statistics import Magnitudes, Moments, importance
from shardwright.models.tensors import layer_part
from shardwright.quantization.quantized import QuantizedCheckpoint, Report
from shardwright.quantization.settings import METHODS
from shardwright.system.progress import Advance


class Calibrator:
    def __init__(
        self,
        result: QuantizedCheckpoint,
        windows: list[list[int]],
        device: str,
        spill: Path | None,
        advance: Advance,
    ) -> None:
        """`result` reads the files that are written here, so that a later attempt can catch up."""
        self._result, self._advance = result, advance
        self._spec = result.checkpoint.spec
        self._solver = METHODS[result.scheme.method].solver
        self._cache = partial(ActivationCache, len(windows) * len(windows[0]), spill)
        self._forward = Forward(result.checkpoint, torch.tensor(windows), torch.device(device))
        self._float_stream = self._cache(self._forward.embed())
        self._quantized_stream = self._cache() if self._solver == "smooth" else self._float_stream
        self._layer = 0

    @torch.inference_mode()
    def write_layer(self, path: Path, layer: int) -> Report:
        """Layers come in order. Those that are passed over must have their files already."""
        while self._layer < layer:
            self._run_layer(replaying=True)
        weights = self._run_layer(replaying=False)
        weights.write(path, self._spec.dtype)
        return weights.report

    def _run_layer(self, replaying: bool) -> LayerWeights:
        part, spec = layer_part(self._layer), self._spec.layers[self._layer]
        layer = LayerWeights(
            self._forward.parts[part], self._forward.load(part), self._result.scheme
        )
        targets, magnitudes = self._run_float(layer.weights)
        if replaying:
            layer.weights.clear()  # before the next copy is loaded
            layer.weights, layer.pending = self._forward.load(part, self._result), {}
        else:
            smoothing.smooth(spec, layer.weights, magnitudes, layer.pending)
        if self._solver == "smooth":  # int8 weights lose too little to need fitting
            for module in sorted(layer.pending):
                quantizer = Quantizer(layer.pending[module])
                layer.settle(module, quantizer.round_to_nearest(layer.matrix(module)))
        else:
            inputs = self._quantized_stream
            for index, target in enumerate(targets):
                self._quantized_stream = self._fit_sublayer(layer, index, inputs, target)
                if not spec.parallel_residual:
                    inputs = self._quantized_stream
        self._layer += 1
        self._advance(1)
        return layer

    def _run_float(
        self, weights: FloatWeights
    ) -> tuple[list[ActivationCache], dict[str, Magnitudes]]:
        """Advance the float stream. Returns each sublayer's target, and what each matrix reads.

        A target is the stream after the sublayer. A post-norm is not linear, so where there is
        one, the target is what goes into it.
        """
        spec = self._spec.layers[self._layer]
        targets = [self._cache() for _ in spec.sublayers]
        bound = [self._forward.sublayer(weights, self._layer, n) for n in range(len(targets))]
        magnitudes: dict[str, Magnitudes] = defaultdict(Magnitudes)
        outputs = self._cache() if spec.post_norms else targets[-1]
        for hidden in self._float_stream:
            stream = hidden
            for sublayer, hooked, cache in zip(spec.sublayers, bound, targets, strict=True):
                last = sublayer.body.output_linear
                inputs = hooked.inputs(hidden if spec.parallel_residual else stream, last)
                output = hooked.output(inputs[last])
                stream = hooked.finish(output, hooked.residual(stream))
                cache.append(target := output if spec.post_norms else stream)
                for module, x in inputs.items():
                    magnitudes[module].add(x, importance(target) if module == last else 1.0)
            if spec.post_norms:
                outputs.append(stream)
        self._float_stream = outputs
        return targets, magnitudes

    def _fit_sublayer(
        self, layer: LayerWeights, index: int, inputs: ActivationCache, targets: ActivationCache
    ) -> ActivationCache:
        """Quantize a sublayer's matrices in order, and return the quantized stream after it."""
        sublayer = self._spec.layers[self._layer].sublayers[index]
        bind = partial(self._forward.sublayer, layer.weights, self._layer, index)

        def inputs_of(module: str) -> Iterator[Tensor]:
            hooked = bind()
            return (hooked.inputs(x, module)[module] for x in inputs)

        for module in sublayer.body.input_linears:
            if module in layer.pending:
                moments = Moments()
                for x in inputs_of(module):
                    moments.add(x)
                self._quantize(layer, module, moments.take_hessian())

        last = sublayer.body.output_linear
        inner = self._cache(inputs_of(last))
        if last in layer.pending:
            moments, bias = Moments(), layer.weights.get(f"{last}.bias", 0)
            residuals = map(bind().residual, self._quantized_stream)
            for x, residual, target in zip(inner, residuals, targets, strict=True):
                wanted = target.float() if sublayer.post_norm else target.float() - residual
                moments.add(x, wanted - bias, importance(target))
            hessian = moments.take_hessian()
            error = moments.cross.addmm_(layer.matrix(last), hessian, alpha=-1)
            self._quantize(layer, last, hessian, error)

        hooked = bind()
        return self._cache(
            hooked.finish(hooked.output(x), hooked.residual(stream))
            for x, stream in zip(inner, self._quantized_stream, strict=True)
        )

    def _quantize(
        self, layer: LayerWeights, module: str, sums: Tensor, error: Tensor | None = None
    ) -> None:
        """`sums` is the sum over tokens of x x^T, and `error` that of (wanted - actual) x^T."""
        quantizer, weight = Quantizer(layer.pending[module]), layer.matrix(module)
        hessian = Hessian.of(sums) if error is None or error.isfinite().all() else None
        if hessian is None:
            rounded = quantizer.round_to_nearest(weight)
            layer.settle(module, rounded, "singular Hessian: rounded plainly")
            return
        # The least-squares weights for the wanted outputs.
        target = weight if error is None else hessian.solve(error).add_(weight)
        if self._solver == "gptq":
            scales = quantizer.search_scales(target, hessian.column_costs())
            rounded = quantizer.gptq(target, scales, hessian)
        else:
            rounded = quantizer.nearest(target, quantizer.search_scales(target, sums.diagonal()))
        remark = None
        if hessian.damping > DAMPINGS[0]:
            remark = f"singular Hessian: damped by {hessian.damping:.0%}"
        layer.settle(module, quantizer.refit_scales(target, rounded, sums), remark)
