"""Which of a checkpoint's files make up its tokenizer and its generation defaults."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from shardwright.checkpoints.stored import unreadable
from shardwright.models.families.tokenizers import VOCABULARY_FILES

_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)
_FAST_FILES = ("tokenizer.json", "tokenizer.[0-9]*.json")


def wanted(names: Collection[str]) -> tuple[str, ...]:
    """Those that transformers would read. With tokenizer.json, it reads no other vocabulary."""
    vocabulary = _FAST_FILES if "tokenizer.json" in names else (*VOCABULARY_FILES, "merges.txt")
    patterns = (*vocabulary, *_SETTINGS)
    return tuple(
        name for pattern in patterns for name in sorted(names) if fnmatchcase(name, pattern)
    )


def overlay(folder: Path, base: Mapping[str, Path], adapter: Mapping[str, Path]) -> tuple[str, ...]:
    """Link the files into `folder`. An adapter with a vocabulary replaces the whole tokenizer."""
    if adapter.keys() & {*VOCABULARY_FILES, "tokenizer.json"}:
        base = {name: path for name, path in base.items() if name == "generation_config.json"}
    chosen = {**base, **adapter}
    for name, path in chosen.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path)
    return wanted(chosen)


def check_downloaded(folder: Path, names: Collection[str]) -> None:
    """Refuse the Git LFS pointer or web page that a failed download leaves in a file's place."""
    for name in names:
        with (folder / name).open("rb") as file:
            start = file.read(64).lstrip().lower()
        if start.startswith((b"version https://git-lfs", b"<!doctype", b"<html")):
            raise unreadable(folder / name, "it is not a tokenizer's file")
