"""Stages as a pipeline's YAML declares them, and the order in which they run."""

import graphlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwright.system.errors import ShardwrightError, suggestion


@dataclass(frozen=True)
class Stage:
    name: str
    target: str
    needs: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    files: tuple[str, ...] = ()
    ranks: int | None = None
    version: int | None = None
    """Stands in for the digests of its source file and of the modules that it imports."""
    survey: str | None = None

    @property
    def has_own_survey(self) -> bool:
        """A function that replaces a built-in one inherits a survey that does not know it."""
        return (self.survey or "").rpartition(".")[0] == self.target.rpartition(".")[0]


@dataclass(frozen=True)
class Survey:
    """What a stage learns just before it runs, from its inputs and from this machine."""

    identity: Any = None
    """Whatever affects the output besides settings and inputs. It becomes part of the key."""
    ranks: int | None = None
    rank_bytes: int = 0
    """The memory that one rank needs, which bounds how many run at once."""
    most_at_once: int | None = None
    skip: str | None = None
    """The reason not to run."""
    alone: bool = False
    """For a stage that takes timings: no other stage on this store may share its host."""
    gate: Callable[[Mapping[str, Any]], None] | None = None
    """Raises if the stage's metrics miss a limit. They stay in the store and in the record."""
    keyed_settings: dict[str, Any] | None = None
    """The settings without those that only the gate reads, so a new limit repeats no work."""


def parse_stages(declared: Mapping[str, Mapping[str, Any] | None]) -> dict[str, Stage]:
    """The stages in an order that puts each after those it needs. A null stage is left out."""
    stages = {name: _stage(name, body) for name, body in declared.items() if body is not None}
    for stage in stages.values():
        for need in stage.needs:
            require_stage(need, stages, f"pipeline.stages.{stage.name}.needs")
    sorter = graphlib.TopologicalSorter({name: stage.needs for name, stage in stages.items()})
    try:
        return {name: stages[name] for name in sorter.static_order()}
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise ShardwrightError(
            f"The stages form a cycle: {cycle}. Remove one of them from the next one's `needs`."
        ) from None


def require_stage(name: str, stages: Mapping[str, Stage], key: str) -> None:
    if name not in stages:
        raise ShardwrightError(f"{key} names no stage '{name}'. {suggestion(name, stages)}")


def up_to(last: str, stages: Mapping[str, Stage]) -> dict[str, Stage]:
    """One stage and everything that it needs, directly or not."""
    require_stage(last, stages, "until")
    wanted = {last}
    for stage in reversed(list(stages.values())):
        if stage.name in wanted:
            wanted.update(stage.needs)
    return {name: stage for name, stage in stages.items() if name in wanted}


def _stage(name: str, body: Mapping[str, Any]) -> Stage:
    return Stage(
        name,
        body["_target_"],
        needs=tuple(body.get("needs", ())),
        settings=body.get("settings", {}),
        # A remote file is the survey's to fetch and to identify.
        files=tuple(file for file in body.get("files", ()) if file and "://" not in file),
        ranks=body.get("ranks"),
        version=body.get("version"),
        survey=body.get("survey"),
    )
