"""TensorRT's runtime, played on a CPU, so that the code which drives it can be tested.

It holds its callers to the rules in NVIDIA's headers, and computes with ONNX Runtime on the
addresses that it is given. The builder is TensorRT-RTX's own. This shows nothing about the plans.
"""

import importlib.machinery
import sys
import types
from importlib import metadata

import onnx
import tensorrt_rtx
import torch

from shardwright.backends.tensorrt import library, stand_in
from shardwright.system import hardware

STREAM = 7
RTX_ONLY = ("ComputeCapability", "IRuntimeCache", "DynamicShapesKernelSpecializationStrategy")


def pretend_gpu(monkeypatch, name, capability):
    gpus = (hardware.Gpu(name, 80 << 30, capability, 1e12),)
    monkeypatch.setattr(hardware, "local_gpus", lambda: gpus)


def pretend_versions(monkeypatch, **versions):
    """None is a library that is not installed. `tensorrt` is TensorRT-RTX less what it adds."""
    real = metadata.distributions

    def distributions(**query):
        if (library := query.get("name", "").split("_cu")[0]) not in versions:
            return real(**query)
        return [types.SimpleNamespace(version=versions[library])] if versions[library] else []

    monkeypatch.setattr(metadata, "distributions", distributions)
    if versions.get("tensorrt"):
        pretend_module(monkeypatch, "tensorrt", without=RTX_ONLY)


def pretend_module(monkeypatch, name, without=(), **members):
    module = types.ModuleType(name)
    kept = {key: value for key, value in vars(tensorrt_rtx).items() if key not in without}
    vars(module).update(kept, __spec__=importlib.machinery.ModuleSpec(name, None), **members)
    monkeypatch.setitem(sys.modules, name, module)


def simulate(monkeypatch, name, engine):
    """Make the plans in the folder `engine` run. Returns the list that collects the contexts."""
    contexts, rtx = [], name == "tensorrt_rtx"

    class Runtime:
        def __init__(self, logger):
            assert isinstance(logger, tensorrt_rtx.ILogger)

        def deserialize_cuda_engine(self, plan):
            path = next(p for p in engine.glob("*/plans/*.plan") if p.read_bytes() == plan)
            return Engine(path.with_suffix(".onnx"), RtxConfig if rtx else Config, contexts)

    pretend_module(monkeypatch, name, without=() if rtx else RTX_ONLY, Runtime=Runtime)
    monkeypatch.setattr(library, "why_plans_cannot_run", lambda target, device: None)
    stream = types.SimpleNamespace(cuda_stream=STREAM)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "card")
    monkeypatch.setenv("XDG_CACHE_HOME", str(engine.parent / "user-cache"))
    return contexts


class Engine:
    def __init__(self, graph, config_type, contexts):
        self.name, self.session = graph.stem, stand_in._open_session(graph)
        self.inputs = {value.name: value.type.tensor_type for value in onnx.load(graph).graph.input}
        self.device_memory_size_v2 = 1000 * len(self.inputs)
        self.create_runtime_config, self._contexts = config_type, contexts

    def create_execution_context(self, config):
        assert config.strategy == tensorrt_rtx.ExecutionContextAllocationStrategy.USER_MANAGED
        self._contexts.append(context := Context(self, config))
        return context


class Config:
    __slots__ = ("strategy",)

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy


class RtxConfig(Config):
    __slots__ = ("cache", "dynamic_shapes_kernel_specialization_strategy")

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


class RuntimeCache:
    """A kernel is the number of tokens that it was compiled for."""

    def __init__(self):
        self.kernels, self.compiled = set(), set()

    def deserialize(self, blob):
        self.kernels = set(blob)
        return True

    def serialize(self):
        return bytes(sorted(self.kernels | self.compiled))


class Context:
    def __init__(self, engine, config):
        self.engine, self.config, self.profile = engine, config, None
        self.shapes, self.addresses, self.tokens = {}, {}, set()

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert stream_handle == STREAM
        assert not self.shapes
        self.profile = profile_index
        return profile_index in (0, 1)

    def set_device_memory(self, memory, size):
        assert size >= self.engine.device_memory_size_v2
        self.workspace = memory

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return name in self.engine.inputs

    def set_tensor_address(self, name, memory):
        self.addresses[name] = memory
        return name in (*self.engine.inputs, "y")

    def execute_async_v3(self, stream_handle):
        assert stream_handle == STREAM
        assert self.workspace
        binding, tokens = self.engine.session.io_binding(), self.shapes["x"][0]
        for name, kind in self.engine.inputs.items():
            stated = [axis.dim_value for axis in kind.shape.dim]
            shape = stated if all(stated) else self.shapes[name]
            binding.bind_input(name, "cpu", 0, kind.elem_type, shape, self.addresses[name])
        shape = tokens, self.engine.session.get_outputs()[0].shape[1]
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, shape, self.addresses["y"])
        self.engine.session.run_with_iobinding(binding)
        self.tokens.add(tokens)
        if isinstance(self.config, RtxConfig):
            self.config.cache.compiled |= {tokens} - self.config.cache.kernels
        return True
