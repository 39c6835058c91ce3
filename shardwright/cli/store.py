"""`shardwright store list | verify | prune`: look after the cached artifacts."""

import argparse
import json
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from tqdm import tqdm

from shardwright.cli import recipes
from shardwright.cli.summary import table
from shardwright.pipelines import garbage_collection
from shardwright.pipelines.garbage_collection import Entry
from shardwright.system import cleanup
from shardwright.system.resources import format_size

_WEIGHTS_STAGE = "shard"
_PRUNED = {"unused", "unfinished", "stale", "damaged"}


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    store = recipes.load(options.settings).store_path
    entries = garbage_collection.entries(store, _WEIGHTS_STAGE)
    if options.action == "verify":
        return _verify(store, entries)
    if options.action == "prune":
        doomed = [e for e in entries if e.state in _PRUNED or (options.all and e.state == "engine")]
        _prune(store, entries, doomed, options.dry_run)
    elif options.json:
        print(json.dumps([_facts(entry) for entry in entries]))
    else:
        _print(entries)
        print(f"{store} holds {_amount(entries, sum(entry.size for entry in entries))}.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardwright store", description="Manage cached artifacts.")
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", help="show each artifact, its size and what uses it")
    verify = actions.add_parser("verify", help="read every file, and compare it with its digest")
    prune = actions.add_parser("prune", help="delete what no running job and no engine uses")
    listing.add_argument("--json", action="store_true")
    prune.add_argument("--dry-run", action="store_true", help="only show what would go")
    prune.add_argument(
        "--all", action="store_true", help="also what engines were built from: they keep working"
    )
    for action in (listing, verify, prune):
        action.add_argument("settings", nargs="*", metavar="store=DIR", help="or a recipe")
    return parser


def _verify(store: Path, entries: Sequence[Entry]) -> int:
    finished = [entry for entry in entries if not entry.is_draft]
    total = sum(entry.size for entry in finished)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, delay=1, disable=None) as bar:

        def advance(size: float) -> None:
            bar.update(size)

        problems = list(
            filter(None, (garbage_collection.verify(entry, advance) for entry in finished))
        )
    for problem in problems:
        print(problem)
    print(f"Read {_amount(finished, total)} in {store}: {len(problems) or 'none'} damaged.")
    if problems:
        print(
            "error: The store holds damaged artifacts. Repeat the builds that use them, which "
            "makes them again, or delete them with `shardwright store prune`.",
            file=sys.stderr,
        )
    return int(bool(problems))


def _prune(store: Path, entries: Sequence[Entry], doomed: Sequence[Entry], dry_run: bool) -> None:
    removed = [entry for entry in doomed if dry_run or garbage_collection.remove(entry)]
    if not dry_run:
        garbage_collection.clear_locks(store)
        cleanup.sweep()
    _print(removed)
    print(
        f"{'Would delete' if dry_run else 'Deleted'} {len(removed)} of {len(entries)} entries in "
        f"{store}, which frees {format_size(garbage_collection.freed_bytes(removed))}."
    )


def _facts(entry: Entry) -> dict[str, object]:
    return {
        "stage": entry.stage,
        "key": entry.slot.path.name,
        "state": entry.state,
        "bytes": entry.size,
        "written": _written(entry),
        "path": str(entry.path),
    }


def _print(entries: Sequence[Entry]) -> None:
    rows = [
        (entry.stage, entry.path.name, entry.state, format_size(entry.size), _written(entry))
        for entry in entries
    ]
    if rows:
        print(table([("stage", "key", "state", "size", "written"), *rows], right=(3,)), end="\n\n")


def _written(entry: Entry) -> str:
    times = [status.st_mtime for status in entry.contents.values()]
    return f"{datetime.fromtimestamp(max(times)):%Y-%m-%d %H:%M}" if times else ""


def _amount(entries: Sequence[Entry], size: int) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'} ({format_size(size)})"
