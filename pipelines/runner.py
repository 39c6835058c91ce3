"""Running a pipeline: each stage is found in the store, or run in processes of its own."""

import json
import logging
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Set
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardwright.pipelines import dependencies, host_probe, hosts, imports, monitor, targets
from shardwright.pipelines.dependencies import Dependencies
from shardwright.pipelines.graph import Stage, Survey
from shardwright.pipelines.hosts import Host
from shardwright.pipelines.job import Job
from shardwright.pipelines.launchers import Launcher
from shardwright.pipelines.records import RunRecord, StageRecord
from shardwright.pipelines.staging import StagingDir
from shardwright.pipelines.store import Artifact, ArtifactDir, Pins, locked
from shardwright.system import cleanup, files, locks
from shardwright.system.errors import ShardwrightError, describe
from shardwright.system.redaction import Secrets

log = logging.getLogger(__name__)

_TRIAL_JOB_BYTES = 112_000_000  # two small MPI ranks. With less, stages run their ranks in turn.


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
    secrets: Secrets = field(default_factory=Secrets.from_environment)
    """Redacted from the stages' logs, errors and metrics."""
    artifacts: dict[str, Artifact] = field(default_factory=dict, init=False)
    _working: bool = field(default=False, init=False)
    _mpi_works: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.pins = Pins(self.store, self.stages)
        self._claims = ExitStack()
        self.close = weakref.finalize(self, self._claims.close)
        """Release `artifacts`. Until then `store prune` leaves them alone."""

    def run(self) -> None:
        """Fill in `artifacts` and `record`. A stage that fails ends the run with its error."""
        for stage in self.stages.values():
            # Refuse a missing module or file before any stage runs.
            self._own_key(stage)
            _file_digests(stage)
        for name, stage in self.stages.items():
            started = time.perf_counter()
            entry = self.record.stages[name] = StageRecord("failed", needs=stage.needs)
            try:
                self._find_or_make(stage, entry)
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
            self.record.save(self.folder, self.secrets)
        for lock in (self.store / hosts.LOCKS).glob("*"):
            locks.clear(lock)

    def prove_launcher(self) -> None:
        """Refuse now if a rank stage could not start the processes that it will want."""
        serial = self.launcher.most_at_once() == 1 or self.memory < _TRIAL_JOB_BYTES
        if not (self._other_hosts() or serial):
            self.prove_local_mpi()

    def prove_local_mpi(self) -> None:
        """Refuse now if this host cannot run an MPI job."""
        if not self._mpi_works:
            host_probe.check_local_mpi(self.launcher)
            self._mpi_works = True

    def _own_key(self, stage: Stage) -> object:
        """The part of a stage's key that does not depend on other stages."""
        code: object = stage.version
        if not stage.version:
            code = [files.file_digest(targets.source_of(stage.target, self.search)), stage.survey]
        # As the stage gets them. value_digest alone would not tell null, inf and nan apart.
        settings = json.dumps(json.loads(json.dumps(stage.settings)), sort_keys=True)
        return [stage.target, code, settings, stage.ranks]

    def _find_or_make(self, stage: Stage, entry: StageRecord) -> None:
        with imports.recording(stage, self.search) as survey_imports:
            survey = self._survey(stage)
        if survey.skip:
            entry.status = "skipped"
            entry.reason = survey.skip
            return
        gate, keyed = None, stage
        if stage.has_own_survey:
            gate = survey.gate
            keyed = replace(stage, settings=survey.keyed_settings or stage.settings)
        # Digest them only now: they may have been edited while earlier stages ran.
        contents = _file_digests(stage)
        own_key = [self._own_key(keyed), list(contents.values())]
        key = files.value_digest(
            [own_key, self._input_digests(stage), survey.identity, survey.ranks]
        )
        directory = ArtifactDir.of(self.store, stage.name, key)
        if not directory.path.exists():
            self._begin_work()  # before the claim, so that a refusal leaves no trace in the store
        self._claims.enter_context(locks.held(directory.users, "waiting for prune", shared=True))
        self.pins.add(directory)
        if artifact := self._cached(stage, directory):
            directory.tidy()
        else:
            self._begin_work()
            with locked(directory.path, stage.name):
                if not (artifact := self._cached(stage, directory)):
                    self._open_staging(stage, directory.staging)
                    Dependencies(imports=survey_imports).save(directory.staging)
                    artifact = self._make(stage, survey, directory, entry, contents)
        if entry.status != "ran":
            entry.status = "cached"
        entry.metrics = artifact.metrics
        entry.artifact = directory.path
        entry.digest = artifact.digest
        try:
            if gate:
                gate(artifact.metrics)
        except ShardwrightError as error:
            entry.status = "failed"
            raise ShardwrightError(f"{stage.name} failed: {error}") from None
        self.artifacts[stage.name] = artifact

    def _cached(self, stage: Stage, directory: ArtifactDir) -> Artifact | None:
        if stage.name in self.force or not (artifact := directory.find()):
            return None
        if module := imports.first_changed(artifact.manifest.imports, stage, self.search):
            log.debug("%s: %s has changed", stage.name, module)
            return None
        return artifact

    def _open_staging(self, stage: Stage, staging: StagingDir) -> None:
        """Keep an earlier attempt's finished work, unless what it was made from has changed."""
        staging.open()  # first, as it waits for that attempt's processes to end
        if stage.name in self.force or not dependencies.still_hold(staging, stage, self.search):
            staging.discard()
            staging.open()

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
        try:
            function = targets.load(stage.survey, self.search)
            survey: Survey = function(self._inputs(stage), self.memory, **stage.settings)
        except (ShardwrightError, OSError) as error:  # a message may quote a secret of the settings
            raise ShardwrightError(self.secrets.redact(describe(error))) from None
        except Exception as error:
            with self._log_of(stage).open("a") as stage_log:
                stage_log.write(self.secrets.redact(traceback.format_exc()))
            raise self._failure(stage, self.secrets.redact(describe(error))) from None
        return survey

    def _make(
        self,
        stage: Stage,
        survey: Survey,
        directory: ArtifactDir,
        entry: StageRecord,
        contents: dict[str, str],
    ) -> Artifact:
        staging = directory.staging
        ranks = stage.ranks or survey.ranks
        pending = tuple(rank for rank in range(ranks or 1) if not staging.finished_rank(rank))
        if pending:
            placement = self._placement(ranks or 1, len(pending), survey)
            job = self._job(stage, staging, ranks, pending, placement)
            with hosts.turn(self.store, placement, stage.name, survey.alone):
                self._execute(job, entry, contents)
        results = [staging.finished_rank(rank) for rank in range(ranks or 1)]
        finished = [result for result in results if result]
        metrics = [result.metrics for result in finished]
        watched = {path: stamp for result in finished for path, stamp in result.watched.items()}
        summary = {"ranks": metrics} if ranks else metrics[0]
        imported = dependencies.all_imports(staging)
        artifact = directory.commit(summary, watched, self._input_digests(stage), imported)
        entry.status = "ran"
        return artifact

    def _placement(self, ranks: int, pending: int, survey: Survey) -> dict[Host, int]:
        available = (self._other_hosts() if ranks > 1 else []) or [hosts.this_host(self.memory)]
        return hosts.place(available, min(pending, self.launcher.most_at_once() or pending), survey)

    def _other_hosts(self) -> list[Host]:
        if not self.launcher.has_hosts:
            return []
        return host_probe.probe_hosts(self.launcher, self.store, self.memory)

    def _job(
        self,
        stage: Stage,
        staging: StagingDir,
        ranks: int | None,
        pending: tuple[int, ...],
        placement: Mapping[Host, int],
    ) -> Job:
        names = tuple(host.name for host, count in placement.items() for _ in range(count))
        return Job(
            stage=stage,
            inputs=self._inputs(stage),
            staging=staging,
            search=self.search,
            ranks=ranks,
            pending=pending,
            hosts=names,
            threads=max(1, min(host.cores // count for host, count in placement.items())),
            memory=min(host.memory // count for host, count in placement.items()),
            rank_variable=self.launcher.rank_variable(Counter(names)),
            idle_timeout=self.launcher.idle_timeout,
            stage_timeout=self.launcher.stage_timeout,
            secrets=self.secrets,
        )

    def _execute(self, job: Job, entry: StageRecord, contents: dict[str, str]) -> None:
        """`contents` has the digests of the stage's `files` that its key was made from."""
        job.save()
        try:
            with self.launcher.wrap(job.command(), Counter(job.hosts)) as command:
                outcome = monitor.supervise(job, command, self._log_of(job.stage))
        finally:
            cleanup.sweep()  # of an engine that the stage had started
        entry.peak_rss_bytes = outcome.peak_rss_bytes
        entry.peak_process_rss_bytes = outcome.peak_process_rss_bytes
        entry.memory_timeline = outcome.timeline
        changed = [artifact.changed_source() for artifact in self.artifacts.values()]
        changed += [path for path, _ in contents.items() - _file_digests(job.stage).items()]
        if path := next(filter(None, changed), None):
            job.staging.discard()
            raise ShardwrightError(f"{path} changed during the run. Repeat the command.")
        if outcome.error:
            job.staging.tidy()
            raise self._failure(job.stage, outcome.error)

    def _log_of(self, stage: Stage) -> Path:
        return self.folder / f"{stage.name}.log"

    def _failure(self, stage: Stage, cause: str) -> ShardwrightError:
        return ShardwrightError(f"{stage.name} failed: {cause}\nLog: {self._log_of(stage)}")

    def _input_digests(self, stage: Stage) -> dict[str, str]:
        return {need: self.artifacts[need].digest for need in stage.needs}

    def _inputs(self, stage: Stage) -> dict[str, Artifact]:
        return {need: self.artifacts[need] for need in stage.needs}

    def _remaining(self) -> list[str]:
        return [name for name in self.stages if name not in self.artifacts]


def _file_digests(stage: Stage) -> dict[str, str]:
    return {file: files.file_digest(Path(file).expanduser()) for file in stage.files}
