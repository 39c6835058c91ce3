"""The backends, by the name that a recipe and a manifest give them."""

from shardwright.backends.interface import Backend
from shardwright.backends.tensorrt.backend import TensorRTBackend
from shardwright.backends.torch_backend import TorchBackend
from shardwright.engines.manifest import Blueprint

BACKENDS: dict[str, Backend] = {"torch": TorchBackend(), "tensorrt": TensorRTBackend()}


def backend_of(blueprint: Blueprint) -> Backend:
    return BACKENDS[blueprint.target.backend]
