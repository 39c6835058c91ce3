"""Quantizing the layers in order, each fitted to what the float model computes there.

Two residual streams go through the model: the float model's, and that of the matrices which are
already quantized. The last matrix of each sublayer is fitted to the float stream, and so makes up
for the errors of all before it, as in GPTAQ's asymmetric calibration (Li et al., 2025).
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor

from shardwright.calibration import smoothing
from shardwright.calibration.activation_cache import ActivationCache
from shardwright.calibration.expert_weights import QuantizedExperts
from shardwright.calibration.experts import ExpertFitter, run_experts
from shardwright.calibration.fitting import fit
from shardwright.calibration.forward import FloatWeights, Forward, HookedSublayer
from shardwright.calibration.layer_weights import LayerWeights
from shardwright.calibration.routes import Routes
from shardwright.calibration.solving import Quantizer
from shardwright.calibration.statistics import Magnitudes, Moments, importance
from shardwright.checkpoints import safetensors
from shardwright.models.experts import EXPERT_UP
from shardwright.models.layer import LayerSpec
from shardwright.models.parallel import UNSPLIT
from shardwright.models.tensors import layer_part
from shardwright.quantization.quantized import QuantizedCheckpoint, Report
from shardwright.quantization.settings import METHODS
from shardwright.system.progress import Advance

_FEED_FORWARD = 1  # its place among a layer's sublayers


@dataclass
class FloatPass:
    """What the float model does in one layer."""

    targets: list[ActivationCache] = field(default_factory=list)
    """The stream after each sublayer. Where `_targets_outputs`, the body's output instead."""
    magnitudes: dict[str, Magnitudes] = field(default_factory=lambda: defaultdict(Magnitudes))
    """Of each matrix's input."""
    routes: Routes | None = None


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
        self._result, self._advance, self._spill = result, advance, spill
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
            self._replay_layer()
        shards, scheme = self._forward.parts[self._part], self._result.scheme
        dense = LayerWeights(shards, self._forward.load(self._part), scheme)
        with QuantizedExperts(shards, scheme, path.parent) as experts:
            float_pass = self._run_float(dense.weights)
            column_factors = self._smooth(dense, experts, float_pass)
            if self._solver == "smooth":  # int8 weights lose too little to need fitting
                for module in sorted(dense.pending):
                    quantizer = Quantizer(dense.pending[module])
                    dense.settle(module, quantizer.round_to_nearest(dense.matrix(module)))
                if float_pass.routes and experts.formats:
                    self._fit_experts(dense, experts, float_pass, float_pass.routes, column_factors)
            else:
                self._fit_layer(dense, experts, float_pass, column_factors)
            safetensors.write(path, [*dense.streams(), *experts.streams()])
        self._finish_layer()
        return {kind: dense.report[kind] | more for kind, more in experts.report().items()}

    @property
    def _part(self) -> str:
        return layer_part(self._layer)

    @property
    def _layer_spec(self) -> LayerSpec:
        return self._spec.layers[self._layer]

    @property
    def _targets_outputs(self) -> bool:
        """Whether the stream is not simply the residual plus a multiple of the body's output."""
        return self._layer_spec.post_norms or self._layer_spec.output_scale

    def _finish_layer(self) -> None:
        self._layer += 1
        self._advance(1)

    def _replay_layer(self) -> None:
        """Advance both streams through a layer that an earlier attempt has written."""
        self._run_float(self._forward.load(self._part))
        if self._solver != "smooth":
            weights = self._forward.load(self._part, self._result)
            inputs = self._quantized_stream
            for index in range(len(self._layer_spec.sublayers)):
                hooked = self._forward.sublayer(weights, self._layer, index)
                sums = None
                if hooked.experts:
                    sums = self._run_experts(hooked, self._route(hooked, inputs), self._result)
                self._quantized_stream = self._run_quantized(hooked, inputs, sums)
                if not self._layer_spec.parallel_residual:
                    inputs = self._quantized_stream
        self._finish_layer()

    def _run_float(self, weights: FloatWeights) -> FloatPass:
        """Advance the float stream."""
        found, inputs = FloatPass(), self._float_stream
        for index, sublayer in enumerate(self._layer_spec.sublayers):
            hooked, sums = self._forward.sublayer(weights, self._layer, index), None
            if hooked.experts:
                found.routes = self._route(hooked, inputs)
                sums = self._run_experts(hooked, found.routes)
            stream = self._cache()
            found.targets.append(self._cache() if self._targets_outputs else stream)
            for x, before, routed in zip(inputs, self._float_stream, _chunks(sums), strict=False):
                output, read = hooked.run(x, routed)
                stream.append(target := hooked.finish(output, hooked.residual(before)))
                if self._targets_outputs:
                    found.targets[-1].append(target := output)
                for module, values in read.items():
                    is_last = module == sublayer.body.output_linear
                    found.magnitudes[module].add(values, importance(target) if is_last else 1.0)
            self._float_stream = stream
            if not self._layer_spec.parallel_residual:
                inputs = stream
        return found

    def _smooth(
        self, dense: LayerWeights, experts: QuantizedExperts, float_pass: FloatPass
    ) -> Tensor | None:
        """Returns the factors that the experts' columns still need."""
        sample = f"{EXPERT_UP}.weight"
        if experts.formats:
            dense.weights[sample] = self._forward.sample_experts(self._part)
        formats = dense.pending | experts.formats
        factors = smoothing.smooth(
            self._layer_spec, dense.weights, float_pass.magnitudes, formats, dense.parameters
        )
        dense.weights.pop(sample, None)
        for module in dense.parameters & factors.keys():
            dense.keep_scaled(module)
        return factors.get(EXPERT_UP)

    def _fit_layer(
        self,
        dense: LayerWeights,
        experts: QuantizedExperts,
        float_pass: FloatPass,
        column_factors: Tensor | None,
    ) -> None:
        """Quantize the matrices in order, and advance the quantized stream."""
        inputs = self._quantized_stream
        for index, targets in enumerate(float_pass.targets):
            self._fit_inner_matrices(dense, index, inputs)
            hooked = self._forward.sublayer(dense.weights, self._layer, index)
            if hooked.experts:
                routes = self._route(hooked, inputs)
                sums = self._fit_experts(dense, experts, float_pass, routes, column_factors)
                del routes  # before the next stream is allocated
                self._quantized_stream = self._run_quantized(hooked, inputs, sums)
            else:
                self._quantized_stream = self._fit_last_matrix(dense, index, inputs, targets)
            if not self._layer_spec.parallel_residual:
                inputs = self._quantized_stream

    def _fit_inner_matrices(self, dense: LayerWeights, index: int, inputs: ActivationCache) -> None:
        """All of a sublayer's but its last and its experts, each to what it reads by then."""
        body = self._layer_spec.sublayers[index].body
        modules = (one.fused or one.name for one in body.modules(self._spec.hidden, UNSPLIT))
        for module in dict.fromkeys(modules):
            if module in dense.pending and module != body.output_linear:
                moments = Moments()
                for x in self._inputs_of(module, dense, index, inputs):
                    moments.add(x)
                self._settle(dense, module, moments.take_hessian())

    def _fit_last_matrix(
        self, dense: LayerWeights, index: int, inputs: ActivationCache, targets: ActivationCache
    ) -> ActivationCache:
        """Returns the quantized stream after the sublayer."""
        last = self._layer_spec.sublayers[index].body.output_linear
        bind = partial(self._forward.sublayer, dense.weights, self._layer, index)
        inner = self._cache(self._inputs_of(last, dense, index, inputs))
        if last in dense.pending:
            moments, bias = Moments(), dense.weights.get(f"{last}.bias", 0)
            residuals = map(bind().residual, self._quantized_stream)
            for x, residual, target in zip(inner, residuals, targets, strict=True):
                wanted = target.float()
                if not self._targets_outputs:
                    wanted = (wanted - residual) / self._layer_spec.branch_scale
                moments.add(x, wanted - bias, importance(target))
            hessian = moments.take_hessian()
            error = moments.cross.addmm_(dense.matrix(last), hessian, alpha=-1)
            self._settle(dense, last, hessian, error)
        hooked = bind()
        return self._cache(
            hooked.finish(hooked.output(x), hooked.residual(stream))
            for x, stream in zip(inner, self._quantized_stream, strict=True)
        )

    def _fit_experts(
        self,
        dense: LayerWeights,
        experts: QuantizedExperts,
        float_pass: FloatPass,
        routes: Routes,
        column_factors: Tensor | None,
    ) -> ActivationCache | None:
        """Returns the quantized experts' weighted sums, if the solver runs a quantized stream."""
        op = self._forward.sublayer(dense.weights, self._layer, _FEED_FORWARD).experts
        assert op
        assert float_pass.routes
        assert self._layer_spec.experts
        fitter = ExpertFitter(
            spec=self._layer_spec.experts,
            op=op,
            solver=self._solver,
            result=experts,
            routes=routes,
            float_inputs=float_pass.routes.inputs,
            importance=torch.cat(list(map(importance, float_pass.targets[_FEED_FORWARD]))),
            column_factors=column_factors,
            cache=partial(ActivationCache, spill=self._spill),
        )
        sums = None if self._solver == "smooth" else self._zeros()
        for expert in range(op.count):
            fitter.quantize(expert, self._forward.load_expert(self._part, expert), sums)
        return sums

    def _inputs_of(
        self, module: str, dense: LayerWeights, index: int, inputs: ActivationCache
    ) -> Iterator[Tensor]:
        hooked = self._forward.sublayer(dense.weights, self._layer, index)
        return (hooked.inputs(x, module)[module] for x in inputs)

    def _settle(
        self, dense: LayerWeights, module: str, sums: Tensor, error: Tensor | None = None
    ) -> None:
        format = dense.pending[module]
        dense.settle(module, *fit(dense.matrix(module), format, self._solver, sums, error))

    def _route(self, hooked: HookedSublayer, inputs: ActivationCache) -> Routes:
        return Routes(hooked, inputs, self._cache())

    def _run_experts(
        self, hooked: HookedSublayer, routes: Routes, finished: QuantizedCheckpoint | None = None
    ) -> ActivationCache:
        assert hooked.experts
        load = partial(self._forward.load_expert, self._part, finished=finished)
        run_experts(hooked.experts, load, routes, sums := self._zeros())
        return sums

    def _run_quantized(
        self, hooked: HookedSublayer, inputs: ActivationCache, sums: ActivationCache | None
    ) -> ActivationCache:
        """The quantized stream after a sublayer whose weights are all settled."""
        chunks = zip(inputs, self._quantized_stream, _chunks(sums), strict=False)
        return self._cache(
            hooked.finish(hooked.run(x, routed)[0], hooked.residual(stream))
            for x, stream, routed in chunks
        )

    def _zeros(self) -> ActivationCache:
        """A float32 row for each token, to sum into."""
        return self._cache(torch.zeros_like(x, dtype=torch.float32) for x in self._float_stream)


def _chunks(sums: ActivationCache | None) -> Iterable[Tensor | None]:
    return repeat(None) if sums is None else sums
