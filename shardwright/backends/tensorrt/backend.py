"""The TensorRT backend: each distinct dense block is compiled to a plan."""

from pathlib import Path
from typing import Any

from shardwright.backends.interface import Backend, BlockRunner
from shardwright.backends.tensorrt import library, support, workspace
from shardwright.engines.manifest import Blueprint, Device, Limits, Manifest, Target
from shardwright.formats.dtypes import ITEM_BYTES
from shardwright.kernels.operands import Gemm
from shardwright.models.layout import RankLayout
from shardwright.models.scheme import Scheme
from shardwright.system import hardware
from shardwright.system.errors import ShardwrightError
from shardwright.system.hardware import Gpu
from shardwright.system.progress import Progress


class TensorRTBackend(Backend):
    library_bytes = 210_000_000

    def target(self, gpu: Gpu | None, device: Device, dtype: str, scheme: Scheme) -> Target:
        support.check_formats(scheme)
        return library.choose(gpu, device, dtype, scheme)

    def check(self, blueprint: Blueprint) -> None:
        library.load(blueprint.target)

    def compile(
        self, manifest: Manifest, rank: int, folder: Path, store: Path, progress: Progress
    ) -> int:
        from shardwright.backends.tensorrt.build import build_plans

        return build_plans(manifest, rank, folder, store, progress)

    def open(self, folder: Path, manifest: Manifest, device: Any) -> BlockRunner:
        chosen = library.of(manifest.target)
        if library.why_plans_cannot_run(manifest.target, device.type):
            library.require_onnx(chosen)
            from shardwright.backends.tensorrt.stand_in import OnnxRuntime

            return OnnxRuntime(folder)
        from shardwright.backends.tensorrt.plans import Plans

        # A portable plan was built with no GPU to check against.
        gpu, dtype = hardware.local_gpus()[0], manifest.spec.dtype
        support.check_precisions(gpu, dtype, manifest.scheme, rtx=chosen is library.RTX)
        return Plans(folder, manifest, device)

    def check_limits(self, built: Limits, asked: Limits) -> None:
        if asked.max_batch_size > built.max_batch_size:
            raise ShardwrightError(
                f"This engine's TensorRT plans decode up to {built.max_batch_size} requests at "
                f"once. For more, build it with limits.max_batch_size={asked.max_batch_size}."
            )

    def step_bytes(self, gemm: Gemm, target: Target, tokens: int) -> int:
        """Its temporaries are all in the workspace."""
        return tokens * gemm.outputs * ITEM_BYTES[gemm.dtype]

    def workspace_bytes(self, blueprint: Blueprint, layout: RankLayout) -> int:
        return workspace.rank_bytes(blueprint, layout)

    def host_bytes(
        self, blueprint: Blueprint, layout: RankLayout, tokens: int, resident: bool
    ) -> int:
        return workspace.stand_in_bytes(blueprint, layout, tokens)

    def notes(self, blueprint: Blueprint) -> list[str]:
        return support.left_to_torch(blueprint.spec)

    def runs_on_host(self, target: Target, device: str) -> bool:
        return not library.fits_device(target, device)

    def caveat(self, target: Target, device: str) -> str | None:
        reason = library.why_plans_cannot_run(target, device)
        return f"ONNX Runtime stands in for the TensorRT plans: {reason}." if reason else None

    def validation_metrics(self, target: Target, device: str) -> dict[str, Any]:
        reason = library.why_plans_cannot_run(target, device)
        if reason is None:
            return {"plans_executed": True}
        note = f"The TensorRT plans were not executed ({reason}). ONNX Runtime ran their graphs."
        return {"plans_executed": False, "notes": [note]}
