"""How a repeated run differs from the first."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardwright.reporting.labels import settings_of
from shardwright.reporting.record import BuildRecord
from shardwright.system import files


@dataclass(frozen=True)
class Weights:
    """The verdict on two runs' weights."""

    identical: bool | None
    """None if there were none to compare."""
    sentence: str


def weights(old: BuildRecord, new: BuildRecord) -> Weights:
    makers = _final_makers(old)
    before, after = (
        {name: digest for name, digest in record.weights.items() if _stage(name) in makers}
        for record in (old, new)
    )
    if not (before and after):
        who = "This run" if before else "The first run"
        return Weights(None, f"{who} did not reach its weights, so there are none to compare.")
    if changed := [name for name, *_ in _changes(before, after)]:
        count = f"{len(changed)} of {len({*before, *after})} digests"
        return Weights(False, f"The weights DIFFER, in {count}. The first is {changed[0]}.")
    cached = any(new.stages[_stage(name)].status == "cached" for name in after)
    remark = " They were taken from the store, not made again." if cached else ""
    return Weights(True, f"The weights are identical.{remark}")


def stages(old: BuildRecord, new: BuildRecord) -> Iterator[tuple[str, str]]:
    """Each stage that both runs finished, and how its output compares."""
    before, after = _digests(old), _digests(new)
    for name in filter(after.__contains__, before):
        if before[name] == after[name]:
            yield name, "identical"
        else:
            yield name, "timed again" if name == "benchmark" else "differs"


def circumstances(old: BuildRecord, new: BuildRecord) -> Iterator[tuple[str, str, str]]:
    """Each setting and each fact of the environment that has changed, then and now."""
    if old.config and new.config:
        then, now = settings_of(old), settings_of(new)
        for key, *values in _changes(then, now):
            # These two are a rerun's own doing, and the source's revision is compared below.
            if key in then and key in now and key not in ("force", "output", "model.revision"):
                yield key, values[0], values[1]
        yield from _changes(_definitions(old), _definitions(new), "definition of ")
    if old.source and new.source:
        yield from _changes(vars(old.source), vars(new.source), "source ")
    if old.packages and new.packages:
        yield from _changes(old.inputs, new.inputs, "file ")
        yield from _changes(old.seeds, new.seeds, "seed of ")
        yield from _changes(old.hardware | old.software, new.hardware | new.software)
        yield from _changes(old.packages, new.packages, "package ")


def _final_makers(record: BuildRecord) -> set[str]:
    """The stages whose tensors are the result, and not the input of more tensors."""
    makers = set(map(_stage, record.weights))
    stages = (record.stages[name] for name in makers & record.stages.keys())
    return makers - {need for stage in stages for need in stage.needs}


def _stage(file: str) -> str:
    return file.partition("/")[0]


def _definitions(record: BuildRecord) -> dict[str, str]:
    defined = record.config["pipeline"]["stages"]
    return {name: files.value_digest(stage)[:8] for name, stage in defined.items() if stage}


def _digests(record: BuildRecord) -> dict[str, str]:
    return {name: stage.digest for name, stage in record.stages.items() if stage.digest}


def _changes(
    old: Mapping[str, object], new: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, str, str]]:
    for key in {**old, **new}:
        if old.get(key) != new.get(key):
            yield f"{prefix}{key}", str(old.get(key, "absent")), str(new.get(key, "absent"))
