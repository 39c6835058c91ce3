"""`shardwright report`: compare runs in the terminal, as CSV and as a web page."""

import argparse
import os
import sys
from pathlib import Path
from types import ModuleType

from shardwright.cli import summary
from shardwright.pipelines.records import RESULT
from shardwright.reporting import page, runs, sheet
from shardwright.reporting.comparison import Comparison, compare, printable
from shardwright.system.errors import ShardwrightError, describe

_STDOUT = Path("-")


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    folders = _run_folders(options.folders)
    readable = [run for folder in folders if (run := _read(folder))]
    if not readable:
        return 1
    comparison = compare(readable)
    targets = {sheet: options.csv, page: options.html}
    if not any(targets.values()):
        targets = {
            sheet: options.folders[0] / "report.csv",
            page: options.folders[0] / "report.html",
        }
    if _STDOUT not in targets.values():
        summary.print_comparison(comparison)
    for form, path in targets.items():
        if path:
            _write(form, comparison, path)
    return 1 if len(readable) < len(folders) else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardwright report",
        description="Compare runs: quality, speed, size, memory and what was cached.",
        epilog="With neither option, report.csv and report.html are written in the first DIR.",
    )
    parser.add_argument(
        "folders",
        nargs="+",
        type=_path,
        metavar="DIR",
        help="a run, or a folder with runs below it",
    )
    parser.add_argument("--csv", type=_path, metavar="FILE", help="- for stdout")
    parser.add_argument("--html", type=_path, metavar="FILE", help="- for stdout")
    return parser


def _path(text: str) -> Path:
    """A shell leaves the ~ of --csv=~/runs.csv alone."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises on an unknown user)


def _run_folders(tops: list[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for top in tops:
        if not (below := list(runs.folders_under(top))):
            cause = (
                f"There is no {RESULT} in or below {top}" if top.is_dir() else f"{top} is no folder"
            )
            raise ShardwrightError(f"{cause}. Runs are kept under outputs/ and multirun/.")
        found |= {folder.resolve(): folder for folder in below}
    return list(found.values())


def _read(folder: Path) -> runs.Run | None:
    try:
        return runs.read(folder)
    except (ShardwrightError, OSError) as error:
        print(f"error: {printable(describe(error))} That run is left out.", file=sys.stderr)
        return None


def _write(form: ModuleType, comparison: Comparison, path: Path) -> None:
    data = form.render(comparison).encode(errors="replace")
    signature = form.SIGNATURE.encode()
    if path == _STDOUT:
        sys.stdout.buffer.write(data)
        return
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(signature)) not in (signature, b""):
                raise ShardwrightError(
                    f"{path} is not an earlier report, so it was left alone. "
                    "Name other files with --csv and --html."
                )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise ShardwrightError(
            f"{path} cannot be written: {error.strerror}. Name other files with --csv and --html."
        ) from None
    print(f"Wrote {path}", file=sys.stderr)
