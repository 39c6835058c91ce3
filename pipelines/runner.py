"""Running a pipeline: each stage is found in the store, or run in processes of its own."""

import logging
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Set
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.pipelines import hosts, targets
from shardwright.pipelines.graph import Stage, Survey
from shardwright.pipelines.hosts import Host
from shardwright.pipelines.job import Job
from shardwright.pipelines.launchers import Launcher
from shardwright.pipelines.records import RunRecord, StageRecord
from shardwright.pipelines.store import Artifact, Slot, locked
from shardwright.system import cleanup, files, locks
from shardwright.system.errors import ShardwrightError, describe

log = logging.getLogger(__name__)

_TRIAL_BYTES = 112_000_000  # two small MPI ranks. With less, stages run their ranks in turn.


@dataclass(eq=False)
class Runner:
    stages: Mapping[str, Stage]
    store: Path
    folder: Path
    """Where the logs and the record go."""
    record: RunRecord
    launcher: Launcher
    memory: int
    force: Set[str] = frozenset()
    search: tuple[Path, ...] = ()
    """Folders that may hold the modules of a user's stages."""
    before_work: Callable[[list[str]], None] = lambda remaining: None
    """Called once, with the stages still to do, if one of them is not cached. It may refuse."""
    artifacts: dict[str, Artifact] = field(default_factory=dict, init=False)
    _working: bool = field(default=False, init=False)
    _mpi_works: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._claims = ExitStack()
        self.close = weakref.finalize(self, self._claims.close)
        """Let go of `artifacts`. Until then `store prune` leaves them alone."""

    def run(self) -> None:
        """Fill in `artifacts` and `record`. A stage that fails ends the run with its error."""
        recipes = {name: self._recipe(stage) for name, stage in self.stages.items()}
        for name, stage in self.stages.items():
            started = time.perf_counter()
            entry = self.record.stages[name] = StageRecord("failed", needs=stage.needs)
            try:
                self._settle(stage, recipes[name], entry)
            except BaseException as error:
                entry.reason = describe(error)
                for later in self._remaining():
                    needs = self.stages[later].needs
                    skipped = StageRecord("skipped", reason=f"{name} failed", needs=needs)
                    self.record.stages.setdefault(later, skipped)
                raise
            finally:
                entry.seconds = round(time.perf_counter() - started, 3)
                log.info("%s: %s in %.2f s", name, entry.status, entry.seconds)
            self.record.save(self.folder)
        for lock in (self.store / hosts.LOCKS).glob("*"):
            locks.clear(lock)

    def prove_launcher(self) -> None:
        """Refuse now if a rank stage could not start the processes that it will want."""
        alone = self.launcher.most_at_once() == 1 or self.memory < _TRIAL_BYTES
        if not (self._other_hosts() or alone):
            self.prove_local_mpi()

    def prove_local_mpi(self) -> None:
        """Refuse now if this host cannot run an MPI job."""
        from shardwright.pipelines import host_probe

        if not self._mpi_works:
            host_probe.rehearse(self.launcher)
            self._mpi_works = True

    def _recipe(self, stage: Stage) -> object:
        """The part of a stage's key that is known, and checked, before any stage runs."""
        code = stage.version or files.file_digest(targets.source_of(stage.target, self.search))
        contents = [files.file_digest(Path(file)) for file in stage.files]
        return [stage.target, code, stage.settings, stage.ranks, contents]

    def _settle(self, stage: Stage, recipe: object, entry: StageRecord) -> None:
        survey = self._survey(stage)
        if survey.skip:
            entry.status, entry.reason = "skipped", survey.skip
            return
        key = files.value_digest([recipe, self._digests(stage), survey.identity, survey.ranks])
        slot, forced = Slot.of(self.store, stage.name, key), stage.name in self.force
        if not slot.path.exists():
            self._begin_work()  # before the claim, so that a refusal leaves no trace in the store
        self._claims.enter_context(locks.held(slot.users, "waiting for prune", shared=True))
        if artifact := None if forced else slot.find():
            slot.tidy()
        else:
            self._begin_work()
            with locked(slot.path, stage.name):
                artifact = None if forced else slot.find()
                artifact = artifact or self._make(stage, survey, slot, entry)
        if entry.status != "ran":
            entry.status = "cached"
        entry.metrics, entry.artifact, entry.digest = artifact.metrics, slot.path, artifact.digest
        self.artifacts[stage.name] = artifact

    def _begin_work(self) -> None:
        if not self._working:
            self._working = True
            cleanup.sweep()
            self.before_work(remaining := self._remaining())
            if any((self.stages[name].ranks or 1) > 1 for name in remaining[1:]):
                self.prove_launcher()

    def _survey(self, stage: Stage) -> Survey:
        if absent := [need for need in stage.needs if need not in self.artifacts]:
            return Survey(skip=f"{absent[0]} was skipped")
        if stage.survey is None:
            return Survey()
        function = targets.load(stage.survey, self.search)
        survey: Survey = function(self._inputs(stage), self.memory, **stage.settings)
        return survey

    def _make(self, stage: Stage, survey: Survey, slot: Slot, entry: StageRecord) -> Artifact:
        if stage.name in self.force:
            slot.staging.discard()
        slot.staging.open()
        ranks = stage.ranks or survey.ranks
        pending = tuple(rank for rank in range(ranks or 1) if not slot.staging.finished_rank(rank))
        if pending:
            places = self._places(ranks or 1, len(pending), survey)
            job = self._job(stage, slot, ranks, pending, places)
            with hosts.turn(self.store, places, stage.name, survey.alone):
                self._execute(job, entry)
        results = [slot.staging.finished_rank(rank) for rank in range(ranks or 1)]
        finished = [result for result in results if result]
        metrics = [result.metrics for result in finished]
        watched = {path: stamp for result in finished for path, stamp in result.watched.items()}
        summary = {"ranks": metrics} if ranks else metrics[0]
        artifact = slot.commit(summary, watched, self._digests(stage))
        entry.status = "ran"
        return artifact

    def _places(self, ranks: int, pending: int, survey: Survey) -> dict[Host, int]:
        available = (self._other_hosts() if ranks > 1 else []) or [hosts.this_host(self.memory)]
        return hosts.place(available, min(pending, self.launcher.most_at_once() or pending), survey)

    def _other_hosts(self) -> list[Host]:
        if not self.launcher.has_hosts:
            return []
        from shardwright.pipelines import host_probe

        return host_probe.take(self.launcher, self.store, self.memory)

    def _job(
        self,
        stage: Stage,
        slot: Slot,
        ranks: int | None,
        pending: tuple[int, ...],
        places: Mapping[Host, int],
    ) -> Job:
        names = tuple(host.name for host, count in places.items() for _ in range(count))
        return Job(
            stage,
            self._inputs(stage),
            slot.staging,
            self.search,
            ranks,
            pending,
            names,
            threads=max(1, min(host.cores // count for host, count in places.items())),
            memory=min(host.memory // count for host, count in places.items()),
            number_variable=self.launcher.numbering(Counter(names)),
            idle_timeout=self.launcher.idle_timeout,
            stage_timeout=self.launcher.stage_timeout,
        )

    def _execute(self, job: Job, entry: StageRecord) -> None:
        from shardwright.pipelines.monitor import supervise  # a cached run needs no tqdm

        files.write_json(job.file, job)
        stage_log, command = self.folder / f"{job.stage.name}.log", job.command()
        try:
            with self.launcher.wrap(command, Counter(job.hosts)) as launch:
                outcome = supervise(job, launch, stage_log)
        finally:
            cleanup.sweep()  # of an engine that the stage had started
        entry.peak_rss_bytes = outcome.peak_rss_bytes
        entry.peak_process_rss_bytes = outcome.peak_process_rss_bytes
        entry.memory_timeline = outcome.timeline
        for artifact in self.artifacts.values():
            if changed := artifact.changed_source():
                job.staging.discard()
                raise ShardwrightError(f"{changed} changed during the run. Repeat the command.")
        if outcome.error:
            job.staging.tidy()
            raise ShardwrightError(f"{job.stage.name} failed: {outcome.error}\nLog: {stage_log}")

    def _digests(self, stage: Stage) -> dict[str, str]:
        return {need: self.artifacts[need].digest for need in stage.needs}

    def _inputs(self, stage: Stage) -> dict[str, Artifact]:
        return {need: self.artifacts[need] for need in stage.needs}

    def _remaining(self) -> list[str]:
        return [name for name in self.stages if name not in self.artifacts]
