"""The tables that end a run and a sweep."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardwright.pipelines.records import RunRecord, StageRecord
from shardwright.pipelines.system.resources import format_size

_CHECK = "logits within {logit_error:.2%} (limit {logit_error_limit:.2%}) of {reference}"
_QUALITY = (
    "perplexity {perplexity:.2f} (float {reference_perplexity:.2f}, {change:+.1%}), "
    "KL {kl:.4f}, top-1 agreement {top1_agreement:.1%}"
)
_SPEED = "{tokens_per_second:,.1f} tokens/s, first token in {first_token_ms:,.0f} ms"


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Rows as aligned columns. Those numbered in `right` hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        (
            cell.rjust(widths[n]) if n in right else cell.ljust(widths[n])
            for n, cell in enumerate(row)
        )
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)


def print_run(record: RunRecord, folder: Path) -> None:
    if record.stages:
        rows = [_stage_row(name, stage) for name, stage in record.stages.items()]
        print(
            table([("stage", "status", "time", "peak memory", ""), *rows], right=(2, 3)), end="\n\n"
        )
        print(table([*_findings(record), ("logs", str(folder))]), flush=True)
    if record.error:
        print(f"error: {record.error}", file=sys.stderr)


def print_sweep(jobs: Mapping[str, RunRecord]) -> None:
    rows = [("job", "status", "perplexity", "KL", "tokens/s", "engine")]
    for label, record in jobs.items():
        quality, speed = _metrics(record, "validate"), _metrics(record, "benchmark")
        figures = [quality.get("perplexity"), quality.get("kl"), speed.get("tokens_per_second")]
        perplexity, kl, tokens = ("" if figure is None else f"{figure:.4g}" for figure in figures)
        rows.append((label, record.status, perplexity, kl, tokens, str(record.engine or "")))
    print(f"\n{table(rows, right=(2, 3, 4))}")


def _stage_row(name: str, stage: StageRecord) -> tuple[str, ...]:
    memory = format_size(stage.peak_rss_bytes) if stage.peak_rss_bytes else ""
    if stage.status == "skipped":
        return name, stage.status, "", "", stage.reason or ""
    remark = stage.metrics.get("format", "") if name == "download" else ""
    return name, stage.status, f"{stage.seconds:.1f} s", memory, remark


def _findings(record: RunRecord) -> list[tuple[str, str]]:
    lines = []
    if "logit_error" in (quality := _metrics(record, "validate")):
        change = quality["perplexity"] / quality["reference_perplexity"] - 1
        lines += [("check", _CHECK.format(**quality))]
        lines += [("quality", _QUALITY.format(**quality, change=change))]
        if _metrics(record, "convert").get("tokenizer") is None:
            lines.append(("note", "No tokenizer file was found: checked on seeded token ids."))
        if "note" in quality:
            lines.append(("note", quality["note"]))
    speed = _metrics(record, "benchmark")
    for case in speed.get("cases", ()):
        shape = (
            f"batch {case['batch_size']}, {case['input_tokens']} in, {case['output_tokens']} out"
        )
        lines.append(("speed", f"{_SPEED.format(**case)} ({shape}, {speed['device']})"))
    if record.engine:
        lines.append(("engine", f"{record.engine}{'' if quality else ' (not validated)'}"))
    return lines


def _metrics(record: RunRecord, stage: str) -> dict[str, Any]:
    return record.stages[stage].metrics if stage in record.stages else {}
