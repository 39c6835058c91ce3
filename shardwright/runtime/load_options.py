"""An engine's limits are defaults: this is how a load overrides them."""

from dataclasses import dataclass, replace
from typing import Any

from shardwright.engines.manifest import Manifest, settle_limits
from shardwright.system.errors import ShardwrightError

MAX_LOGITS_TOKENS = 512
"""The most tokens in a step that returns logits, each of which is a row of the vocabulary."""

_RANGES = {
    "max_seq_len": range(2, (1 << 24) + 1),
    "max_batch_size": range(1, (1 << 16) + 1),
    "dp": range(1, 1024 + 1),
    "cache_pages": range(2, (1 << 24) + 1),
}
KV_DTYPES = ("auto", "int8", "fp8")


@dataclass(frozen=True)
class LoadOptions:
    """How the ranks are to load the engine. None keeps what it was built with."""

    device: str | None = None
    cache_pages: int | None = None
    resident: bool = True
    max_seq_len: int | None = None
    max_batch_size: int | None = None
    kv_dtype: str | None = None
    dp: int | None = None
    traced: bool = False
    """Steps may ask for a `Trace`."""

    def apply(self, manifest: Manifest) -> Manifest:
        """The manifest with these limits and replicas in place of the build's."""
        self._check()
        asked: dict[str, Any] = {
            name: value
            for name in ("max_seq_len", "max_batch_size", "kv_dtype")
            if (value := getattr(self, name)) is not None
        }
        parallel = replace(manifest.parallel, dp=self.dp or manifest.parallel.dp)
        limits = settle_limits(manifest.spec, vars(manifest.limits) | asked)
        return replace(manifest, limits=limits, parallel=parallel)

    def _check(self) -> None:
        for name, allowed in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value not in allowed):
                raise ShardwrightError(
                    f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}, "
                    f"not {value!r}."
                )
        if self.kv_dtype is not None and self.kv_dtype not in KV_DTYPES:
            raise ShardwrightError(
                f"kv_dtype cannot be {self.kv_dtype!r}. Choose from: {', '.join(KV_DTYPES)}."
            )
