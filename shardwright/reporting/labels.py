"""Naming each of several runs by the settings that tell it from the others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from shardwright.reporting.record import BuildRecord

_WHEN_ALIKE = ("model.source", "quantize")
_NO_EFFECT = ("force", "output", "store")


def labels(records: Sequence[BuildRecord]) -> list[str]:
    """As few keys as tell the runs apart, and for each run those that its user changed besides."""
    settings = list(map(settings_of, records))
    typed = list(map(_typed, records))
    varying = [
        key
        for key in dict.fromkeys(key for each in (*typed, *settings) for key in each)
        if key not in _NO_EFFECT and len({each[key] for each in settings if key in each}) > 1
    ]
    telling: list[str] = []
    for key in varying:
        if _kinds(settings, [*telling, key]) > _kinds(settings, telling):
            telling.append(key)
    shown = [[key for key in varying if key in telling or key in own] for own in typed]
    return [
        " ".join(f"{key}={each[key]}" for key in keys or _WHEN_ALIKE if key in each)
        for each, keys in zip(settings, shown, strict=True)
    ]


def settings_of(record: BuildRecord) -> dict[str, str]:
    """Each setting as it would be typed. What was typed stands in for a config that was refused."""
    config = {key: value for key, value in record.config.items() if key != "pipeline"}
    return _typed(record) | record.origin.choices | dict(_flat(config))


def _typed(record: BuildRecord) -> dict[str, str]:
    pairs = (word.lstrip("+").partition("=") for word in record.origin.overrides)
    return {key: value.strip("'") for key, _, value in pairs}


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            yield f"{prefix}{key}", value
        else:  # 1800 and 1800.0 are one setting
            yield f"{prefix}{key}", msgspec.json.encode(value).decode().removesuffix(".0")


def _kinds(settings: Sequence[Mapping[str, str]], keys: Sequence[str]) -> int:
    return len({tuple(each.get(key) for key in keys) for each in settings})
