"""Checkpoints as users really have them: in other formats, incomplete, damaged or hostile."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from harness import assert_matches, statuses, weights_of
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardwright import ShardwrightError
from shardwright.checkpoints import pickles, safetensors

MODEL, WEIGHTS = Path("model"), Path("model/model.safetensors")
INDEX = MODEL / "model.safetensors.index.json"


def as_bin(model, **options):
    WEIGHTS.unlink()
    torch.save(model.state_dict(), MODEL / "pytorch_model.bin", **options)


def shards(shop):
    tiny.save("llama", shop.folder / "model", shard_size="300KB")
    return sorted(MODEL.glob("*.safetensors"))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bin_gives_the_same_bytes_as_safetensors(shop, family, zipped):
    model = tiny.save(family, MODEL)
    expected = weights_of(shop.build("parallel.tp=2").engine)
    as_bin(model, _use_new_zipfile_serialization=zipped)
    assert weights_of(shop.build("parallel.tp=2").engine) == expected


def test_sharded_bin_whose_tensors_share_one_storage(shop, llama):
    WEIGHTS.unlink()
    state = llama.state_dict()
    flat = torch.cat([tensor.flatten() for tensor in state.values()]).split(
        [t.numel() for t in state.values()]
    )
    views = [(name, part.view_as(state[name])) for name, part in zip(state, flat, strict=True)]
    for number in (1, 2):
        torch.save(dict(views[number - 1 :: 2]), MODEL / f"pytorch_model-0000{number}-of-00002.bin")
    with shop.engine() as engine:
        assert_matches(engine, llama)


@pytest.mark.parametrize("words", ["parallel.pp=2", "parallel.tp=2", "quantize=int8 parallel.pp=2"])
def test_a_tied_head_is_the_embedding(shop, words):
    model = tiny.save("llama-biased-tied", MODEL)
    assert "lm_head.weight" not in safetensors.read_header(WEIGHTS)
    with shop.engine(*words.split(), "until=validate") as engine:
        assert_matches(engine, model, tolerance=0.3 if "int8" in words else 1e-3)


def test_a_tied_config_with_a_head_of_its_own(shop, llama):
    tiny.edit_json(MODEL / "config.json", tie_word_embeddings=True)
    with shop.engine() as engine:
        assert_matches(engine, llama)


def test_an_untied_model_with_no_head(shop, llama):
    tiny.edit_weights(WEIGHTS, lambda tensors: tensors.pop("lm_head.weight"))
    assert "lacks lm_head.weight" in shop.refusal()
    assert not Path("store/shard").exists()


def test_an_absent_shard(shop):
    (absent := shards(shop)[1]).unlink()
    assert absent.name in shop.refusal()
    INDEX.unlink()
    assert absent.name in shop.refusal()


def test_a_tensor_in_two_shards(shop):
    first, *_, last = shards(shop)
    name = next(iter(safetensors.read_header(first)))
    tiny.edit_weights(last, lambda tensors: tensors | {name: torch.ones(2)})
    assert f"{name} is in both" in shop.refusal()


def test_a_stale_index(shop):
    files = shards(shop)
    INDEX.write_text(json.dumps({"weight_map": {"x": "model-00001-of-00009.safetensors"}}))
    with shop.engine() as engine:
        assert_matches(engine, tiny.make("llama"))
    files[0].unlink()
    assert "stale" in shop.refusal()


def test_a_second_build_leaves_nothing_of_the_first(shop, llama):
    shop.build("parallel.tp=3")
    with shop.engine("parallel.tp=2") as engine:
        assert_matches(engine, llama)
    assert sorted(os.listdir("engine")) == ["engine.json", "rank-0", "rank-1", "tokenizer"]
    assert not list(Path().glob(".engine*"))


def test_a_folder_that_is_not_ours_is_never_overwritten(shop, llama):
    assert "is model.source" in shop.refusal("output=model")
    shop.build()
    Path("engine/notes.txt").write_text("mine")
    assert "notes.txt" in shop.refusal("parallel.tp=2")
    assert Path("engine/notes.txt").read_text() == "mine"


def test_one_format_is_chosen(shop, llama):
    for name in (
        "pytorch_model.bin",
        "consolidated.00.pth",
        "consolidated.safetensors",
        "optimizer.pt",
        "training_args.bin",
    ):
        (MODEL / name).write_text("never read")
    assert shop.build().stages["download"].metrics["format"] == "safetensors"


@pytest.mark.parametrize(
    ("family", "buffer"),
    [("llama", "layers.0.self_attn.rotary_emb.inv_freq"), ("gpt2", "h.0.attn.bias")],
)
def test_bare_names_and_saved_buffers(shop, family, buffer):
    model = tiny.save(family, MODEL)
    bare = lambda name: name.removeprefix("model.").removeprefix("transformer.")  # noqa: E731
    tiny.edit_weights(
        WEIGHTS,
        lambda old: {bare(k): v for k, v in old.items()} | {buffer: torch.ones(1, 1, 4, 4).bool()},
    )
    with shop.engine() as engine:
        assert_matches(engine, model)
    tiny.edit_weights(WEIGHTS, lambda old: old | {"layers.7.extra.weight": torch.ones(2)})
    assert "layers.7.extra.weight" in shop.refusal()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "model.safetensors",
            b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "Git LFS pointer",
        ),
        ("model.safetensors", None, "truncated"),
        ("model.safetensors", b"", "truncated"),
        ("pytorch_model.bin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("pytorch_model.bin", None, "truncated"),
        ("config.json", b"<!DOCTYPE html><html></html>", "web page"),
        ("config.json", b'{"model_type": "llama",', "cannot be read"),
    ],
)
def test_files_that_are_not_what_they_say(shop, llama, name, content, cause):
    if name.endswith("bin"):
        as_bin(llama)
    (MODEL / name).write_bytes((MODEL / name).read_bytes()[:-5000] if content is None else content)
    message = shop.refusal()
    assert name in message
    assert cause in message


def test_files_saved_on_windows(shop, llama):
    for path in MODEL.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with shop.engine() as engine:
        assert_matches(engine, llama, engine.tokenizer.encode("The ferry left the harbour."))


def test_float8_weights_with_no_scales(shop, llama):
    name = "model.layers.0.mlp.up_proj.weight"
    tiny.edit_weights(WEIGHTS, lambda old: old | {name: old[name].to(torch.float8_e4m3fn)})
    assert "stored as float8_e4m3fn" in shop.refusal()
    tiny.edit_json(MODEL / "config.json", quantization_config={"quant_method": "gptq"})
    assert "stored as float8_e4m3fn" in shop.refusal()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_cannot_run_code(shop, llama, zipped):
    WEIGHTS.unlink()
    torch.save(
        {"x": MakesAFolder()}, MODEL / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    assert "mkdir" in shop.refusal()
    assert not Path("ran").exists()


def test_remote_code_is_not_run(shop, llama):
    (MODEL / "custom.py").write_text("import os; os.mkdir('ran')")
    tiny.edit_json(
        MODEL / "config.json",
        auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"},
        note="${oc.env:HOME}",
    )
    shop.build("until=validate")
    assert not Path("ran").exists()


def test_an_index_cannot_point_outside(shop):
    shutil.move(shards(shop)[0], "outside.safetensors")
    INDEX.write_text(json.dumps({"weight_map": {"x": "../outside.safetensors"}}))
    assert "points outside" in shop.refusal()


def test_a_changed_source_is_noticed(shop, llama):
    shop.build()
    before = WEIGHTS.stat()
    tiny.edit_weights(WEIGHTS, lambda tensors: tensors["model.norm.weight"].mul_(2))
    os.utime(WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert set(statuses(shop.build()).values()) == {"ran"}


@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy"])
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(edits=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_header_is_read_or_refused(tmp_path, kind, edits):
    path, state = tmp_path / "weights", {"a": torch.ones(3, 40), "b": torch.ones(5)}
    if kind == "safetensors":
        tiny.save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=kind == "zip")
    data = bytearray(path.read_bytes())
    for place, byte in edits:
        data[place] = byte
    path.write_bytes(data)
    try:
        header = (safetensors if kind == "safetensors" else pickles).read_header(path)
    except ShardwrightError as error:
        assert str(path) in str(error)
    else:
        assert all(0 <= stored.offset <= len(data) for stored in header.values())


def notes(record):
    return " ".join(record.metrics("convert")["notes"])


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "module.{}".format,
        "module._orig_mod.{}".format,
        lambda name: name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn"),
    ],
)
def test_a_trainers_names(shop, llama, rename):
    expected = weights_of(shop.build().engine)
    tiny.edit_weights(WEIGHTS, lambda tensors: {rename(n): t for n, t in tensors.items()})
    assert weights_of(shop.build().engine) == expected


def test_an_unknown_prefix_is_named(shop, llama):
    tiny.edit_weights(WEIGHTS, lambda tensors: {f"policy.{n}": t for n, t in tensors.items()})
    assert "without the prefix policy.model." in shop.refusal()


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_beside_the_weights(shop, llama, name):
    shop.build()
    (MODEL / name).write_text("{}")
    assert f"adapter ({name})" in shop.refusal()


@pytest.mark.parametrize("part", ["lora_A.weight", "lora_B.default.weight", "base_layer.weight"])
def test_an_adapter_among_the_weights(shop, llama, part):
    extra = {f"model.layers.0.self_attn.q_proj.{part}": torch.ones(2, 96)}
    tiny.edit_weights(WEIGHTS, lambda tensors: tensors | extra)
    assert "merge_and_unload" in shop.refusal()


def test_a_stale_index_is_mentioned(shop, llama):
    assert "stale" not in notes(shop.build())
    INDEX.write_text(json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors"}}))
    assert "model.safetensors.index.json is stale" in notes(shop.build())


def test_untying_is_said_and_can_be_overridden(shop, llama):
    tiny.edit_json(MODEL / "config.json", tie_word_embeddings=True)
    assert "Using the stored head" in notes(shop.build())
    llama.lm_head.weight = llama.model.embed_tokens.weight
    with shop.engine("model.overrides.tie_word_embeddings=true") as engine:
        assert_matches(engine, llama)
    assert "Did you mean 'rms_norm_eps'" in shop.refusal("model.overrides.rms_norm_esp=1")
