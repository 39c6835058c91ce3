"""Compiling a graph to a plan, with either library."""

import contextlib
import logging
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.backends.tensorrt import library, reports
from shardwright.backends.tensorrt.cache import CacheFile
from shardwright.engines.manifest import Limits, Target
from shardwright.system import hardware
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Advance

log = logging.getLogger(__name__)

_SETTINGS = 1  # raise it when the builder's settings change, so that kept plans are not used
_REMEDY = "Use backend=torch, and report a bug."


@dataclass(frozen=True)
class Graph:
    name: str
    onnx: bytes
    workspace_bytes: int


class Compiler:
    def __init__(self, target: Target, limits: Limits, store: Path) -> None:
        self._target, self._store = target, store
        self._rtx = library.of(target) is library.RTX
        # The usual and the largest number of tokens: profile 0 decodes, and profile 1 prefills.
        self._profiles = [(1, limits.max_batch_size), (limits.max_batch_tokens,) * 2]
        card = None if self._rtx else hardware.local_gpus()[0].name  # it is tuned to the model
        self._maker = [target.library, target.version, target.capability, card, platform.machine()]

    def plan(self, graph: Graph, advance: Advance) -> bytes:
        """Built only if no rank of any run in this store has built it. The advances add up to 1."""
        key = [_SETTINGS, self._maker, self._profiles, graph.onnx, graph.workspace_bytes]
        kept = CacheFile.of(self._store, "plan", key)
        with kept.held():
            if plan := kept.read():
                log.info("%s: reused", graph.name)
                advance(1)
            else:
                log.info("%s: building", graph.name)
                kept.write(plan := self._build(graph, advance))
        return plan

    def _build(self, graph: Graph, advance: Advance) -> bytes:
        trt = library.load(self._target)
        builder = _builder(trt)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, reports.logger(trt))
        if not parser.parse(graph.onnx):
            cause = parser.get_error(0).desc()
            raise ShardwrightError(f"TensorRT refused {graph.name} ({cause}). {_REMEDY}")
        config = self._config(trt, builder)
        config.progress_monitor = monitor = reports.monitor(trt, advance)
        for usual, most in self._profiles:
            config.add_optimization_profile(_profile(builder, network, usual, most))
        with contextlib.nullcontext() if self._rtx else self._timings(config):
            plan = _within_workspace(trt, builder, network, config, graph)
        advance(1 - monitor.done)
        return plan

    def _config(self, trt: Any, builder: Any) -> Any:
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # a float32 model is validated as float32
        config.max_aux_streams = 0
        if self._rtx:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or no graph can capture it
        if self._rtx and self._target.capability:
            name = "SM{}{}".format(*self._target.capability)
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(trt.ComputeCapability, name), 0)
        return config

    @contextlib.contextmanager
    def _timings(self, config: Any) -> Iterator[None]:
        """Only data-centre TensorRT times kernels. The lock also gives it the GPU to itself."""
        kept = CacheFile.of(self._store, "timings", self._maker)
        with kept.held():
            for stored in (kept.read(), b""):  # it refuses what another driver or device measured
                timings = config.create_timing_cache(stored)
                if timings is not None and config.set_timing_cache(timings, False):
                    break
            yield
            kept.write(bytes(timings.serialize()))


def _builder(trt: Any) -> Any:
    reports.forget_errors()
    try:
        return trt.Builder(reports.logger(trt))
    except TypeError:  # how the bindings say that the library returned no builder
        raise reports.failure("start", "See that the driver is as new as its CUDA.") from None


def _within_workspace(trt: Any, builder: Any, network: Any, config: Any, graph: Graph) -> bytes:
    """Another release may need more room than the planner counts. It then gets up to twice that."""
    for room in (graph.workspace_bytes, 2 * graph.workspace_bytes):
        reports.forget_errors()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, room)
        if (plan := builder.build_serialized_network(network, config)) is not None:
            if room > graph.workspace_bytes:
                log.warning("%s needs more workspace than `plan` counts", graph.name)
            return bytes(plan)
    raise reports.failure(f"build {graph.name}", _REMEDY)


def _profile(builder: Any, network: Any, usual: int, most: int) -> Any:
    profile = builder.create_optimization_profile()
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        if tensor.shape[0] == -1:
            width = tensor.shape[1]
            profile.set_shape(tensor.name, (1, width), (usual, width), (most, width))
    return profile
