"""Where the plans cannot run, ONNX Runtime runs the graphs that they were compiled from."""

from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

from shardwright.backends.tensorrt import graph, operands, signature
from shardwright.backends.tensorrt.signature import OUTPUT
from shardwright.kernels.linear import Bound
from shardwright.models.ops import DenseBlock

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FLOATS = (TensorProto.FLOAT, *_HALVES)


class OnnxRuntime:
    capturable = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._session = cache(_open_session)

    def bind(self, block: DenseBlock[Tensor]) -> Bound:
        block = signature.as_built(block, self._folder)
        session = self._session(self._folder / signature.PLANS / f"{signature.name(block)}.onnx")
        weights = {name: tensor.cpu() for name, tensor in operands.weights(block).items()}
        types = signature.weight_types(block)

        def run(x: Tensor, residual: Tensor | None) -> Tensor:
            given = operands.activations(block, x, residual) | weights
            binding, inputs = session.io_binding(), []  # the list keeps the copies alive
            for name, tensor in given.items():
                element, shape = types.get(name, ("float32", tensor.shape))
                if graph.TYPES[element] in _FLOATS:
                    element, tensor = "float32", tensor.float()
                inputs.append(tensor.cpu().contiguous())
                address = inputs[-1].data_ptr()
                binding.bind_input(name, "cpu", 0, graph.TYPES[element], tuple(shape), address)
            binding.bind_output(OUTPUT)
            session.run_with_iobinding(binding)
            return torch.from_numpy(binding.copy_outputs_to_cpu()[0]).to(x)

        return run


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
