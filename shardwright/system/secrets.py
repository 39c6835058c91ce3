"""Recognising tokens and passwords, so that they are kept off the disk."""

import os
import re
from collections.abc import Iterable
from typing import Any

NAMES_VARIABLE = "SHARDWRIGHT_SECRETS"
"""Names further variables that hold secrets, with commas between. A run's processes inherit it."""

_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|(api|access|private|account)[_-]?key$"
    r"|authorization$|(^|[_.-])(pass|auth|pat)$",
    re.IGNORECASE,
)
_TOKEN_NAME = re.compile(r"token$", re.IGNORECASE)
_VOCABULARY_NAME = re.compile(
    r"(bos|eos|eot|pad|unk|sep|cls|mask|start|stop|end|special|image)[_-]?token$", re.IGNORECASE
)
_KNOWN_FORMAT = re.compile(
    r"(?<![A-Za-z0-9])("
    r"(hf|gh[opsu]|api_org)_[A-Za-z0-9]{20}|(sk|xox[abp]|glpat|nvapi|github_pat)[-_][\w-]{20}"
    r"|AKIA[A-Z0-9]{16}|Bearer [\w.~+/-]{12}|-----BEGIN [A-Z ]*PRIVATE KEY"
    r")|://[^/\s:@]*:[^/\s@]+@|[?&](\w*token|api_?key|password)=[^&\s]"
)
_SHORTEST_DECLARED = 4
_SHORTEST_GUESSED = 12  # a shorter value of some unrelated variable may be an ordinary word


def is_secret(name: str, value: str) -> bool:
    """Whether a setting or an environment variable holds a credential, by its name or its form."""
    if _KNOWN_FORMAT.search(value):
        return True
    if not value or os.path.exists(value):  # noqa: PTH110 (Path.exists raises on a long name)
        return False
    if _SECRET_NAME.search(name):
        return True
    if _TOKEN_NAME.search(name) and not _VOCABULARY_NAME.search(name):
        return len(value) >= 8 and not value.startswith(("<", "["))
    is_random = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}", value)
    return name.lower().endswith("key") and bool(is_random)


def declare(variables: Iterable[str]) -> None:
    """Treat these environment variables as secrets, here and in the processes started from here."""
    if names := {*_declared(), *variables}:
        os.environ[NAMES_VARIABLE] = ",".join(sorted(names))


def in_environment() -> dict[str, str]:
    """Each secret of the environment, by its variable's name."""
    declared = _declared()
    return {
        name: value
        for name, value in os.environ.items()
        if (name in declared and len(value) >= _SHORTEST_DECLARED)
        or (len(value) >= _SHORTEST_GUESSED and is_secret(name, value))
    }


def mask(value: Any) -> Any:
    """Text or JSON values, with `${oc.env:NAME}` in place of each secret of the environment."""
    references = {
        form: f"${{oc.env:{name}}}"
        for name, secret in in_environment().items()
        for form in (secret, repr(secret)[1:-1])  # messages often quote it
    }
    if not references:
        return value
    pattern = re.compile("|".join(map(re.escape, sorted(references, key=len, reverse=True))))

    def masked(part: Any) -> Any:
        if isinstance(part, str):
            return pattern.sub(lambda found: references[found[0]], part)
        if isinstance(part, dict):
            return {key: masked(inner) for key, inner in part.items()}
        if isinstance(part, list | tuple):
            return [masked(inner) for inner in part]
        return part

    return masked(value)


def _declared() -> set[str]:
    return set(filter(None, os.environ.get(NAMES_VARIABLE, "").split(",")))
