"""`shardwright rerun`: repeat a recorded run, and say what came out differently."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import yaml

from shardwright.cli import recipes, replay, run, summary
from shardwright.pipelines.records import RESULT
from shardwright.reporting import differences, runs
from shardwright.reporting.record import BuildRecord
from shardwright.system.errors import ShardwrightError


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    old = _read(options.folder)
    words = options.settings
    for word in words:
        if "=" not in word and not word.startswith("~"):
            raise ShardwrightError(f"After the run's folder come KEY=VALUE settings, not '{word}'.")
    try:
        recipe = replay.recipe(old, changed={word.partition("=")[0].lstrip("+") for word in words})
    except (KeyError, TypeError, AttributeError):
        raise ShardwrightError(f"The config in {options.folder / RESULT} is damaged.") from None
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "recorded.yaml")).write_text(yaml.safe_dump(recipe, sort_keys=False))
        invocation = recipes.prepare([str(path), *replay.overrides(old), *words], sweeping=False)
    search = tuple(dict.fromkeys([*old.origin.search, Path.cwd()]))
    (new,) = run.launch([], replace(invocation, search=search), words)
    verdict = differences.weights(old, new)
    summary.print_rerun(old, new, verdict)
    return 1 if new.status != "ok" or verdict.identical is False else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "shardwright rerun",
        description="Run every stage of a recorded run again, and compare the two.",
        epilog="The exit status is 1 if the run fails or its weights differ.",
    )
    parser.add_argument("folder", type=Path, metavar="RUN_DIR", help=f"the folder with {RESULT}")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="changes to its config")
    return parser


def _read(folder: Path) -> BuildRecord:
    if not (folder / RESULT).exists() and (below := next(runs.folders_under(folder), None)):
        raise ShardwrightError(f"{folder} is not one run. Name one of its runs, such as {below}.")
    record = runs.read(folder).record
    if not record.config:
        raise ShardwrightError(f"{folder} holds no config to repeat. {record.error or ''}".strip())
    return record
