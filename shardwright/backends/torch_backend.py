"""The torch backend, which runs whatever the registry of kernels has a kernel for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardwright.backends.interface import Backend, BlockRunner
from shardwright.engines.manifest import Blueprint, Device, Manifest, Target
from shardwright.kernels import registry
from shardwright.kernels.operands import Gemm
from shardwright.models.blocks import rank_experts, rank_gemms
from shardwright.models.layout import RankLayout
from shardwright.models.ops import DenseBlock
from shardwright.models.scheme import Scheme
from shardwright.models.shards import weight_bytes
from shardwright.system.hardware import Gpu

_UNNAMED_GPU = (9, 0)  # what the GPU memory is planned for when the target is a CPU


class TorchBackend(Backend):
    def target(self, gpu: Gpu | None, device: Device, dtype: str, scheme: Scheme) -> Target:
        return Target("torch", device, capability=gpu.capability if gpu else None)

    def check(self, blueprint: Blueprint) -> None:
        gemms = {gemm for one in blueprint.layouts for gemm in rank_gemms(one, blueprint.scheme)}
        for gemm in gemms:
            registry.check_linear(gemm, blueprint.target.capability)

    def open(self, folder: Path, manifest: Manifest, device: Any) -> BlockRunner:
        from shardwright.backends.pytorch import PyTorch

        return PyTorch(folder, manifest.target, device)

    def tune(self, blocks: Sequence[DenseBlock[Any]], folder: Path, threads: int) -> None:
        from shardwright.backends.pytorch import write_tuning

        write_tuning(blocks, folder, threads)

    def step_bytes(self, gemm: Gemm, target: Target, tokens: int) -> int:
        return registry.step_bytes(gemm, target.capability or _UNNAMED_GPU, tokens)

    def host_bytes(
        self, blueprint: Blueprint, layout: RankLayout, tokens: int, resident: bool
    ) -> int:
        gemms = rank_gemms(layout, blueprint.scheme)
        step = max(registry.step_bytes(gemm, None, tokens) for gemm in set(gemms))
        if not resident:
            return step
        # A part is held twice while it is repacked. For a tied head that stays so.
        repacking = max(weight_bytes(layout, blueprint.scheme).values())
        extra = sum(registry.extra_weight_bytes(gemm, None) for gemm in gemms)
        for op in rank_experts(layout, blueprint.scheme):
            extra += len(op.own) * sum(registry.extra_weight_bytes(gemm, None) for gemm in op.gemms)
        return step + repacking + extra
