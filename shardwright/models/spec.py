"""The description of a model, from which everything else is derived."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from shardwright.formats.dtypes import Dtype
from shardwright.kernels.operands import Activation
from shardwright.models.rope import Rope
from shardwright.quantization.scheme import Scheme

Size = Annotated[int, Meta(ge=1, le=1 << 24)]
Count = Annotated[int, Meta(ge=1, le=1024)]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    family: str
    dtype: Dtype = "bfloat16"
    layers: Count
    hidden: Size
    heads: Count
    kv_heads: Count
    head_dim: Size
    mlp_width: Size
    vocab: Size
    context: Size
    """The length that the model was made for."""

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    activation: Activation = "silu"
    gated: bool = True
    tied: bool = False

    rope: Rope | None = None
    alibi: Literal["plain", "falcon"] | None = None
    learned_positions: bool = False
    windows: tuple[int, ...] = ()
    """Each layer's sliding window, 0 for none. Empty when no layer has one."""
    score_scales: tuple[float, ...] = ()
    """Each layer's factor on q.k. Empty for the usual 1 / sqrt(head_dim)."""

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_norm: bool = False
    parallel_residual: bool = False
    """Attention and the MLP both read the layer's input."""
    shared_norm: bool = False
    """The MLP of a parallel layer has no norm of its own."""
    normed_residual: bool = False
    """The residual is taken after the norm instead of before it."""

    source_scheme: Scheme | None = None
    """For a checkpoint that is already quantized."""

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """The distinct ropes of the layers."""
        return (self.rope,) if self.rope else ()

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def score_scale(self, layer: int) -> float:
        return self.score_scales[layer] if self.score_scales else float(self.head_dim**-0.5)
