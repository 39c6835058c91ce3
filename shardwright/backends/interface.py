"""What the rest of Shardwright asks of a backend. Asking needs no torch, until it is opened."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from shardwright.engines.manifest import Blueprint, Device, Limits, Manifest, Target
from shardwright.kernels.operands import Gemm
from shardwright.models.layout import RankLayout
from shardwright.models.ops import DenseBlock
from shardwright.models.scheme import Scheme
from shardwright.system.hardware import Gpu
from shardwright.system.progress import Progress


class BlockRunner(Protocol):
    """A backend that is open on one rank. Its tensors are torch's."""

    capturable: bool
    """Whether a CUDA graph can hold its blocks."""

    def bind(self, block: DenseBlock[Any]) -> Callable[[Any, Any], Any]:
        """A function of the input and the residual."""


class Backend(ABC):
    library_bytes: ClassVar[int] = 0
    """The host memory of its compiler and runtime, beyond torch's."""

    @abstractmethod
    def target(self, gpu: Gpu | None, device: Device, dtype: str, scheme: Scheme) -> Target:
        """What it would build for this card, or for none."""

    @abstractmethod
    def check(self, blueprint: Blueprint) -> None:
        """Refuse what it could not build or run."""

    @abstractmethod
    def open(self, folder: Path, manifest: Manifest, device: Any) -> BlockRunner:
        """For the rank whose files are in `folder`, on a torch device."""

    @abstractmethod
    def step_bytes(self, gemm: Gemm, target: Target, tokens: int) -> int:
        """What one linear layer allocates on a GPU, with its output."""

    @abstractmethod
    def host_bytes(
        self, blueprint: Blueprint, layout: RankLayout, tokens: int, resident: bool
    ) -> int:
        """What it needs beside a rank's weights, when its blocks run on the host."""

    def compile(
        self, manifest: Manifest, rank: int, folder: Path, store: Path, progress: Progress
    ) -> int:
        """Write whatever it compiles without a GPU. Returns the number of plans."""
        return 0

    def tune(self, blocks: Sequence[DenseBlock[Any]], folder: Path, threads: int) -> None:  # noqa: B027
        """On the target GPU, time the blocks on dummy weights and write what is fastest."""

    def check_limits(self, built: Limits, asked: Limits) -> None:  # noqa: B027
        """Refuse limits, given at load, that what it compiled cannot serve."""

    def workspace_bytes(self, blueprint: Blueprint, layout: RankLayout) -> int:
        """The GPU memory that it takes when it is opened."""
        return 0

    def notes(self, blueprint: Blueprint) -> list[str]:
        """What a user should be told about how it runs this model."""
        return []

    def runs_on_host(self, target: Target, device: str) -> bool:
        return device == "cpu"

    def caveat(self, target: Target, device: str) -> str | None:
        """What a user should be told, if what it compiled does not run on this device."""
        return None

    def validation_metrics(self, target: Target, device: str) -> dict[str, Any]:
        """What a record should say about how it ran."""
        return {}
