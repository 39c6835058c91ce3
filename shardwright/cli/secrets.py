"""Keeping a run's secrets off the disk.

Hydra saves the recipe and the overrides before our code runs, so a secret that is written out
is refused. One from the environment stays a reference there, and is redacted in what we write.
"""

import os
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf

from shardwright.engines.recipe import PATH_KEYS
from shardwright.system import credentials
from shardwright.system.errors import ShardwrightError
from shardwright.system.redaction import Secrets

_SAVED_RESOLVED = ("model.overrides", "model.rope_scaling", "hydra.launcher", "hydra.job.env_copy")
"""Values under these keys end up in the engine, in Slurm's job script or in hydra.yaml."""
_PUBLIC_KEYS = (*PATH_KEYS, "model.revision")
"""Merely coming from the environment does not make one of these a secret."""
_MIN_LENGTH = 12  # a shorter value of some variable may be an ordinary word


def refuse_written_out(settings: list[dict[str, Any]]) -> None:
    """`settings` are a recipe and its overrides, unresolved."""
    if found := next(credentials.find(settings), None):
        raise _written_out(found[0], "MY_TOKEN")
    variables = {
        name: value for name, value in os.environ.items() if credentials.is_credential(name, value)
    }
    for key, _, text in credentials.leaves(settings):
        for name, value in variables.items():
            if len(value) >= _MIN_LENGTH and value in text:
                raise _written_out(key, name)
            if key.startswith(_SAVED_RESOLVED) and name in re.findall(r"(?:^|env:)(\w+)", text):
                raise ShardwrightError(
                    f"{key} would save the value of {name} on the disk. Leave it out: every "
                    "process of a run inherits the environment."
                )


def of_run(config: DictConfig) -> Secrets:
    unresolved = credentials.leaves(OmegaConf.to_container(config))
    return Secrets.from_environment(
        [text for key, _, text in unresolved if key not in _PUBLIC_KEYS]
    )


def _written_out(key: str, variable: str) -> ShardwrightError:
    return ShardwrightError(
        f"{key} holds what looks like a token or a password, and settings are saved with each "
        f"run. Keep it in the environment, and write '${{oc.env:{variable}}}' in its place."
    )
