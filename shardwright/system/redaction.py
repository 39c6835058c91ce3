"""Keeping secrets off the disk: a value is written as the variable that it came from."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self
from urllib.parse import quote

_SECRET_NAME = re.compile(r"(TOKEN|KEY|PASS|AUTH)$|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_REFERENCE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
# A shorter value would also match ordinary words and numbers.
_MIN_LENGTH = 12
_MIN_CERTAIN_LENGTH = 4


@dataclass(frozen=True, repr=False)
class Secrets:
    values: dict[str, str]
    """By the name of the environment variable."""

    @classmethod
    def from_environment(cls, config: object = None) -> Self:
        """The variables that are named like a secret, and those that `config` interpolates.

        `config` is plain data with its interpolations unresolved, such as a recipe's `pipeline`.
        """
        referenced = set(_REFERENCE.findall(json.dumps(config, default=str).replace('\\"', '"')))
        items = os.environ.items()
        return cls({name: value for name, value in items if _is_secret(name, value, referenced)})

    def found_in(self, data: object) -> Self:
        """Those of the secrets that occur in JSON-like data."""
        text = json.dumps(data)
        items = self.values.items()
        return type(self)({name: value for name, value in items if json.dumps(value)[1:-1] in text})

    def redact(self, data: Any) -> Any:
        """A copy of a string or of JSON-like data, with `${oc.env:NAME}` for each secret."""
        if not self.values:
            return data
        if isinstance(data, str):
            return self._pattern.sub(lambda found: self._placeholders[found[0]], data)
        if isinstance(data, dict):
            return {self.redact(key): self.redact(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self.redact(item) for item in data]
        return data

    @cached_property
    def _placeholders(self) -> dict[str, str]:
        references = {value: f"${{oc.env:{name}}}" for name, value in self.values.items()}
        spelled = {text: name for value, name in references.items() for text in _spellings(value)}
        return spelled | {name: name for name in references.values()}  # so redacting is idempotent

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._placeholders, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))


def _is_secret(name: str, value: str, referenced: set[str]) -> bool:
    if _SECRET_NAME.search(name):
        return len(value) >= (_MIN_CERTAIN_LENGTH if name in referenced else _MIN_LENGTH)
    # Later stages may need a path as it is. Path.exists would raise on a long value.
    return name in referenced and len(value) >= _MIN_LENGTH and not os.path.exists(value)  # noqa: PTH110


def _spellings(value: str) -> Iterator[str]:
    """A value as it is, in a repr, in JSON and in a URL. Logs are redacted line by line."""
    yield from (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    yield quote(value, safe="", errors="surrogateescape")
    yield from (line for line in value.splitlines() if len(line) >= _MIN_LENGTH)
