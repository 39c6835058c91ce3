"""Running a pipeline: each stage is found in the store, or run in processes of its own."""

import logging
import time
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from shardwright.pipelines import targets
from shardwright.pipelines.graph import Stage, Survey
from shardwright.pipelines.job import Job
from shardwright.pipelines.launchers import Launcher
from shardwright.pipelines.records import RunRecord, StageRecord
from shardwright.pipelines.store import Artifact, Slot, locked
from shardwright.pipelines.system import files, processes, resources
from shardwright.pipelines.system.errors import ShardwrightError, describe

log = logging.getLogger(__name__)


@dataclass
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
        inputs = {need: self.artifacts[need].digest for need in stage.needs}
        key = files.value_digest([recipe, inputs, survey.identity, survey.ranks])
        slot, forced = Slot.of(self.store, stage.name, key), stage.name in self.force
        artifact = None if forced else slot.find()
        if artifact is None:
            if not self._working:
                self._working = True
                self.before_work(self._remaining())
            with locked(slot.path, stage.name):
                artifact = None if forced else slot.find()
                artifact = artifact or self._make(stage, survey, slot, entry)
        if entry.status != "ran":
            entry.status = "cached"
        entry.metrics, entry.artifact, entry.digest = artifact.metrics, slot.path, artifact.digest
        self.artifacts[stage.name] = artifact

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
            slot.draft.discard()
        slot.draft.open()
        job = self._job(stage, survey, slot)
        if job.pending:
            self._execute(job, entry)
        results = [slot.draft.finished_rank(rank) for rank in range(job.ranks or 1)]
        finished = [result for result in results if result]
        metrics = [result.metrics for result in finished]
        watched = {path: stamp for result in finished for path, stamp in result.watched.items()}
        artifact = slot.commit({"ranks": metrics} if job.ranks else metrics[0], watched)
        entry.status = "ran"
        return artifact

    def _job(self, stage: Stage, survey: Survey, slot: Slot) -> Job:
        ranks = stage.ranks or survey.ranks
        pending = tuple(rank for rank in range(ranks or 1) if not slot.draft.finished_rank(rank))
        limits = [len(pending), self.launcher.most_at_once(), survey.most_at_once]
        if survey.rank_bytes:
            limits += [resources.cores(), max(1, self.memory // survey.rank_bytes)]
        workers = max(1, min(limit for limit in limits if limit is not None))
        return Job(
            stage,
            self._inputs(stage),
            slot.draft,
            self.search,
            ranks,
            pending,
            workers,
            threads=max(1, resources.cores() // workers),
            memory=self.memory // workers,
        )

    def _execute(self, job: Job, entry: StageRecord) -> None:
        from shardwright.pipelines.monitor import supervise  # a cached run needs no tqdm

        files.write_json(job.file, job)
        worker = "shardwright.pipelines.worker"
        command = processes.python_command(worker, str(job.file), threads=job.threads)
        if job.workers > 1:
            command = self.launcher.wrap(command, job.workers)
        stage_log = self.folder / f"{job.stage.name}.log"
        outcome = supervise(job, command, stage_log)
        entry.peak_rss_bytes = outcome.peak_rss_bytes
        entry.peak_process_rss_bytes = outcome.peak_process_rss_bytes
        entry.memory_timeline = outcome.timeline
        for artifact in self.artifacts.values():
            if changed := artifact.changed_source():
                job.draft.discard()
                raise ShardwrightError(f"{changed} changed during the run. Repeat the command.")
        if outcome.error:
            raise ShardwrightError(f"{job.stage.name} failed: {outcome.error}\nLog: {stage_log}")

    def _inputs(self, stage: Stage) -> dict[str, Artifact]:
        return {need: self.artifacts[need] for need in stage.needs}

    def _remaining(self) -> list[str]:
        return [name for name in self.stages if name not in self.artifacts]
