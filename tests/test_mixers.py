"""Families with Gated DeltaNet, latent attention or unlike heads, beyond the usual contract."""

import re
from types import SimpleNamespace

import pytest
import tiny
import tiny_mixers
import torch
from harness import assert_close_when_rounded, assert_matches, logprobs
from test_configs import llama, spec_of
from test_runtime import GREEDY, prompts

from shardwright import Engine, ShardwrightError
from shardwright.engines.manifest import Limits
from shardwright.models.layout import rank_layouts
from shardwright.models.parallel import Parallel
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.kv_cache import KVCache

VALIDATED = ("until=validate", "validate.window=70", "validate.max_length=256")


def wrapped(model_type, text):
    return {
        "model_type": model_type,
        "text_config": text,
        "tie_word_embeddings": "gemma" in model_type,
    }


QWEN_27B = wrapped(
    "qwen3_5", llama(None, 5120, 17408, 64, 24, 4, 248320, linear_num_value_heads=48)
)
QWEN_397B = llama(None, 4096, None, 60, 32, 2, 248320, linear_num_value_heads=64, num_experts=512)
QWEN_397B |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
KIMI = llama("kimi_k2", 7168, 18432, 61, 64, 64, 163840, n_routed_experts=384, n_group=1)
KIMI |= {"topk_group": 1, "first_k_dense_replace": 1}
GEMMA = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
GEMMA_31B = GEMMA | llama(None, 5376, 21504, 60, 32, 16, 262144, num_global_key_value_heads=4)
GEMMA_26B = GEMMA | llama(None, 2816, 2112, 30, 16, 8, 262144, num_global_key_value_heads=2)
GEMMA_26B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
GEMMA_26B |= {"moe_intermediate_size": 704}


@pytest.mark.parametrize(
    ("count", "config"),
    [
        (26_895_998_464, QWEN_27B),
        (34_660_610_688, wrapped("qwen3_5_moe", {})),
        (396_346_350_336, wrapped("qwen3_5_moe", QWEN_397B)),
        (79_674_391_296, {"model_type": "qwen3_next"}),
        (671_026_404_352, {"model_type": "deepseek_v3"}),
        (1_026_408_209_408, wrapped("kimi_k25", KIMI)),
        (30_697_345_280, wrapped("gemma4", GEMMA_31B)),
        (25_233_141_760, wrapped("gemma4", GEMMA_26B)),
        (23_572_403_200, wrapped("mistral3", llama("ministral3", 5120, 32768, 40, 32, 8, 131072))),
    ],
)
def test_the_published_parameter_count(count, config):
    assert spec_of(config).parameter_count == count


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "deepseek_v32"}, "deepseek_v32"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "index_topk"),
        ({"model_type": "kimi_k2", "scoring_func": "softmax"}, "scoring_func"),
        (wrapped("gemma4", {}), "per-layer embeddings"),
        (wrapped("gemma4", GEMMA | {"num_kv_shared_layers": 18}), "num_kv_shared_layers=18"),
        (wrapped("mistral3", {"model_type": "mistral4"}), "mistral4"),
        (wrapped("qwen3_5", {"output_gate_type": "sigmoid"}), "output_gate_type"),
        ({"model_type": "qwen3_next", "layer_types": ["mamba"] * 48}, "mamba"),
    ],
)
def test_a_relative_that_needs_more_is_refused_by_name(config, named):
    with pytest.raises(ShardwrightError, match=named):
        spec_of(config)


def test_recurrent_states_share_the_caches_memory():
    spec, spare = spec_of(QWEN_27B), 16 << 30
    limits, (layout,) = Limits(256, 32768, 8192), rank_layouts(spec, Parallel())
    config = CacheConfig.of(SimpleNamespace(spec=spec, limits=limits, parallel=Parallel()))
    pages, cache = config.pages_within(layout, spare), KVCache(config, layout, torch.device("meta"))
    cache.allocate(pages)
    states, kv = cache.layers[0].matrices, cache.layers[3].kv
    assert 48 * states[0].nbytes == 144 << 20
    held = [tensor.untyped_storage().nbytes() for tensor in (states, kv)]
    assert 0.99 * spare < sum(held) == config.total_bytes(layout, pages) <= spare
    assert min(held) > 0.4 * spare


@pytest.mark.parametrize("family", [*tiny_mixers.CONFIGS, "mistral"])
def test_as_published(shop, family):
    model, config = tiny.make(family), (tiny.CONFIGS | tiny.RECENT)[family]
    tiny_mixers.save_as_published(family, model, config, shop.folder / "model")
    (shop.folder / "model/model-00002-of-00002.safetensors").unlink()  # it need not be downloaded
    with shop.engine("parallel.tp=2", "parallel.pp=2", *VALIDATED) as engine:
        assert_matches(engine, model)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "deepseek-v3", "gemma4-moe", "ministral3"])
def test_in_the_wrapper_that_transformers_saves(shop, family):
    wrapper = tiny_mixers.wrapped(family, tiny.make(family))
    wrapper.save_pretrained(shop.folder / "model")
    with shop.engine(*VALIDATED) as engine:
        assert_matches(engine, wrapper)


def to_block_fp8(tensors):
    """As Qwen and DeepSeek publish it. Returns the float weights that it stands for."""
    exact = dict(tensors)
    for name, weight in exact.items():
        if re.search(r"(_proj|_mqa|_qkvz?|_z)\.weight$", name):
            padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 128))
            scales = padded.unfold(0, 128, 128).unfold(1, 128, 128).abs().amax((2, 3)) / 448
            scales *= 2 ** torch.randint(3, scales.shape)  # so that another block's scale shows
            spread = torch.kron(scales, torch.ones(128, 128))[: len(weight)]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], exact[name] = scales, tensors[name].float() * spread
    return exact


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3-next", "deepseek-v3"])
def test_a_source_in_block_fp8(shop, family):
    """Rows are picked by head, and DeepSeek's latent ends in half a block."""
    sizes = [key for key in tiny.RECENT[family] if re.search("_dim$|_rank$|mediate_size$", key)]
    changes = dict.fromkeys(sizes, 128) | {"hidden_size": 128, "intermediate_size": 256}
    changes |= {"mlp_only_layers": [0, 1], "first_k_dense_replace": 2, "qk_rope_head_dim": 64}
    folder = shop.folder / "model"
    model = tiny.save(family, folder, **changes)
    tiny.edit_weights(
        folder / "model.safetensors", lambda tensors: model.load_state_dict(to_block_fp8(tensors))
    )
    blocks = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    tiny.edit_json(folder / "config.json", quantization_config=blocks)
    with shop.engine("parallel.tp=2", *VALIDATED) as engine:
        assert engine.manifest.scheme.formats["layer-000.out.weight"].element == "fp8"
        assert_close_when_rounded(engine, model)


@pytest.mark.parametrize(
    ("family", "layout", "changes"),
    [
        ("qwen3.5", "parallel.tp=5 parallel.pp=2", {"attention_bias": True}),
        ("deepseek-v3", "parallel.tp=4", {"q_lora_rank": None, "rope_interleave": False}),
        ("gemma4-moe", "parallel.tp=5", {"attention_k_eq_v": False}),
    ],
)
def test_heads_that_do_not_divide(shop, family, layout, changes):
    model = tiny.save(family, shop.folder / "model", **changes)
    with shop.engine(*layout.split(), "limits.max_batch_tokens=24") as engine:
        assert_matches(engine, model)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3", "gemma4"])
def test_caches_of_8_bits(shop, family):
    dense = {"first_k_dense_replace": 2}  # a rounding could change a token's experts
    model = tiny.save(family, shop.folder / "model", **dense if family == "deepseek-v3" else {})
    folder, tokens = shop.build().engine, prompts(100)[0]
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for kv_dtype, tolerance in [("int8", 0.02), ("fp8", 0.1)]:
        with Engine.load(folder, kv_dtype=kv_dtype) as engine:
            assert 1e-4 < (logprobs(engine, tokens) - expected).abs().mean() < tolerance


def assert_greedy(model, prompt, answer):
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + answer.token_ids])).logits[0]
    best = logits[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert answer.token_ids == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def record_steps(engine, monkeypatch):
    steps, executor = [], engine._replicas._executor
    submit = executor.submit
    monkeypatch.setattr(executor, "submit", lambda *both: (steps.append(both[1]), submit(*both)))
    return steps


@pytest.mark.parametrize("layout", ["parallel.tp=2 parallel.pp=2", "ahead"])
def test_recurrent_states_under_preemption_chunking_and_reused_slots(shop, layout, monkeypatch):
    model = tiny.save("qwen3.5", shop.folder / "model", num_hidden_layers=3)
    asked = prompts(110, 50, 60, 1, 2, 65)
    words = ["limits.max_seq_len=192", "limits.max_batch_tokens=48"]
    with shop.engine(*words, *layout.split() * ("=" in layout), cache_pages=6) as engine:
        engine._replicas._max_in_flight += layout == "ahead"
        steps = record_steps(engine, monkeypatch)
        answers = engine.generate(asked, max_tokens=80, **GREEDY)
    slots = [new.state_slot for step in steps for new in step.new_requests]
    assert len(slots) > len(asked) > len(set(slots))  # some were preempted, and slots were reused
    for prompt, answer in zip(asked, answers, strict=True):
        assert_greedy(model, prompt, answer)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3"])
def test_a_shared_prefix_is_computed_once_or_twice(shop, family, monkeypatch):
    """A state has a snapshot where a prompt ended, and then where a second one branched off."""
    model = tiny.save(family, shop.folder / "model")
    common, *tails = prompts(130, 70, 71, 9, 5)
    first = common + tails[0]
    asked = [first, first, common + tails[1], common + tails[2], first + tails[3]]
    skipped = []
    with shop.engine() as engine:
        steps = record_steps(engine, monkeypatch)
        for prompt in asked:
            steps.clear()
            assert_greedy(model, prompt, *engine.generate([prompt], max_tokens=4, **GREEDY))
            skipped.append(steps[0].tokens[1, 0])
    assert skipped == [0, 192, 0 if family == "qwen3.5" else 128, 128, 192]


def test_replicas_of_a_hybrid_under_real_mpi(real):
    model = tiny.save("qwen3.5-moe", real.folder / "model")
    asked = prompts(3, 70, 20, 130)
    with real.engine("parallel.dp=2") as engine:
        answers = engine.generate(asked * 2, max_tokens=5, **GREEDY)
    for prompt, answer in zip(asked * 2, answers, strict=True):
        assert_greedy(model, prompt, answer)
