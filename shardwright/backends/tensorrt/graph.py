"""A dense block as an ONNX graph. It is made from shapes alone: the weights are inputs."""

from typing import Any

import onnx
from onnx import TensorProto, helper

from shardwright.backends.tensorrt import signature
from shardwright.backends.tensorrt.signature import INPUT, OUTPUT, RESIDUAL
from shardwright.kernels.operands import Activation, Linear, Norm
from shardwright.models.ops import DenseBlock
from shardwright.models.shards import Shard

TYPES = {
    "float32": TensorProto.FLOAT,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "fp8": TensorProto.FLOAT8E4M3FN,
    "int8": TensorProto.INT8,
    "int4": TensorProto.INT4,
}

_OPSET, _IR_VERSION = 21, 10
# What a token's peak becomes, as in kernels.linear, which needs torch. Then a power of two that
# brings it under 1, so that a sum in float16 stays finite.
_EIGHT_BITS = {"int8": (127.50002, 2.0**-7), "fp8": (448.0, 2.0**-9)}


def export(block: DenseBlock[Shard], dtype: str) -> onnx.ModelProto:
    graph, value = _Graph(TYPES[dtype]), INPUT
    for number, linear in enumerate(block.linears.values()):
        value = graph.linear(value, linear, number)
    if block.residual:
        value = graph.op("Add", value, RESIDUAL)
    graph.nodes.append(helper.make_node("Identity", [value], [OUTPUT]))

    def tokens(name: str, width: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TYPES[dtype], ["tokens", width])

    width = signature.output_width(block)
    first, *_ = block.linears.values()
    inputs = [tokens(INPUT, first.gemm.columns)]
    if block.residual:
        inputs.append(tokens(RESIDUAL, width))
    inputs += [
        helper.make_tensor_value_info(name, TYPES[element], shape)
        for name, (element, shape) in signature.weight_types(block).items()
    ]
    body = helper.make_graph(
        graph.nodes, block.name, inputs, [tokens(OUTPUT, width)], graph.constants
    )
    return helper.make_model(
        body, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION
    )


class _Graph:
    """Matmuls run in the model's type, and norms and activations in float32."""

    def __init__(self, element: int) -> None:
        self.element = element
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def linear(self, x: str, linear: Linear[Shard], number: int) -> str:
        if linear.norm:
            x = self._norm(x, linear.norm, number)
        if linear.format.activations:
            y = self._eight_bit_product(x, linear, number)
        else:
            y = self._product(x, self._weight(linear, number))
        if linear.bias is not None:
            y = self.op("Add", y, f"bias{number}")
        if linear.activation is None:
            return y
        y = self._widen(y)
        if not linear.gated:
            return self._narrow(self._activate(y, linear.activation))
        half, axis = linear.weight.shape[0] // 2, self._integers(1)
        gate, up = (
            self.op("Slice", y, self._integers(at), self._integers(at + half), axis)
            for at in (0, half)
        )
        return self._narrow(self.op("Mul", self._activate(gate, linear.activation), up))

    def _product(self, x: str, weight: str) -> str:
        """TensorRT folds these casts into the matmul, and takes them to mean a float32 sum."""
        return self._narrow(self.op("Gemm", self._widen(x), self._widen(weight), transB=1))

    def _weight(self, linear: Linear[Shard], number: int) -> str:
        """The matrix in the model's type.

        DequantizeLinear only widens it. TensorRT takes no zero point there, no negative scale, and
        a scale for each row only if the weights are constants.
        """
        weight, scale = f"weight{number}", f"scale{number}"
        if linear.scale is None:
            return weight
        rows, columns, groups = linear.gemm.rows, linear.gemm.columns, linear.scale.shape[1]
        grouped = self._integers(rows, groups, -1)
        values = self.op("Reshape", self._dequantize(weight, 1), grouped)
        if linear.zero is not None:
            values = self.op("Sub", values, self.op("Reshape", f"zero{number}", grouped))
        values = self.op("Mul", values, self.op("Reshape", scale, grouped))
        return self.op("Reshape", values, self._integers(rows, columns))

    def _eight_bit_product(self, x: str, linear: Linear[Shard], number: int) -> str:
        """Each token is rounded like the weights, and both sides' scales multiply the product.

        That leaves TensorRT one constant scale a side, which is its pattern for an 8-bit matmul.
        """
        reach, unit = _EIGHT_BITS[linear.format.element]
        x = self._widen(x)
        peaks = self.op("ReduceMax", self.op("Abs", x), self._integers(1))
        peaks = self.op("Max", peaks, self._number(1e-12))
        scales = self.op("Div", peaks, self._number(reach * unit))
        rounded = self.op(
            "QuantizeLinear",
            self.op("Div", x, scales),
            self._number(unit),
            output_dtype=TYPES[linear.format.element],
        )
        x, weight = self._dequantize(rounded, unit), self._dequantize(f"weight{number}", unit)
        rows = self.op("Reshape", self._widen(f"scale{number}"), self._integers(1, -1))
        y = self.op("Mul", self._widen(self.op("Gemm", x, weight, transB=1)), scales)
        return self._narrow(self.op("Mul", y, self.op("Div", rows, self._number(unit))))

    def _dequantize(self, values: str, unit: float) -> str:
        return self.op("DequantizeLinear", values, self._constant(self.element, [], [unit]))

    def _norm(self, x: str, norm: Norm[Shard], number: int) -> str:
        x, axis = self._widen(x), self._integers(1)
        if norm.bias:
            x = self.op("Sub", x, self.op("ReduceMean", x, axis))
        variance = self.op("ReduceMean", self.op("Mul", x, x), axis)
        x = self.op("Div", x, self.op("Sqrt", self.op("Add", variance, self._number(norm.eps))))
        weight = self._widen(f"norm_weight{number}")
        if norm.unit_offset:
            weight = self.op("Add", weight, self._number(1.0))
        x = self.op("Mul", x, weight)
        if norm.bias:
            x = self.op("Add", x, self._widen(f"norm_bias{number}"))
        return self._narrow(x)

    def _activate(self, x: str, activation: Activation) -> str:
        match activation:
            case "silu":
                return self.op("Mul", x, self.op("Sigmoid", x))
            case "relu":
                return self.op("Relu", x)
            case "gelu" | "gelu_tanh":
                return self.op(
                    "Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none"
                )

    def _widen(self, x: str) -> str:
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def _narrow(self, x: str) -> str:
        return self.op("Cast", x, to=self.element)

    def _number(self, value: float) -> str:
        return self._constant(TensorProto.FLOAT, [], [value])

    def _integers(self, *values: int) -> str:
        return self._constant(TensorProto.INT64, [len(values)], list(values))

    def _constant(self, element: int, shape: list[int], values: list[Any]) -> str:
        self.constants.append(
            helper.make_tensor(f"constant_{len(self.constants)}", element, shape, values)
        )
        return self.constants[-1].name
