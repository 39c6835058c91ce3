"""`shardwright store list | verify | prune`: look after the cached artifacts."""

import argparse
import json
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from tqdm import tqdm

from shardwright.backends.registry import BACKENDS
from shardwright.cli import recipes
from shardwright.cli.summary import table
from shardwright.pipelines import garbage_collection
from shardwright.pipelines.garbage_collection import StoreItem
from shardwright.pipelines.store import MANIFEST, explaining_permissions
from shardwright.system import cleanup
from shardwright.system.resources import format_size

_CACHES = dict.fromkeys(BACKENDS, "build")
"""The folders in which backends share what they compile, and the stage that uses them."""
_PRUNED = {"unused", "stale", "damaged"}
_PRUNED_WITH_ALL = _PRUNED | {"published", "unfinished"}


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    store = recipes.load(options.settings).store_path
    with explaining_permissions(store):
        items = garbage_collection.scan(store, _CACHES)
        if options.action == "verify":
            return _verify(store, items)
        if options.action == "prune":
            _prune(store, items, _PRUNED_WITH_ALL if options.all else _PRUNED, options.dry_run)
        elif options.json:
            print(json.dumps([_facts(item) for item in items]))
        else:
            _print(items)
            print(f"{store} holds {_amount(items)}.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("shardwright store", description="Manage cached artifacts.")
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", help="show each artifact, its size and what uses it")
    verify = actions.add_parser("verify", help="read every file, and compare it with its digest")
    prune = actions.add_parser("prune", help="delete what no engine and no unfinished build uses")
    listing.add_argument("--json", action="store_true")
    prune.add_argument("--dry-run", action="store_true", help="only show what would go")
    prune.add_argument(
        "--all",
        action="store_true",
        help="also the work of unfinished builds, and what engines were built from",
    )
    for action in (listing, verify, prune):
        action.add_argument("settings", nargs="*", metavar="store=DIR", help="or a recipe")
    return parser


def _verify(store: Path, items: Sequence[StoreItem]) -> int:
    artifacts = [item for item in items if item.kind == "artifact"]
    total = sum(item.size for item in artifacts)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, delay=1, disable=None) as bar:

        def advance(size: float) -> None:
            bar.update(size)

        findings = [garbage_collection.verify(item, advance) for item in artifacts]
    problems = list(filter(None, findings))
    for problem in problems:
        print(problem)
    print(f"Read {_amount(artifacts)} in {store}: {len(problems) or 'none'} damaged.")
    if problems:
        print(
            "error: The store holds damaged artifacts. Repeat the builds that use them, which "
            "makes them again, or delete them with `shardwright store prune`.",
            file=sys.stderr,
        )
    return 1 if problems else 0


def _prune(store: Path, items: Sequence[StoreItem], states: set[str], dry_run: bool) -> None:
    removed = [item for item in items if item.state in states]
    unfinished = [item for item in items if item.state == "unfinished" and item.state not in states]
    if not dry_run:
        removed = [item for item in removed if garbage_collection.remove(item)]
        for item in unfinished:
            if item.kind == "staging":
                garbage_collection.trim(item)
        garbage_collection.clear_leftovers(store, _CACHES)
        cleanup.sweep()
    _print(removed)
    print(
        f"{'Would delete' if dry_run else 'Deleted'} {len(removed)} of {len(items)} entries in "
        f"{store}, which frees {format_size(garbage_collection.freed_bytes(removed))}."
    )
    if unfinished:
        print(f"Unfinished builds keep {_amount(unfinished)}, to resume from.")


def _facts(item: StoreItem) -> dict[str, object]:
    return {
        "stage": item.stage,
        "key": item.path.stem,
        "state": _state(item),
        "bytes": item.size,
        "written": _written(item),
        "path": str(item.path),
    }


def _print(items: Sequence[StoreItem]) -> None:
    rows = [
        (item.stage, item.path.name, _state(item), format_size(item.size), _written(item))
        for item in items
    ]
    if rows:
        print(table([("stage", "key", "state", "size", "written"), *rows], right=(3,)), end="\n\n")


def _state(item: StoreItem) -> str:
    return "engine" if item.state == "published" else item.state


def _written(item: StoreItem) -> str:
    """The manifest's own time is that of the last check."""
    times = [status.st_mtime for name, status in item.contents.items() if name != MANIFEST]
    return f"{datetime.fromtimestamp(max(times)):%Y-%m-%d %H:%M}" if times else ""


def _amount(items: Sequence[StoreItem]) -> str:
    size = format_size(sum(item.size for item in items))
    return f"{len(items)} {'entry' if len(items) == 1 else 'entries'} ({size})"
