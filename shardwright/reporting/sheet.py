"""A comparison as CSV."""

import csv
import io

from shardwright.reporting.comparison import FIGURES, Comparison, Row, printable

SIGNATURE = "run,settings,status,"

_CASE = ("device", "batch_size", "input_tokens", "output_tokens")
_FORMULA_STARTS = ("=", "+", "-", "@")


def render(comparison: Comparison) -> str:
    lines = list(map(_line, comparison.rows))
    text = io.StringIO()
    writer = csv.DictWriter(text, lines[0])
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in line.items()} for line in lines)
    return text.getvalue()


def _line(row: Row) -> dict[str, object]:
    record = row.run.record
    return {
        "run": row.number,
        "settings": row.label,
        "status": record.status,
        **{figure.key: figure.of(record) for figure in FIGURES},
        "best_trade_off": " ".join(row.best_for),
        **{key: record.metrics("benchmark").get(key) for key in _CASE},
        "model": record.source and record.source.name,
        "revision": record.source and record.source.revision,
        "host": record.hardware.get("host"),
        "started": record.started,
        "folder": row.run.folder,
        "engine": record.engine,
        "error": record.error,
    }


def _cell(value: object) -> object:
    """A spreadsheet would run text that looks like a formula. An apostrophe keeps it text."""
    if value is None or isinstance(value, int | float):
        return value
    # Where the list separator is a semicolon, a cell also starts after each of those.
    parts = printable(value).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(_FORMULA_STARTS) else p for p in parts)
