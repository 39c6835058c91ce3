"""Naming each of several runs by the settings that tell it from the others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from shardwright.pipelines.records import RunRecord

_WHEN_ALIKE = ("model.source", "quantize")
_NO_EFFECT = ("force", "output", "store", "model.revision")


def labels(records: Sequence[RunRecord]) -> list[str]:
    settings = [settings_of(record) for record in records]
    typed = [key for record in records for key in _typed(record)]
    given = dict.fromkeys([*typed, *(key for each in settings for key in each)])
    keys: list[str] = []
    for key in sorted(given, key=lambda key: key in _NO_EFFECT):
        varies = len({each[key] for each in settings if key in each}) > 1
        # A key that only follows from those before it would repeat them, unless the user set it.
        wanted = key in typed and key not in _NO_EFFECT
        informs = _kinds(settings, [*keys, key]) > _kinds(settings, keys)
        if varies and (wanted or informs) and not (keys and key in _NO_EFFECT):
            keys.append(key)
    shown = keys or _WHEN_ALIKE
    return [" ".join(f"{key}={each[key]}" for key in shown if key in each) for each in settings]


def settings_of(record: RunRecord) -> dict[str, str]:
    """Each setting as it would be typed. What was typed stands in for a config that was refused."""
    config = {key: value for key, value in record.config.items() if key != "pipeline"}
    return _typed(record) | record.origin.choices | dict(_flat(config))


def _typed(record: RunRecord) -> dict[str, str]:
    pairs = (word.lstrip("+").partition("=") for word in record.origin.overrides)
    return {key: value.strip("'") for key, _, value in pairs}


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            yield f"{prefix}{key}", text


def _kinds(settings: Sequence[Mapping[str, str]], keys: Sequence[str]) -> int:
    return len({tuple(each.get(key) for key in keys) for each in settings})
