"""Damaged input: each reader gives a clear error, within a cap on memory and processor time."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

from shardwright import ShardwrightError
from shardwright.checkpoints import pickles, safetensors
from shardwright.cli import recipes
from shardwright.engines.folder import open_manifest
from shardwright.models.config import load_config
from shardwright.pipelines.launchers import read_hostfile

EXAMPLES = os.environ.get("SHARDWRIGHT_DAMAGE_EXAMPLES", "30")
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
YARN |= {"rope_theta": 1e4, "beta_fast": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0}
RECIPE = """\
defaults:
  - quantize: int4
model: {source: a folder, rope_scaling: {rope_type: linear, factor: 2}}
parallel: {tp: 2}
launcher: serial
memory:
  host: 2GB  # für alle
pipeline:
  stages:
    mine: {_target_: mine.run, needs: [shard], settings: {tp: "${parallel.tp}"}}
"""


def torment(reader, *paths):
    script = Path(__file__).with_name("damage.py")
    done = subprocess.run(
        [sys.executable, "-P", script, reader, EXAMPLES, *paths],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-20_000:]


def test_headers(tmp_path):
    model = tiny.save("llama", tmp_path / "sharded", shard_size="300KB")
    for name, zipped in (("zip", True), ("legacy", False)):
        model.config.save_pretrained(tmp_path / name)
        path = tmp_path / name / "pytorch_model.bin"
        torch.save(model.state_dict(), path, _use_new_zipfile_serialization=zipped)
    tiny.save_as_meta(tiny.make("llama", num_key_value_heads=2), tmp_path / "meta", 2)
    torment(
        "checkpoint",
        *tmp_path.glob("sharded/model-00001-*"),
        *tmp_path.glob("*/*.index.json"),
        *tmp_path.glob("sharded/generation_config.json"),
        *tmp_path.glob("*/*.bin"),
        *tmp_path.glob("meta/*.00.pth"),
    )


def test_configs(tmp_path):
    for family in ("qwen2", "phi3", "gpt2", "falcon-grouped", "bloom"):
        tiny.save(family, tmp_path / family)
    model = tiny.save("llama", tmp_path / "yarn", rope_parameters=YARN, num_key_value_heads=6)
    tiny.save_as_meta(model, tmp_path / "meta", 2)
    torment("config", *tmp_path.glob("*/config.json"), tmp_path / "meta/params.json")


def test_manifests(shop, llama):
    shard = shop.build("parallel.tp=2").stages["shard"].artifact / "artifact.json"
    (download,) = Path().glob("store/download/*/artifact.json")
    torment("engine", Path("engine/engine.json"))
    torment("artifact", shard, download)


def test_recipes(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    torment("recipe", tmp_path / "recipe.yaml")


def test_an_edited_manifest_is_refused_by_name(shop, llama):
    manifest = shop.build().engine / "engine.json"
    text = manifest.read_text()
    manifest.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert open_manifest(manifest.parent).spec.rope.rope_theta == 10000
    manifest.write_text(text.replace("10000.0", "10001.0"))
    with pytest.raises(ShardwrightError, match=r"engine\.json has been altered"):
        open_manifest(manifest.parent)
    tiny.edit_json(manifest, drop=["checksum"])
    with pytest.raises(ShardwrightError, match="its checksum is missing"):
        open_manifest(manifest.parent)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": YARN | {"beta_fast": 1e308}}),
        ("llama", {"rope_parameters": YARN | {"rope_theta": 1}}),
        ("llama", {"rope_parameters": YARN | {"original_max_position_embeddings": -1}}),
        ("llama", {"partial_rotary_factor": 2**31}),
        ("llama", {"head_dim": 2**24}),
        ("gpt2", {"n_embd": 1}),
    ],
)
def test_values_that_would_overflow(shop, family, changes):
    tiny.save(family, shop.folder / "model")
    tiny.edit_json(shop.folder / "model/config.json", **changes)
    assert "config is not valid" in shop.refusal()


def header(entries):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (load_config, b'{"a": "' + b"x" * (4 << 20) + b'"}', "limit of 4 MiB"),
        (load_config, b'{"a": ' + b"[" * 64 + b"]" * 64 + b"}", "limit of 64 levels"),
        (load_config, b'{"a": ' + b"[" * 100_000, "limit of 64 levels"),
        (safetensors.read_header, header({"__metadata__": "x" * (16 << 20)}), "limit of 16 MiB"),
        (
            safetensors.read_header,
            header({"a": {"dtype": "U8", "shape": [1] * 17, "data_offsets": [0, 0]}}),
            "length <= 16",
        ),
        (pickles.read_header, b"\x80\x02N" + pickle.LONG_BINPUT + b"\xff\xff\xff\x0f.", "memo"),
        (lambda path: recipes.load([str(path)]), b"a: [" + b"1," * 400_000, "20,000 values"),
        (lambda path: recipes.load([str(path)]), b"a: " + b"[" * 100_000, "32 levels"),
        (read_hostfile, b"one\n-oProxyCommand=x\n", "line 2: write HOST"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(tmp_path, read, content, message):
    (path := tmp_path / "file.yaml").write_bytes(content)
    with pytest.raises(ShardwrightError, match=message) as refusal:
        read(path)
    assert str(path) in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_saved_on_windows(tmp_path, encoding):
    for name, text, read in (
        ("recipe.yaml", RECIPE, lambda path: recipes.load([str(path)])),
        ("hosts", "one:2\n\ntwo slots=3 # new\n", read_hostfile),
    ):
        (path := tmp_path / name).write_text(text)
        clean = read(path)
        path.write_text(text, encoding, newline="\r\n")
        assert read(path) == clean
