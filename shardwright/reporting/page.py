"""A comparison as one HTML page, which has no script and loads nothing."""

from pathlib import Path

import jinja2
import yaml

from shardwright.reporting import charts
from shardwright.reporting.comparison import FIGURES, KL, TRADE_OFFS, Comparison, show_size

SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="shardwright">'


def render(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": show_size,
        "points": lambda line: " ".join(f"{x},{y}" for x, y in line),
        "yaml": lambda value: yaml.safe_dump(value, sort_keys=False, allow_unicode=True),
    }
    records = [row.run.record for row in comparison.rows]
    peaks = (stage.peak_rss_bytes for record in records for stage in record.stages.values())
    body = environment.get_template("page.html").render(
        comparison=comparison,
        models=dict.fromkeys(record.source.name for record in records if record.source),
        figures=FIGURES,
        kl=KL,
        scatters=[chart for trade in TRADE_OFFS if (chart := charts.scatter(comparison, trade))],
        highest_peak=max(peaks, default=0),
        charts=charts,
    )
    return f"{SIGNATURE}\n{body}\n"
