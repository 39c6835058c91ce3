"""Executing plans on torch's own tensors and stream."""

from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch import Tensor

from shardwright.backends.tensorrt import library, operands, reports, signature
from shardwright.backends.tensorrt.cache import CacheFile
from shardwright.backends.tensorrt.signature import INPUT, OUTPUT
from shardwright.engines.manifest import Manifest
from shardwright.kernels.capture_sizes import graph_sizes
from shardwright.kernels.linear import Bound
from shardwright.models.ops import DenseBlock

_REMEDY = "Build the engine again on this machine, or use backend=torch."


class Plans:
    capturable = True

    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        trt = library.load(manifest.target)
        self._folder = folder
        self._runtime = trt.Runtime(reports.logger(trt))
        self._plans = {
            path.stem: _Plan(trt, self._runtime, path, manifest, device)
            for path in (folder / signature.PLANS).glob("*.plan")
        }
        # Blocks run one after another, so all of them share one workspace.
        size = max(plan.engine.device_memory_size_v2 for plan in self._plans.values())
        self._workspace = torch.empty(max(size, 1), dtype=torch.uint8, device=device)

    def bind(self, block: DenseBlock[Tensor]) -> Bound:
        block = signature.as_built(block, self._folder)
        plan, width = self._plans[signature.name(block)], signature.output_width(block)
        weights = operands.weights(block)

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            y = x.new_empty(len(x), width)
            activations = operands.activations(block, x, residual)
            plan.run(activations, {**weights, OUTPUT: y}, self._workspace)
            return y

        return run


class _Plan:
    """A CUDA graph relies on its context's shapes, so each captured size has its own context."""

    def __init__(
        self, trt: Any, runtime: Any, path: Path, manifest: Manifest, device: torch.device
    ) -> None:
        self._trt, self._name, plan = trt, path.name, path.read_bytes()
        self.engine = self._checked(runtime.deserialize_cuda_engine(plan), "load")
        self._decoded = graph_sizes(manifest.limits.max_batch_size)
        self._contexts: dict[tuple[int, int | None], tuple[Any, Any]] = {}
        rtx = library.of(manifest.target) is library.RTX
        self._kernels = _Kernels(trt, self.engine, plan, device) if rtx else None

    def run(
        self, activations: dict[str, Tensor], others: dict[str, Tensor], workspace: Tensor
    ) -> None:
        tokens, stream = len(activations[INPUT]), torch.cuda.current_stream().cuda_stream
        profile, captured = int(tokens > self._decoded[-1]), tokens in self._decoded
        key = profile, tokens if captured else None
        if new := key not in self._contexts:
            self._contexts[key] = self._context(profile, captured, stream, workspace)
        _, context = self._contexts[key]
        for name, tensor in activations.items():
            self._checked(context.set_input_shape(name, tuple(tensor.shape)), "shape")
        for name, tensor in (activations | others).items():
            self._checked(context.set_tensor_address(name, tensor.data_ptr()), "bind")
        self._checked(context.execute_async_v3(stream), "run")
        if new and self._kernels:
            self._kernels.keep()

    def _context(
        self, profile: int, captured: bool, stream: int, workspace: Tensor
    ) -> tuple[Any, Any]:
        """A config and its context, which does not keep it alive."""
        config = self.engine.create_runtime_config()
        ours = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy(ours)
        if self._kernels:
            self._kernels.attach(config, captured)
        context = self._checked(self.engine.create_execution_context(config), "prepare")
        self._checked(context.set_optimization_profile_async(profile, stream), "prepare")
        context.set_device_memory(workspace.data_ptr(), len(workspace))
        return config, context

    def _checked(self, result: Any, verb: str) -> Any:
        if result is None or result is False:
            raise reports.failure(f"{verb} {self._name}", _REMEDY)
        return result


class _Kernels:
    """TensorRT-RTX compiles a plan's kernels when it runs. Its runtime cache keeps them."""

    def __init__(self, trt: Any, engine: Any, plan: bytes, device: torch.device) -> None:
        key = [plan, torch.cuda.get_device_name(device)]
        self._entry = CacheFile.of(platformdirs.user_cache_path("shardwright"), "kernels", key)
        self._trt, self._owner, self._kept = trt, engine.create_runtime_config(), self._entry.read()
        self._cache = self._owner.create_runtime_cache()
        if self._kept:
            self._cache.deserialize(self._kept)  # stays empty if it refuses them, as it may

    def attach(self, config: Any, captured: bool) -> None:
        config.set_runtime_cache(self._cache)
        if captured:  # by default it swaps in better kernels later, which a graph would not see
            eager = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager

    def keep(self) -> None:
        memory = self._cache.serialize()
        if memory is not None and (kernels := bytes(memory)) != self._kept:
            self._kept = kernels
            self._entry.write(kernels)
