"""Pin the source, and fetch the one set of files that is needed."""

from typing import Any

from shardwright.checkpoints import source as sources
from shardwright.engines.artifacts import SOURCE, Inputs
from shardwright.pipelines.context import Context
from shardwright.pipelines.graph import Survey
from shardwright.system.files import write_json


def survey(inputs: Inputs, memory: int, source: str, revision: str | None) -> Survey:
    return Survey(identity=sources.identify(source, revision))


def run(context: Context, source: str, revision: str | None) -> dict[str, Any]:
    fetched = sources.fetch(source, revision, context.progress)
    context.watch([*fetched.paths, *(fetched.adapter.paths if fetched.adapter else ())])
    write_json(context.output / SOURCE, fetched)
    return {
        "revision": fetched.revision,
        "format": fetched.selection.format,
        "bytes": sum(path.stat().st_size for path in fetched.paths),
    }
