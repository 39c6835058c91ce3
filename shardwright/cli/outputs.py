"""Where a job's engine or export goes, and the places where it must not."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from shardwright.checkpoints.source import base_of
from shardwright.engines import artifacts, publishing
from shardwright.engines.folder import MANIFEST
from shardwright.engines.publishing import EXPORT_MANIFEST, Publication
from shardwright.engines.recipe import Recipe
from shardwright.pipelines import store
from shardwright.pipelines.store import Artifact
from shardwright.system import files
from shardwright.system.errors import ShardwrightError

_ENGINE_STAGES = {"convert", "shard", "build"}
_EXPORT_TARGET = "shardwright.stages.export.run"


@dataclass(frozen=True)
class Output:
    path: Path
    is_export: bool

    @classmethod
    def of(cls, recipe: Recipe, run_folder: Path, subfolder: str = "") -> "Output | None":
        """None for a pipeline that makes neither an engine nor an export."""
        stages = recipe.chosen_stages()
        is_export = not stages.keys() >= _ENGINE_STAGES
        if is_export and not ("export" in stages and stages["export"].target == _EXPORT_TARGET):
            return None
        if recipe.output:
            return cls(Path(recipe.output).absolute() / subfolder, is_export)
        return cls(run_folder / ("export" if is_export else "engine"), is_export)

    @property
    def weights_stage(self) -> str:
        return "export" if self.is_export else "shard"

    def check(self, recipe: Recipe, run_folder: Path, more_inputs: Iterable[Path]) -> None:
        """Refuse an output that would harm an input, another output or a user's file."""
        with contextlib.suppress(FileNotFoundError):
            self.path.stat()  # names a loop of links, or a file in place of a folder
        inputs = dict.fromkeys(more_inputs, "an input of this command") | _inputs(recipe)
        folders = {run_folder: "the run's folder", Path.cwd(): "the working folder"}
        for path, what in (inputs | folders).items():
            if _contains(self.path, path):
                relation = "is" if _contains(path, self.path) else "holds"
                raise self._clash(f"{relation} {what} ({path})")
        # With no `output`, it is a new folder among the run's logs, wherever those are.
        for path, what in inputs.items() if recipe.output else ():
            if _contains(path, self.path):
                raise self._clash(f"lies in {what} ({path})")
        for parent in self.path.resolve().parents:
            if publishing.is_output(parent) or (parent / store.MANIFEST).is_file():
                raise self._clash(f"lies in an engine, an export or an artifact ({parent})")
        publishing.recover(self.path)
        publishing.check_replaceable(self.path, EXPORT_MANIFEST if self.is_export else MANIFEST)

    def publish(self, stages: Collection[str], done: Mapping[str, Artifact]) -> bool:
        """False if a stage that it depends on was skipped."""
        needed = {"export"} if self.is_export else _ENGINE_STAGES | ({"validate"} & set(stages))
        if not done.keys() >= needed:
            return False
        if self.is_export:
            publication = Publication.of_export(done["export"].path, done["export"].manifest.files)
        else:
            validation = done["validate"].metrics if "validate" in done else None
            publication = Publication.of_engine(artifacts.engine(done, validation))
        weights = done[self.weights_stage]
        if name := weights.damaged():  # through the link of an earlier output
            raise ShardwrightError(
                f"{weights.path / name} changed during the run. Repeat the command."
            )
        publishing.publish(publication, self.path)
        weights.mark_checked()  # linking a file changes its ctime
        return True

    def claim(self, claims: Path, job: int) -> None:
        """Refuse the output of another job of the same sweep, whose claims are in that folder."""
        claims.mkdir(parents=True, exist_ok=True)
        claim = claims / files.value_digest(self.path.resolve())
        with contextlib.suppress(FileExistsError):
            claim.symlink_to(str(job))  # which is atomic, also on NFS
        if (owner := str(claim.readlink())) != str(job):
            raise ShardwrightError(
                f"output={self.path} is also that of job {owner}. Put ${{hydra:job.num}} in "
                "`output`, or give one plain folder, in which each job gets its own."
            )

    def _clash(self, cause: str) -> ShardwrightError:
        return ShardwrightError(
            f"output={self.path} {cause}. Choose another folder: nothing was changed."
        )


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def _inputs(recipe: Recipe) -> dict[Path, str]:
    named = {
        "model.source": recipe.model.source,
        "the adapter's base": recipe.model.source and base_of(recipe.model.source),
        "model.adapter": recipe.model.adapter,
        "quantize.calibration": recipe.quantize.calibration,
        "validate.text": recipe.validate.text,
        "launcher.hostfile": recipe.launcher.hostfile,
    }
    inputs = {Path(path): key for key, path in named.items() if path and Path(path).exists()}
    for stage in recipe.chosen_stages().values():
        for file in stage.files:
            inputs.setdefault(Path(file), f"a file of the stage {stage.name}")
    if recipe.model.source:
        for link in _links_in(Path(recipe.model.source)):
            inputs[link] = "what a link in model.source leads to"
    return inputs | {recipe.store_path: "the store", hub_cache(): "the Hub's cache"}


def _links_in(folder: Path) -> Iterator[Path]:
    if folder.is_dir():
        yield from (path for path in folder.iterdir() if path.is_symlink() and path.is_file())


def _contains(outer: Path, inner: Path) -> bool:
    """Whether `inner` is `outer` or lies in it, through any symbolic link or bind mount."""
    outer, inner = outer.resolve(), inner.resolve()
    if inner.is_relative_to(outer):
        return True
    levels = (level for level in (inner, *inner.parents) if level.exists())
    return outer.exists() and any(map(outer.samefile, levels))
