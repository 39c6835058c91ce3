"""The tables that end a run, a sweep and a rerun."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardwright.pipelines.records import StageRecord
from shardwright.reporting import differences
from shardwright.reporting.comparison import (
    KL,
    PERPLEXITY,
    SIZE,
    SPEED,
    Comparison,
    compare,
    printable,
)
from shardwright.reporting.record import BuildRecord
from shardwright.reporting.runs import Run
from shardwright.system.resources import format_size

_CHECKS = {"prefill": "prefill", "decode": "decoding", "logit": "logits"}
_QUALITY = (
    "perplexity {perplexity:.2f} (float {reference_perplexity:.2f}, {change:+.1%}), "
    "KL {kl:.4f}, top-1 agreement {top1_agreement:.1%}"
)
_SPEED = "{tokens_per_second:,.1f} tokens/s, first token in {first_token_ms:,.0f} ms"
_FIGURES = (PERPLEXITY, KL, SPEED, SIZE)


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


def print_run(record: BuildRecord, folder: Path) -> None:
    if record.stages:
        rows = [_stage_row(name, stage) for name, stage in record.stages.items()]
        print(
            table([("stage", "status", "time", "peak memory", ""), *rows], right=(2, 3)), end="\n\n"
        )
        print(table([*_findings(record), ("logs", str(folder))]), flush=True)
    if record.error:
        print(f"error: {record.error}", file=sys.stderr)


def print_comparison(comparison: Comparison, last: str = "folder") -> None:
    """`last` is the path that ends each row: the run's "folder", or its "engine"."""
    figures = [one for one in _FIGURES if any(row.shown(one) for row in comparison.rows)]
    lines = [("run", "settings", "status", *(one.title for one in figures), "best trade-off", last)]
    for row in comparison.rows:
        record = row.run.record
        path = row.run.folder if last == "folder" else _near(record.engine or record.export)
        cells = row.number, row.label, record.status, *map(row.shown, figures)
        best = " ".join(f"KL/{name}" for name in row.best_for)
        lines.append(tuple(map(printable, (*cells, best, path))))
    print(table(lines, right=(0, *range(3, 3 + len(figures)))))
    errors = [
        f"Run {row.number} failed: {printable(error.splitlines()[0])}"
        for row in comparison.rows
        if (error := row.run.record.error)
    ]
    if remarks := [*errors, *comparison.notes]:
        print("", *remarks, sep="\n")
    sys.stdout.flush()


def print_sweep(jobs: Sequence[Run], folder: Path) -> None:
    print()
    print_comparison(compare(jobs), last="engine")
    print(f"\nFor charts: shardwright report {shlex.quote(str(folder))}", flush=True)


def print_rerun(old: BuildRecord, new: BuildRecord, verdict: differences.Weights) -> None:
    if stages := list(differences.stages(old, new)):
        print(f"\n{table([('stage', 'output'), *stages])}")
    if changes := [tuple(map(printable, row)) for row in differences.circumstances(old, new)]:
        print(f"\n{table([('changed', 'then', 'now'), *changes])}")
    if new.packages and not changes:
        print("\nThe settings and the environment are the same.")
    print(f"\n{printable(verdict.sentence)}")


def _near(path: Path | None) -> Path | str:
    return path.relative_to(Path.cwd()) if path and path.is_relative_to(Path.cwd()) else path or ""


def _stage_row(name: str, stage: StageRecord) -> tuple[str, ...]:
    memory = format_size(stage.peak_rss_bytes) if stage.peak_rss_bytes else ""
    if stage.status == "skipped":
        return name, stage.status, "", "", stage.reason or ""
    remark = stage.metrics.get("format", "") if name == "download" else ""
    return name, stage.status, f"{stage.seconds:.1f} s", memory, remark


def _notes(record: BuildRecord) -> list[str]:
    """The sentences that stages left in their metric `notes`. Ranks often say the same."""
    notes: list[str] = []
    for stage in record.stages.values():
        ranks = stage.metrics.get("ranks")
        for metrics in (stage.metrics, *(ranks if isinstance(ranks, list) else ())):
            if isinstance(metrics, dict) and isinstance(metrics.get("notes"), list):
                notes += map(printable, metrics["notes"])
    return list(dict.fromkeys(notes))


def _check(metrics: dict[str, Any]) -> str:
    figures = (
        f"{title} {metrics[f'{name}_error']:.2%} (limit {metrics[f'{name}_error_limit']:.2%})"
        for name, title in _CHECKS.items()
        if f"{name}_error" in metrics
    )
    return f"{', '.join(figures)} from {metrics['reference']}"


def _findings(record: BuildRecord) -> list[tuple[str, str]]:
    lines = [("note", note) for note in _notes(record)]
    if remarks := record.metrics("quantize").get("remarks"):
        name, remark = next(iter(remarks.items()))
        lines.append(("note", f"{name}: {remark} ({len(remarks)} remarks in result.json)"))
    if "logit_error" in (quality := record.metrics("validate")):
        change = quality["perplexity"] / quality["reference_perplexity"] - 1
        lines += [("check", _check(quality))]
        lines += [("quality", _QUALITY.format(**quality, change=change))]
    speed = record.metrics("benchmark")
    for case in speed.get("cases", ()):
        shape = (
            f"batch {case['batch_size']}, {case['input_tokens']} in, {case['output_tokens']} out"
        )
        lines.append(("speed", f"{_SPEED.format(**case)} ({shape}, {speed['device']})"))
    if record.engine:
        lines.append(("engine", f"{record.engine}{'' if quality else ' (not validated)'}"))
    if record.export:
        lines.append(("export", str(record.export)))
    return lines
