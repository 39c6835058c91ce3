"""Feed a reader damaged files, in a process of its own with capped memory and processor time.

python damage.py READER EXAMPLES FILE...
"""

import json
import resource
import sys
import tempfile
from pathlib import Path

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from shardwright import ShardwrightError
from shardwright.checkpoints import convert, source
from shardwright.cli import recipes
from shardwright.engines.folder import open_manifest
from shardwright.models.config import Corrections
from shardwright.models.layout import rank_layouts
from shardwright.models.parallel import Parallel
from shardwright.pipelines.store import ArtifactDir
from shardwright.planning import plan
from shardwright.system import files
from shardwright.tokenization import conversion

MEMORY_BYTES = 1 << 30
SECONDS_A_FILE = 5


def nested(depth):
    return [nested(depth - 1)] if depth else []


ODD = [None, True, 0, -1, 1, 3, 2**24, 2**31, 2**64, 10**400, 0.0, -2.5, 1e308, 1e-308, "", "x"]
ODD += ["../x", "/etc", "\0", "n" * 5000, "${oc.env:HOME}", "${", [], {}, [0], [[1]], [2**40] * 3]
ODD += [[1] * 50_000, {"_target_": "os.abort"}, {"rope_type": "yarn"}, nested(40), nested(200)]
GONE = object()


def places(value):
    """Every (container, key) in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@st.composite
def changed_values(draw, original):
    value = json.loads(original)
    spots = list(places(value))
    for index in draw(st.sets(st.integers(0, len(spots) - 1), min_size=1, max_size=2)):
        container, key = spots[index]
        if (new := draw(st.sampled_from([*ODD, GONE]))) is not GONE:
            container[key] = new
        elif isinstance(container, dict):
            container[f"{key}x"] = container.pop(key)
    return json.dumps(value).encode()


@st.composite
def changed_bytes(draw, original):
    """In the first or last few kilobytes, where formats keep their structure."""
    data, reach = bytearray(original), min(len(original), 3000)
    for _ in range(draw(st.integers(1, 3))):
        place = draw(st.integers(-min(reach, 500), reach - 1))
        data[place] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.none() | st.none() | st.integers(0, reach))])


def damaged(path):
    original = path.read_bytes()
    if path.suffix == ".safetensors":
        end = 8 + int.from_bytes(original[:8], "little")
        reshaped = changed_values(original[8:end]).map(
            lambda header: len(header).to_bytes(8, "little") + header + original[end:]
        )
        return reshaped | changed_bytes(original)
    if path.suffix in (".json", ".yaml"):
        text = json.dumps(yaml.safe_load(original)) if path.suffix == ".yaml" else original
        return changed_values(text) | changed_bytes(original)
    return changed_bytes(original)


def checkpoint(path):
    """What download and convert do, and what later stages derive from their output."""
    found = source.fetch(str(path.parent), None, None)
    opened = convert.open_checkpoint(found, Corrections())
    with tempfile.TemporaryDirectory() as copies:
        conversion.convert(found.folder, found.extras, opened.config, found.name, Path(copies))
    files.write_json(kept := path.parent.with_suffix(".views"), opened)
    spec = files.read_json(kept, convert.Checkpoint).spec
    for view in opened.views.values():
        assert all(0 <= piece.offset < piece.file.stat().st_size for piece in view.pieces)
    derive(spec)


def config(path):
    """What a run does with the config before any stage."""
    model = plan.source_model(replace(RECIPE, model=replace(RECIPE.model, source=str(path.parent))))
    plan.plan(RECIPE, ["shard", "validate"], model)
    checkpoint(path)


def derive(spec):
    rank_layouts(spec, Parallel())
    for rope in spec.ropes:
        assert all(0 <= turn < float("inf") for turn in rope.frequencies(2 * spec.context))


def engine(path):
    manifest = open_manifest(path.parent)
    assert 1 <= manifest.parallel.world <= 1 << 30
    assert min(manifest.limits.max_batch_size, manifest.limits.max_seq_len) > 0
    derive(manifest.spec)
    return manifest


def artifact(path):
    ArtifactDir(path.parent).read()
    return ArtifactDir(path.parent).find()


def recipe(path):
    recipes.load([str(path)])


def torment(read, path, examples):
    original, intact, refusals = path.read_bytes(), read(path), []
    sealed = b'"checksum"' in original

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(damaged(path))
    def is_read_or_refused(data):
        path.write_bytes(data)
        used = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        resource.setrlimit(resource.RLIMIT_CPU, (int(used) + SECONDS_A_FILE + 1, -1))
        try:
            result = read(path)
        except ShardwrightError as error:
            assert "MemoryError" not in str(error)
            refusals.append(error)
        else:
            assert not sealed or result in (intact, None)

    try:
        is_read_or_refused()
    finally:
        path.write_bytes(original)
    assert refusals, f"nothing was refused of {path}"


if __name__ == "__main__":
    RECIPE = recipes.load(["device=cpu"])
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for name in sys.argv[3:]:
        torment(globals()[sys.argv[1]], Path(name), int(sys.argv[2]))
