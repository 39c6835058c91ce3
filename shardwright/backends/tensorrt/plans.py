"""Executing plans on torch's own tensors and stream."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.backends.tensorrt import library, signature
from shardwright.backends.tensorrt.signature import INPUT, OUTPUT, RESIDUAL
from shardwright.engines import Target
from shardwright.kernels.linear import Bound
from shardwright.models.blocks import Block
from shardwright.pipelines.system.errors import ShardwrightError


def signed_nibbles(weight: Tensor) -> Tensor:
    """Our int4 is stored as q + 8, and ONNX's as two's complement."""
    return weight ^ 0x88 if weight.dtype == torch.uint8 else weight


class Plans:
    capturable = True

    def __init__(self, folder: Path, target: Target, device: torch.device) -> None:
        trt = library.load(target)
        self._folder, self._logger = folder, trt.Logger(trt.Logger.WARNING)
        self._runtime = trt.Runtime(self._logger)
        self._engines = {
            path.stem: self._deserialize(path) for path in (folder / signature.PLANS).glob("*.plan")
        }
        # Blocks run one after another, so all of them share one workspace.
        size = max(engine.device_memory_size_v2 for engine in self._engines.values())
        self._workspace = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
        self._strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._contexts: dict[tuple[str, int], Any] = {}

    def bind(self, block: Block[Tensor]) -> Bound:
        name, width = signature.stem(self._folder, block).name, signature.output_width(block)
        weights = {key: signed_nibbles(value) for key, value in signature.weights(block).items()}

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            context, y = self._context(name, len(x)), x.new_empty(len(x), width)
            activations = {INPUT: x} if residual is None else {INPUT: x, RESIDUAL: residual}
            for key, tensor in activations.items():
                context.set_input_shape(key, tuple(tensor.shape))
            for key, tensor in {**activations, **weights, OUTPUT: y}.items():
                context.set_tensor_address(key, tensor.data_ptr())
            if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
                raise ShardwrightError(f"TensorRT could not run the plan {name}.")
            return y

        return run

    def _context(self, name: str, tokens: int) -> Any:
        """A graph keeps its context's shapes, so each captured size has a context of its own."""
        engine = self._engines[name]
        decodes = tokens <= engine.get_tensor_profile_shape(INPUT, 0)[2][0]
        key = (
            name,
            tokens
            if decodes and torch.cuda.current_stream() != torch.cuda.default_stream()
            else -decodes,
        )
        if key not in self._contexts:
            context = self._contexts[key] = engine.create_execution_context(self._strategy)
            context.set_optimization_profile_async(
                int(not decodes), torch.cuda.current_stream().cuda_stream
            )
            context.set_device_memory(self._workspace.data_ptr(), len(self._workspace))
        return self._contexts[key]

    def _deserialize(self, path: Path) -> Any:
        if (engine := self._runtime.deserialize_cuda_engine(path.read_bytes())) is None:
            raise ShardwrightError(
                f"TensorRT cannot load {path} on this GPU. Build the engine here."
            )
        return engine
