"""Recognising a token or a password that is written out in a config."""

import os
import re
from collections.abc import Iterator

_PASSWORD_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|authorization"
    r"|(api|access|secret|private|account)[_-]?key)$",
    re.IGNORECASE,
)
_TOKEN_NAME = re.compile(r"token$", re.IGNORECASE)
_VOCABULARY_NAME = re.compile(
    r"(bos|eos|eot|pad|unk|sep|cls|mask|start|stop|end|special|image)[_-]?token$", re.IGNORECASE
)
_AMBIGUOUS_NAME = re.compile(r"(^|[_.-])(key|pass|auth|pat)$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_KNOWN_FORMAT = re.compile(
    r"(?<![A-Za-z0-9])("
    r"(hf|gh[opsu]|api_org)_[A-Za-z0-9]{20,}"
    r"|(sk|xox[abp]|glpat|nvapi|github_pat)[-_][\w-]{0,40}[A-Za-z0-9]{16}[\w-]*"
    r"|AKIA[A-Z0-9]{16}|Bearer [\w.~+/=-]{12,}|-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*"
    r")|(?<=://)[^/\s:@]*:[^/\s@]+(?=@)"  # the user and password of a URL
)
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]+)=['\"]?([^\s&'\"]+)")
_FLAG_OR_VARIABLE = re.compile(r"-[\w-]+|[A-Z][A-Z\d_]+")
_DEFAULT_VALUE = re.compile(r"\$\{\s*oc\.env:\w+,\s*(?!null\b)([^${}]+)\}")
_INTERPOLATION = re.compile(r"\$\{[^{}]*\}")


def is_credential(name: str, value: str) -> bool:
    """Judge by the name of a key or a variable. A path and a tokenizer's token are none."""
    if _PASSWORD_NAME.search(name):
        plausible = len(value) >= 4
    elif _TOKEN_NAME.search(name) and not _VOCABULARY_NAME.search(name):
        plausible = len(value) >= 8 and not value.startswith(("<", "["))
    else:
        plausible = bool(_AMBIGUOUS_NAME.search(name) and _RANDOM.fullmatch(value))
    return plausible and not _is_path(value)


def find(config: object) -> Iterator[tuple[str, str]]:
    """Each credential in unresolved, JSON-like data, with its dotted key."""
    for key, name, text in leaves(config):
        if _is_path(text):
            continue
        text = _DEFAULT_VALUE.sub(r"\1", text)
        literal = _INTERPOLATION.sub("", text)
        if literal == text and is_credential(name, text):
            yield key, text
        yield from ((key, found[0]) for found in _KNOWN_FORMAT.finditer(literal))
        for inner_name, value in _ASSIGNMENT.findall(literal):
            if is_credential(inner_name, value):
                yield key, value


def leaves(value: object, key: str = "", name: str = "") -> Iterator[tuple[str, str, str]]:
    """The dotted key, the name and the text of each string and integer in JSON-like data."""
    if isinstance(value, dict):
        for inner, part in value.items():
            yield from leaves(part, f"{key}.{inner}" if key else str(inner), str(inner))
    elif isinstance(value, list | tuple):
        for previous, item in zip(["", *value], value, strict=False):
            # In a command line such as [-genv, HF_TOKEN, VALUE], a word names the next.
            is_name = isinstance(previous, str) and _FLAG_OR_VARIABLE.fullmatch(previous)
            yield from leaves(item, key, previous if is_name else name)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield key, name, str(value)


def _is_path(text: str) -> bool:
    return os.path.exists(text)  # noqa: PTH110 (Path.exists raises on a long name)
