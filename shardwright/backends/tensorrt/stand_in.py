"""Where the plans cannot run, ONNX Runtime runs the graphs that they were compiled from."""

from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from shardwright.backends.tensorrt import graph, signature
from shardwright.backends.tensorrt.plans import signed_nibbles
from shardwright.backends.tensorrt.signature import INPUT, OUTPUT, RESIDUAL
from shardwright.kernels.linear import Bound
from shardwright.models.blocks import Block

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class OnnxRuntime:
    capturable = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._session = cache(_open_session)

    def bind(self, block: Block[Tensor]) -> Bound:
        session = self._session(self._folder / signature.PLANS / f"{signature.name(block)}.onnx")
        weights = {
            name: signed_nibbles(value.cpu()) for name, value in signature.weights(block).items()
        }

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            given = {INPUT: x, RESIDUAL: residual, **weights}
            inputs = {
                name: _widened(tensor) for name, tensor in given.items() if tensor is not None
            }
            binding = session.io_binding()
            for name, tensor in inputs.items():
                element, shape = (
                    graph.TYPES[signature.dtype_name(tensor)],
                    signature.logical_shape(tensor),
                )
                binding.bind_input(name, "cpu", 0, element, shape, tensor.data_ptr())
            binding.bind_output(OUTPUT)
            session.run_with_iobinding(binding)
            return torch.from_numpy(binding.copy_outputs_to_cpu()[0]).to(x)

        return run


def _widened(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.element_size() == 2 else tensor).cpu().contiguous()


def _open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False  # each block's arena would keep its widened matrices
    # Its fusions would round differently from the graph as it is written.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = _in_float32(onnx.load_from_string(path.read_bytes()))
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _in_float32(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime lacks 16-bit matmuls on a CPU, so each mention of such a type is replaced."""
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type in _HALVES:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in model.graph.node:
        if node.op_type == "Cast":  # each is between two floats, and would now only copy
            node.op_type = "Identity"
            node.ClearField("attribute")
    for constant in model.graph.initializer:
        if constant.data_type in _HALVES:
            constant.CopyFrom(
                numpy_helper.from_array(
                    numpy_helper.to_array(constant).astype("float32"), constant.name
                )
            )
    return model
