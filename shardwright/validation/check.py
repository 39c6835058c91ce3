"""The two questions of validation: is the engine right, and what did quantization cost?

The engine runs first and leaves its results on disk, so it is never in memory with the reference.
"""

import contextlib
import gc
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.backends.registry import backend_of
from shardwright.engines.folder import read_manifest
from shardwright.formats.floats import Array
from shardwright.runtime.load_options import LoadOptions
from shardwright.runtime.probe_plan import ProbePlan
from shardwright.runtime.prompts import Prompts
from shardwright.runtime.replicas import Replicas, start_ranks
from shardwright.system.progress import Advance, Progress
from shardwright.tokenization.datasets import Dataset
from shardwright.validation import samples, source_config
from shardwright.validation.non_finite import not_finite
from shardwright.validation.probes import run_probes
from shardwright.validation.source_config import Original

log = logging.getLogger(__name__)

_MOST_TIED = 0.9


@dataclass(frozen=True)
class Settings:
    text: str | None
    column: str | None
    window: int
    windows: int
    max_length: int


def validate(
    folder: Path,
    original: Original,
    settings: Settings,
    device: str,
    resident: bool,
    scratch: Path,
    progress: Progress,
) -> dict[str, Any]:
    """The metrics of the engine in `folder`. `gate.enforce` says whether they pass."""
    manifest, config = read_manifest(folder), original.config
    prompts = Prompts.of(folder, manifest)
    length = min(settings.window, manifest.limits.max_seq_len)
    data = None
    if settings.text:
        data = Dataset.locate(settings.text, "validate.text", settings.column)
    windows, is_chat = samples.windows(prompts, data, length, settings.windows)
    plan = ProbePlan.of(
        manifest,
        device,
        resident,
        settings.max_length,
        source_config.boundaries(config),
        config.get("layer_types") or (),
    )
    advance, spool = progress(4), scratch / "logits"
    # On a GPU the cache is sized as it will be in service. A replica is like any other.
    pages = None if device == "cuda" and resident else plan.cache_pages(manifest, length)
    options = LoadOptions(device=device, cache_pages=pages, resident=resident, dp=1, traced=True)
    log.info("loading the engine")
    loaded, ranks = start_ranks(folder, options)
    with contextlib.closing(ranks):
        log.info("running the probes")
        text = samples.probe_tokens(prompts)
        probes = list(run_probes(loaded, ranks, plan, text, scratch / "traces", resident))
        advance(1)
        # This also waits for every rank to have written its part of the traces.
        _spool_logits(Replicas(loaded, ranks), windows, spool, advance)
    del ranks
    gc.collect()
    log.info("importing transformers")

    from shardwright.validation.measure import EngineResults, measure
    from shardwright.validation.text import check_text

    checked = check_text(prompts, original.tokenizer_folder(scratch / "tokenizer"), config)
    has_tokenizer = prompts.tokenizer is not None
    del prompts
    log.info("running the reference")
    results = EngineResults(manifest, plan, probes, windows, spool)
    metrics = measure(results, original, device, lambda share: advance(2 * share))
    metrics |= {
        "faults": checked.faults + metrics["faults"],
        "fault_count": len(checked.faults) + metrics["fault_count"],
        "tokenizer_reference": checked.reference,
        "chat_checked": checked.chat,
        "streamed": not resident,
        "text": settings.text or ("built-in" if has_tokenizer else "seeded token ids"),
        "chat_text": is_chat,
        **backend_of(manifest).validation_metrics(manifest.target, device),
    }
    if has_tokenizer and not checked.reference:
        _note(metrics, "The token ids were not checked: nothing else here reads this tokenizer.")
    if metrics.get("tied_share", 0) > _MOST_TIED:
        _note(metrics, "The routers tie on nearly all tokens, so the experts were hardly checked.")
    if edge := next((one for one in plan.boundaries if one >= metrics["longest_sequence"]), None):
        remedy = " Raise validate.max_length." if edge >= settings.max_length else ""
        _note(metrics, f"Positions past {edge} were not validated.{remedy}")
    return metrics


def _spool_logits(replicas: Replicas, windows: Array, spool: Path, advance: Advance) -> None:
    with spool.open("wb") as file:
        for window in windows.tolist():
            for logits in replicas.logits(window, decoded=0):
                if not np.isfinite(logits).all():
                    raise not_finite(replicas.manifest)
                logits.tofile(file)
                advance(len(logits) / windows.size)


def _note(metrics: dict[str, Any], sentence: str) -> None:
    metrics.setdefault("notes", []).append(sentence)
