"""Normalization layers."""

from dataclasses import dataclass
from typing import Literal

from shardwright.models.tensors import Module


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    eps: float
    unit_offset: bool = False
    """The multiplier is 1 + weight."""

    def module(self, name: str, width: int) -> Module:
        return Module(name, "norm", (width,), bias=self.kind == "layer")
