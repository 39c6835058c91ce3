"""Splitting, rounding and packing."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from harness import assert_matches, logprobs, weights_of
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shardwright.checkpoints import raw
from shardwright.formats import floats
from shardwright.formats.dequantize import dequantize, pack
from shardwright.formats.weights import WeightFormat
from shardwright.kernels import linear
from shardwright.models.attention import Attention
from shardwright.models.layer import LayerSpec
from shardwright.models.layout import rank_layouts
from shardwright.models.mlp import Mlp
from shardwright.models.norms import NormSpec
from shardwright.models.parallel import Parallel
from shardwright.models.spec import ModelSpec
from shardwright.planning import host
from shardwright.quantization import rounding

quick = settings(max_examples=150, derandomize=True, deadline=None)
sizes = st.integers


@quick
@given(
    sizes(1, 9),
    sizes(1, 71),
    sizes(1, 20000),
    sizes(1, 999),
    sizes(1, 40),
    sizes(1, 16),
    sizes(1, 8),
)
def test_everything_has_exactly_one_owner(kv_heads, group, width, vocab, layers, tp, pp):
    heads = kv_heads * group
    assume(tp <= min(heads, width) and pp <= layers)
    attention = Attention(heads=heads, kv_heads=kv_heads, head_dim=4)
    mlp, norm = Mlp(width=width, activation="silu", gated=True), NormSpec("rms", 1e-5)
    layer = LayerSpec(mixer=attention, feed_forward=mlp, norm=norm)
    spec = ModelSpec(
        family="x", layers=(layer,) * layers, hidden=8, vocab=vocab, context=8, final_norm=norm
    )
    ranks = rank_layouts(spec, Parallel(tp, pp))
    stage, stages = ranks[:tp], [rank.layers for rank in ranks[::tp]]
    assert [layer for own in stages for layer in own] == list(range(layers))
    assert max(map(len, stages)) - min(map(len, stages)) <= 1
    split = [(*attention.rank_heads(rank.tp), mlp.rank_features(rank.tp)) for rank in stage]
    assert [head for own, _, _ in split for head in own] == list(range(heads))
    assert [column for _, _, own in split for column in own] == list(range(width))
    assert [token for rank in stage for token in rank.vocab][:vocab] == list(range(vocab))
    for own_heads, own_kv_heads, columns in split:
        served = Counter(head // group for head in own_heads)
        assert list(served) == list(own_kv_heads)
        assert len(set(served.values())) == 1
        assert columns


def test_impossible_layouts_list_the_possible(shop, llama):
    assert "parallel.tp from 1 to 6" in shop.refusal("parallel.tp=7")
    assert "parallel.pp from 1 to 2" in shop.refusal("parallel.pp=3")
    assert "such as 16, 32" in shop.refusal("quantize=int4", "quantize.group_size=64")


def test_padding_is_never_sampled(shop, llama):
    with shop.engine("parallel.tp=6") as engine:
        answers = engine.generate([[1]] * 8, temperature=100, max_tokens=60, ignore_eos=True)
    assert tiny.VOCAB - 20 < max(max(answer.token_ids) for answer in answers) < tiny.VOCAB


@pytest.mark.parametrize(
    "scheme", ["quantize=int8", "quantize=int8 quantize.group_size=32", "quantize=int4"]
)
def test_the_layout_does_not_change_quantized_weights(shop, scheme):
    """At tp=6 each rank has 16 columns of a group of 32, and a copy of a KV head and its bias."""
    tiny.save("qwen2", shop.folder / "model", num_key_value_heads=2)
    results = []
    for tp in (1, 2, 6):
        with shop.engine(*scheme.split(), f"parallel.tp={tp}") as engine:
            results.append(logprobs(engine, list(range(40))))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["none", "int8", "int4", "fp8"])
@pytest.mark.parametrize("family", ["gpt2", "falcon-grouped"])
def test_the_block_size_never_changes_a_byte(shop, monkeypatch, family, method):
    tiny.save(family, shop.folder / "model", dtype=torch.float16)
    words = (f"quantize={method}", "parallel.tp=3")
    expected = weights_of(shop.build(*words).engine)
    monkeypatch.setattr(host, "_pace", lambda *_: host.Streaming(1, 1, threads=1, block_values=700))
    monkeypatch.setattr(raw, "_WORTH_A_SEEK", 200)
    monkeypatch.setattr(raw, "_MOST_GAP_BYTES", 1000)
    assert weights_of(shop.build(*words, "force=all").engine) == expected


@quick
@given(
    st.sampled_from([("int8", None), ("int8", 8), ("int4", 8), ("fp8", None)]),
    st.sampled_from(["float32", "float16", "bfloat16"]),
    sizes(0, 999),
    st.floats(-2, 2),
)
def test_rounding_is_within_a_step(form, dtype, seed, exponent):
    format = WeightFormat(*form, scale_dtype=dtype)
    block = (np.random.default_rng(seed).normal(size=(5, 32)) * 10**exponent).astype(np.float32)
    block[1], block[2, :8] = 0, 0
    scales = rounding.find_scales(rounding.find_peaks(block, format), format)
    values = rounding.quantize(block.copy(), scales, format)
    back = dequantize(format, pack(format, values), scales)
    step = abs(floats.to_float32(scales)).repeat(32 // scales.shape[1], 1)
    assert not back[block == 0].any()
    allowed = abs(block) / 15 + step / 500 if format.element == "fp8" else 1.01 * step
    assert (abs(back - block) <= allowed).all()
    stored = torch.from_numpy(pack(format, values)).view(getattr(torch, format.storage))
    as_floats = torch.from_numpy(floats.to_float32(scales))
    assert np.array_equal(linear.dequantize(format.element, stored, as_floats), back)


def test_float_conversions_agree_with_torch():
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = every_half[np.isfinite(every_half)]
    assert np.array_equal(floats.to_float32(finite), finite.astype(np.float32))
    values = torch.cat([torch.from_numpy(finite).float(), torch.randn(50_000) * 100]).clamp(
        -448, 448
    )
    assert np.array_equal(
        floats.from_float32(values.numpy(), "bfloat16"), values.bfloat16().view(torch.uint16)
    )
    codes = floats.to_fp8(values.numpy().copy())
    assert np.array_equal(codes, values.to(torch.float8_e4m3fn).view(torch.uint8))
    assert np.array_equal(floats.from_fp8(codes), values.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("method", ["none", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_source_that_is_not_finite(shop, method, value):
    tiny.save("llama", shop.folder / "model", dtype=torch.bfloat16)
    name = "model.layers.1.mlp.down_proj.weight"
    tiny.edit_weights(
        Path("model/model.safetensors"), lambda tensors: tensors[name][5, 7].fill_(value)
    )
    assert "layers.1.mlp.down_proj.weight holds NaN or infinity" in shop.refusal(
        f"quantize={method}"
    )


def test_data_parallel_replicas_share_their_files(shop, llama):
    single = weights_of(shop.build().engine)
    with shop.engine("parallel.dp=3") as engine:
        assert_matches(engine, llama)
        idle = engine.free_pages
        assert len({tuple(a.token_ids) for a in engine.generate([[1, 2]] * 7, temperature=0)}) == 1
        assert engine.free_pages == idle
    assert weights_of("engine") == single
