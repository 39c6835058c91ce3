"""Reading JSON Lines in the memory of one line."""

import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardwright.system import files
from shardwright.system.errors import ShardwrightError

MAX_LINE_CHARACTERS = 16 << 20

_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # as `surrogateescape` spells their bytes


def numbered(file: BinaryIO, name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. A bad line is for `parse` to refuse, so others can go on."""
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text:
        lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(lines, start=1):
            if line.startswith(_UTF16_MARKS):
                raise ShardwrightError(f"{name} is UTF-16. Save it as UTF-8.")
            if not line.isspace():
                yield number, line.removeprefix("\ufeff")  # joined files have a mark each
            while not line.endswith("\n"):  # the rest of a line that is too long
                line = next(lines, "\n")


def parse(line: str, where: str) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ShardwrightError(
            f"{where} is past the limit of {MAX_LINE_CHARACTERS >> 20} MiB for a line. Split it."
        )
    try:
        data = line.encode()
    except UnicodeEncodeError:
        raise ShardwrightError(f"{where} is not UTF-8 text. Save the file as UTF-8.") from None
    return files.parse_json(data, dict, where)
