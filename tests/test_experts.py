"""Mixtures of experts: the layouts that they are published in, and how ranks split them."""

import json
import re
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from harness import assert_close_when_rounded, assert_matches, logprobs, weights_of
from safetensors.torch import load_file, save_file

from shardwright.kernels.operands import Routing
from shardwright.models.config import Corrections
from shardwright.models.experts import Experts
from shardwright.models.parallel import TPRank
from shardwright.validation.empty_model import empty_model

WEIGHTS = Path("model/model.safetensors")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def one_by_one(state, names=PROJECTIONS):
    """From transformers' stacked experts."""
    tensors = {}
    for name, tensor in state.items():
        parent, _, last = name.rpartition(".")
        if not parent.endswith(".experts"):
            tensors[name] = tensor
            continue
        for number, matrix in enumerate(tensor):
            parts = (
                {names[2]: matrix}
                if last == "down_proj"
                else dict(zip(names, matrix.chunk(2), strict=False))
            )
            tensors |= {f"{parent}.{number}.{key}.weight": part for key, part in parts.items()}
    return tensors


def renamed(state, *pairs):
    for old, new in pairs:
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


ON_THE_HUB = {
    "mixtral": lambda state: renamed(
        one_by_one(state, ("w1", "w3", "w2")), (".mlp.", ".block_sparse_moe.")
    ),
    "qwen2-moe": one_by_one,
    "qwen3-moe": one_by_one,
    "glm4-moe": one_by_one,
    "granite-moe": lambda state: renamed(
        state,
        ("experts.gate_up_proj", "input_linear.weight"),
        ("experts.down_proj", "output_linear.weight"),
        ("router.weight", "router.layer.weight"),
    ),
    "gpt-oss": dict,
}


def save_as_published(family, folder):
    """With the config's keys as the tiny model gives them, which saving would respell."""
    model = tiny.make(family)
    tensors = {name: one.clone() for name, one in ON_THE_HUB[family](model.state_dict()).items()}
    tiny.write(folder, tiny.RECENT[family] | {"torch_dtype": "float32"}, tensors)
    return model


@pytest.mark.parametrize("family", ON_THE_HUB)
def test_the_hubs_layout(shop, family):
    model = save_as_published(family, shop.folder / "model")
    with shop.engine("parallel.tp=2", "parallel.pp=2") as engine:
        assert_matches(engine, model)
    checked = ("until=validate", "validate.window=64", "validate.max_length=128")
    published = weights_of(shop.build("quantize=int4", "parallel.tp=2", *checked).engine)
    model.save_pretrained("fused", save_original_format=False)
    fused = shop.build("model.source=fused", "quantize=int4", "parallel.tp=2")
    assert weights_of(fused.engine) == published


@pytest.mark.parametrize(
    ("family", "tp", "whole"),
    [("gpt-oss", 5, True), ("gpt-oss", 2, False), ("glm4-moe", 6, True), ("mixtral", 6, False)],
)
def test_ranks_take_whole_experts_or_a_part_of_each(shop, family, tp, whole):
    model = tiny.save(family, shop.folder / "model")
    with shop.engine(f"parallel.tp={tp}") as engine:
        experts = engine.manifest.spec.layers[1].experts
        assert (len(experts.rank_share(TPRank(0, tp))[1]) == experts.width) == whole
        assert_matches(engine, model)


@pytest.mark.parametrize(("count", "width"), [(128, 768), (8, 14336), (32, 2880), (256, 2048)])
def test_every_weight_of_real_shapes_is_on_one_rank(count, width):
    experts = Experts(count=count, width=width, activation="silu", routing=Routing(top_k=2))
    for tp in range(1, 17):
        held = torch.zeros(count, width)
        for rank in range(tp):
            own, features = experts.rank_share(TPRank(rank, tp))
            held[own.start : own.stop, features.start : features.stop] += 1
            assert features.start % 64 == 0
            assert 0 < len(own) * len(features) < count * (width / tp + 128)  # even, to a group
        assert (held == 1).all()


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_rounded_weights_are_the_same_in_every_layout(shop, method):
    tiny.save("gpt-oss", shop.folder / "model")
    results = []
    for layout in ("parallel.tp=1", "parallel.tp=4", "parallel.tp=5", "parallel.dp=2"):
        with shop.engine(f"quantize={method}", layout) as engine:
            results.append(logprobs(engine, list(range(40))))
    torch.testing.assert_close(results[1:], results[:1] * 3, atol=1e-3, rtol=0)


def test_routers_keep_their_precision(shop):
    model = tiny.save("glm4-moe", shop.folder / "model")
    shop.build("quantize=fp8", "model.dtype=bfloat16")
    layer, gate = load_file("engine/rank-0/layer-001.safetensors"), model.model.layers[1].mlp.gate
    assert torch.equal(layer["router.weight"], gate.weight)
    assert torch.equal(layer["router_correction.weight"], gate.e_score_correction_bias)
    assert layer["expert_up.weight"].dtype == torch.float8_e4m3fn
    with shop.engine("quantize=int8", "model.dtype=bfloat16") as engine:
        assert_close_when_rounded(engine, model)


def test_experts_do_not_stay_resident_on_a_cpu(shop):
    """A layer that is used once, as when validate streams it, keeps none of its file's pages."""
    tiny.save("qwen3-moe", shop.folder / "model", num_experts=64, num_hidden_layers=1)
    with shop.engine("device=cpu") as engine:
        engine.generate([list(range(200))], max_tokens=1)
        maps = psutil.Process().memory_maps()
    (layer,) = (
        one
        for one in maps
        if one.path.endswith("layer-000.safetensors") and str(shop.folder) in one.path
    )
    assert layer.size > 2_000_000
    assert layer.rss < layer.size / 10


def test_a_multi_token_head_is_left_out_with_its_file(shop):
    model = save_as_published("glm4-moe", shop.folder / "model")
    tensors, files = load_file(WEIGHTS), [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    head = [name.replace("layers.1.", "layers.2.") for name in tensors if "layers.1." in name]
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(96, 192)
    save_file(tensors, f"model/{files[0]}")
    WEIGHTS.unlink()  # and the second file is never written
    places = dict.fromkeys(tensors, files[0]) | dict.fromkeys(head, files[1])
    Path("model/model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (note,) = (note for note in shop.build().metrics("convert")["notes"] if "Left out" in note)
    assert f"the multi-token head ({len(head) + 1} tensors)" in note
    with shop.engine() as engine:
        assert_matches(engine, model)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda state, name: state.pop(name), r"lacks layers.1.mlp.experts.4.up_proj.weight"),
        (lambda state, name: state.update({name: state[name][1:]}), r"experts.4.up_proj.* shape"),
        (lambda state, name: state.update({name: state[name].half()}), "is not stored like"),
        (lambda state, name: state[name][0].fill_(torch.nan), r"layers.1.mlp.experts.*NaN"),
        (
            lambda state, name: state.update({name.replace(".4.", ".6."): state[name].clone()}),
            r"holds layers.1.mlp.experts.6.up_proj",
        ),
    ],
)
def test_a_damaged_expert_is_named(shop, damage, cause):
    tiny.save("qwen3-moe", shop.folder / "model")
    tiny.edit_weights(
        WEIGHTS, lambda state: damage(state, "model.layers.1.mlp.experts.4.up_proj.weight")
    )
    assert re.search(cause, shop.refusal())


def test_configs_that_do_not_fit(shop):
    tiny.save("granite-moe", shop.folder / "model")
    assert "the config gives (4, 96)" in shop.refusal("model.overrides.num_local_experts=4")
    assert "cannot give 9 for each token" in shop.refusal("model.overrides.num_experts_per_tok=9")


def test_the_reference_does_not_allocate_a_layers_experts():
    """These would take 4 TB."""
    sizes = {"num_experts": 4096, "moe_intermediate_size": 1 << 20, "num_hidden_layers": 1}
    model = empty_model(tiny.RECENT["qwen3-moe"] | sizes, Corrections(), 301, torch.device("cpu"))
    assert model.model.layers[0].mlp.experts.gate_up_proj.is_meta
    assert not any(buffer.is_meta for buffer in model.buffers())
