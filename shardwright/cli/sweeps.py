"""Gathering a sweep's records from its folder, since its jobs may run in other processes."""

import contextlib
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from shardwright.reporting import runs
from shardwright.system.errors import ShardwrightError

_EXTRAS = {"joblib": "joblib", "submitit": "slurm"}


class Sweep(Callback):
    """A Hydra callback that learns the sweep's folder."""

    OVERRIDE = f"+hydra.callbacks.shardwright._target_={__name__}.Sweep"
    folder: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        Sweep.folder = Path(config.hydra.sweep.dir)


def jobs(folder: Path, sweep: str) -> list[runs.Run]:
    """The folder may also hold what earlier commands left there."""
    found = []
    for job in runs.folders_under(folder):
        with contextlib.suppress(ShardwrightError):
            found.append(runs.read(job))
    ours = (run for run in found if run.record.origin.sweep == sweep)
    return sorted(ours, key=lambda run: run.record.origin.job or 0)


@contextlib.contextmanager
def launcher_errors() -> Iterator[None]:
    """Turn the errors of Hydra's job launchers, or a missing one, into messages."""
    try:
        yield
    except Exception as error:
        text = str(error).strip()
        for library, extra in _EXTRAS.items():
            if f"Could not find 'hydra/launcher/{library}" in text:
                raise ShardwrightError(
                    f"Hydra has no such launcher here. For joblib, submitit_slurm or submitit_local"
                    f", install it in Shardwright's clone: pip install '.[{extra}]'"
                ) from None
        if _raised_in(error) in _EXTRAS:
            raise ShardwrightError(
                f"The launcher of the sweep's jobs failed: {textwrap.shorten(text, 400)}\n"
                "Finished work is kept: repeat the command once the cause is gone."
            ) from None
        raise


def _raised_in(error: Exception) -> str:
    """The top package of the code that raised it."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals["__name__"]).partition(".")[0]
