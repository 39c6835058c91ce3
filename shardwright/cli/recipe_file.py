"""Reading a recipe's YAML, within limits on its size and depth."""

from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf

from shardwright.system import files
from shardwright.system.errors import ShardwrightError

_MAX_BYTES = 1 << 20
_MAX_NODES = 20_000
_MAX_DEPTH = 32
_EVENTS_PER_NODE = 3  # its key, its start and its end


def read(path: Path) -> dict[str, Any]:
    """The recipe's values, with their interpolations unresolved."""
    text = files.read_text(path, _MAX_BYTES)
    try:
        _check_written_size(text, path)
        _check_expanded_size(yaml.compose(text, yaml.SafeLoader), path)
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(text)))
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise ShardwrightError(f"{path} is not valid YAML: {cause}") from None


def _check_written_size(text: str, path: Path) -> None:
    """Stop at the limits, without parsing the rest."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if count > _EVENTS_PER_NODE * _MAX_NODES or depth > _MAX_DEPTH:
            raise _past_the_limit(path)


def _check_expanded_size(root: yaml.Node | None, path: Path) -> None:
    """Aliases let a short file stand for an enormous one, so count what it expands to."""
    if not isinstance(root, yaml.MappingNode | None):
        raise ShardwrightError(f"{path} is not a recipe: it should hold `key: value` lines.")
    level = [root]
    count = 0
    for _ in range(_MAX_DEPTH):
        collections = [node.value for node in level if isinstance(node, yaml.CollectionNode)]
        count += sum(map(len, collections))
        if count > _MAX_NODES:
            break
        items = (item for collection in collections for item in collection)
        level = [item[1] if isinstance(item, tuple) else item for item in items]
        if not level:
            return
    raise _past_the_limit(path)


def _past_the_limit(path: Path) -> ShardwrightError:
    return ShardwrightError(
        f"{path} is past the limit of {_MAX_NODES:,} values or {_MAX_DEPTH} levels."
    )
