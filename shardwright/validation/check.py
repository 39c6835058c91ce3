"""The two questions of validation: is the engine right, and what did quantization cost?"""

import gc
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.backends.registry import backend_of
from shardwright.engines.folder import TOKENIZER, read_manifest
from shardwright.engines.manifest import Manifest
from shardwright.formats.floats import Array
from shardwright.kernels.operands import PAGE
from shardwright.quantization.quantized import QuantizedCheckpoint
from shardwright.runtime.engine import Engine
from shardwright.system.errors import ShardwrightError
from shardwright.system.progress import Advance, Progress
from shardwright.tokenization.datasets import Dataset
from shardwright.tokenization.tokenizer import load_tokenizer
from shardwright.validation import samples

_DECODED = 8  # the last tokens of a window go through the decoding path
_NOISE_FACTOR = 3.0
_FLOAT32_ERROR = 2e-4
_LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}
_WINDOWS_AT_ONCE = {"cpu": 1, "cuda": 4}


@dataclass(frozen=True)
class Settings:
    text: str | None
    window: int
    windows: int
    max_kl: float | None


def validate(
    folder: Path,
    source: QuantizedCheckpoint,
    settings: Settings,
    device: str,
    resident: bool,
    scratch: Path,
    progress: Progress,
) -> dict[str, Any]:
    """The metrics of the engine in `folder`. Raises if it fails either check."""
    manifest = read_manifest(folder)
    tokenizer = load_tokenizer(folder / TOKENIZER, manifest.tokenizer)
    length = min(settings.window, manifest.limits.max_seq_len)
    text = Dataset.locate(settings.text, "validate.text") if settings.text else None
    windows = samples.windows(tokenizer, text, manifest.spec.vocab, length, settings.windows)
    work = windows.size * manifest.spec.parameter_count
    advance = progress(1.5 * work)
    spool = scratch / "logits"
    _spool_logits(folder, windows, spool, device, resident, lambda share: advance(share * work / 2))
    gc.collect()
    totals, reference = _compare(manifest, source, windows, spool, device, advance)
    metrics = _metrics(totals, windows) | {"reference": reference, "streamed": not resident}
    metrics["text"] = (settings.text or "built-in") if tokenizer else "seeded token ids"
    metrics |= backend_of(manifest).validation_metrics(manifest.target, device)
    _gate(metrics, settings)
    return metrics


def _spool_logits(
    folder: Path,
    windows: Array,
    spool: Path,
    device: str,
    resident: bool,
    advance: Advance,
) -> None:
    """The logits wait on disk, so the engine and the reference are never in memory together."""
    pages = math.ceil(windows.shape[1] / PAGE) + 1
    with (
        Engine.load(folder, device=device, cache_pages=pages, resident=resident) as engine,
        spool.open("wb") as file,
    ):
        for window in windows.tolist():
            for logits in engine.logits(
                window, decoded=min(_DECODED if resident else 1, len(window) - 1)
            ):
                if not np.isfinite(logits).all():
                    raise ShardwrightError(
                        "The engine's logits are not finite. If model.dtype is float16, the "
                        "activations overflow it: use bfloat16 or auto."
                    )
                logits.tofile(file)
                advance(len(logits) / windows.size)


def _compare(
    manifest: Manifest,
    source: QuantizedCheckpoint,
    windows: Array,
    spool: Path,
    device: str,
    advance: Advance,
) -> tuple[dict[str, float], str]:
    import torch

    from shardwright.validation.reference import Reference, Variant
    from shardwright.validation.scores import score

    spec, length = manifest.spec, windows.shape[1]
    cache_dtype = manifest.limits.cache_dtype(spec)
    changed = bool(manifest.scheme.formats) or any(
        v.dtype != spec.dtype for v in source.checkpoint.views.values()
    )
    rounds = manifest.scheme.quantizes_activations or cache_dtype != "float32"
    roles = [Variant(False, False), Variant(changed, False), Variant(changed, rounds)]
    variants = list(dict.fromkeys(roles))
    reference = Reference(source, variants, cache_dtype, length, torch.device(device), advance)
    ids, totals = torch.from_numpy(windows), Counter[str]()
    chunk = max(128, _LOGITS_AT_ONCE[device] // spec.vocab)
    with spool.open("rb") as file:
        for group in ids.split(_WINDOWS_AT_ONCE[device]):
            hidden = reference.hidden_states(group).flatten(1, 2)
            following = torch.nn.functional.pad(group[:, 1:], (0, 1), value=-1).flatten().to(device)
            for states, targets in zip(
                hidden.split(chunk, dim=1), following.split(chunk), strict=True
            ):
                logits = reference.logits(states)
                engine = np.fromfile(file, np.float32, logits[0].numel()).reshape(len(targets), -1)
                floats, exact, rounded = (logits[variants.index(role)] for role in roles)
                totals.update(
                    score(torch.from_numpy(engine).to(device), floats, exact, rounded, targets)
                )
    return dict(totals), reference.name


def _metrics(totals: dict[str, float], windows: Array) -> dict[str, Any]:
    tokens, predicted = windows.size, windows.size - len(windows)
    noise = math.sqrt(totals["noise"] / tokens)
    return {
        "perplexity": math.exp(min(totals["loss"] / predicted, 700)),
        "reference_perplexity": math.exp(min(totals["reference_loss"] / predicted, 700)),
        "kl": max(totals["kl"] / tokens, 0.0),
        "top1_agreement": totals["agreeing"] / tokens,
        "logit_error": math.sqrt(totals["error"] / tokens),
        "logit_error_limit": _NOISE_FACTOR * noise + _FLOAT32_ERROR,
        "tokens": tokens,
    }


def _gate(metrics: dict[str, Any], settings: Settings) -> None:
    if not metrics["logit_error"] <= metrics["logit_error_limit"]:
        raise ShardwrightError(
            f"The engine disagrees with {metrics['reference']} on the same weights: its logits are "
            f"off by {metrics['logit_error']:.2%}, where rounding explains up to "
            f"{metrics['logit_error_limit']:.2%}. No engine was published. Try force=shard, and "
            "report a bug if it stays."
        )
    if settings.max_kl is not None and metrics["kl"] > settings.max_kl:
        raise ShardwrightError(
            f"The engine is correct, but its KL from the float model is {metrics['kl']:.4g}, over "
            f"validate.max_kl={settings.max_kl}. Use more bits or a smaller quantize.group_size."
        )
