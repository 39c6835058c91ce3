"""The contract: every family, on every layout, gives transformers' log-probabilities."""

import json
import math
from dataclasses import replace

import pytest
import tiny
import torch
from harness import assert_close_when_rounded, assert_matches, logprobs

from shardwright.models.families.llama import Llama

LAYOUTS = ["parallel.tp=1", "parallel.tp=2", "parallel.pp=2"]
TOKENS = torch.randint(tiny.VOCAB, (70,), generator=torch.Generator().manual_seed(0)).tolist()
FULL_HEADS = {"num_key_value_heads": 6, "use_sliding_window": False}


def validated(shop, *words):
    metrics = shop.build("until=validate", "validate.window=70", *words).stages["validate"].metrics
    assert metrics["logit_error"] < 1e-4
    return metrics["reference"]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_family(shop, family):
    model = tiny.save(family, shop.folder / "model")
    for layout in LAYOUTS:
        with shop.engine(layout) as engine:
            assert_matches(engine, model)
    assert validated(shop).endswith(type(model).__name__)


@pytest.mark.parametrize("family", tiny.RECENT)
def test_recent_family(shop, family):
    """As transformers saves it, and with the stacked experts that it holds in memory."""
    model = tiny.save(family, shop.folder / "model")
    model.save_pretrained(shop.folder / "fused", save_original_format=False)
    for words in ([], ["parallel.tp=2", "parallel.pp=2"], ["model.source=fused", "parallel.tp=3"]):
        with shop.engine(*words) as engine:
            assert_matches(engine, model)
    assert validated(shop, "validate.max_length=128").endswith(type(model).__name__)


@pytest.mark.parametrize("tp", [3, 4, 5, 6])
@pytest.mark.parametrize(
    "family", ["llama-biased-tied", "falcon-alibi", "bloom", "falcon-multi-query"]
)
def test_sizes_that_do_not_divide(shop, family, tp):
    model = tiny.save(family, shop.folder / "model", num_hidden_layers=3)
    with shop.engine(f"parallel.tp={tp}", "parallel.pp=2") as engine:
        assert_matches(engine, model)


def test_alibi_with_40_heads(shop):
    model = tiny.save("bloom", shop.folder / "model", num_attention_heads=40, hidden_size=160)
    with shop.engine("parallel.tp=3") as engine:
        assert_matches(engine, model)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama-biased-tied", "parallel.tp=2 parallel.pp=2"),
        ("falcon-grouped", "parallel.dp=2 parallel.tp=2"),
        ("gpt2", "parallel.tp=3"),
    ],
)
def test_under_real_mpi(real, family, layout):
    model = tiny.save(family, real.folder / "model")
    prompts = [TOKENS[:length] for length in (3, 70, 20, 9, 41)]
    with real.engine(*layout.split()) as engine:
        assert_matches(engine, model)
        answers = engine.generate(prompts, max_tokens=6, temperature=0, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        greedy = model(torch.tensor([prompt + answer.token_ids])).logits[0].argmax(-1)
        assert answer.token_ids == greedy[len(prompt) - 1 : -1].tolist()


SHORT = {"original_max_position_embeddings": 32}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "yarn": {"factor": 4.0, **SHORT},
    "longrope": {
        "short_factor": [1 + n / 9 for n in range(8)],
        "long_factor": [1.0 + n for n in range(8)],
        **SHORT,
    },
}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scaling(shop, kind):
    rope = {"rope_type": kind, "rope_theta": 500.0, **ROPES[kind]}
    context = 32 if kind == "dynamic" else 128
    model = tiny.save(
        "llama", shop.folder / "model", rope_parameters=rope, max_position_embeddings=context
    )
    with shop.engine("limits.max_seq_len=128", "limits.max_batch_tokens=16") as engine:
        assert_matches(engine, model, TOKENS[:20])
        assert_matches(engine, model, TOKENS)
    assert validated(shop, "limits.max_seq_len=128")


def test_corrections_to_a_config(shop):
    tiny.save("llama", shop.folder / "model")
    model = tiny.load(
        "model", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}
    )
    words = [
        "model.rope_theta=1e6",
        "model.rope_scaling={type: linear, factor: 2}",
        "model.vocab_size=290",
    ]
    with shop.engine(*words, "parallel.tp=2") as engine:
        assert engine.manifest.spec.vocab == 290
        assert_matches(engine, model)
    assert validated(shop, *words)


@pytest.mark.parametrize("kind", ["RefinedWebModel", "RefinedWeb"])
def test_falcons_older_spelling(shop, kind):
    model = tiny.save(
        "falcon-grouped" if kind == "RefinedWeb" else "falcon-multi-query", shop.folder / "model"
    )
    newer = (
        "num_hidden_layers",
        "num_attention_heads",
        "num_kv_heads",
        "new_decoder_architecture",
        "num_ln_in_parallel_attn",
    )
    older = {"n_layer": 2, "n_head": 6} | ({"n_head_kv": 2} if kind == "RefinedWeb" else {})
    tiny.edit_json(shop.folder / "model/config.json", drop=newer, model_type=kind, **older)
    with shop.engine("parallel.tp=2") as engine:
        assert_matches(engine, model)
    assert validated(shop).endswith("FalconForCausalLM")


@pytest.mark.parametrize(("files", "embedding_axis"), [(1, 1), (3, 1), (3, 0), (6, 0)])
def test_metas_files(shop, files, embedding_axis):
    model = tiny.make("llama")
    tiny.save_as_meta(model, shop.folder / "model", files, embedding_axis)
    for layout in LAYOUTS:
        with shop.engine(layout) as engine:
            assert_matches(engine, model)
    assert "equivalent of meta-llama" in validated(shop)


def test_baichuan_7b_is_a_llama(shop):
    model = tiny.make("llama", num_key_value_heads=6)
    tiny.save_as_baichuan(model, shop.folder / "model", "BaiChuanForCausalLM")
    for layout in LAYOUTS:
        with shop.engine(layout) as engine:
            assert_matches(engine, model)
    assert "equivalent of baichuan" in validated(shop)


def baichuan2_13b(model, tokens):
    """The publisher's definition: no rope, ALiBi, and a head whose rows have length 1."""
    slopes = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])  # for 6 heads
    at = torch.arange(len(tokens))
    mask = (slopes[:, None, None] * at).where(at[:, None] >= at, -torch.inf)
    x = model.model.embed_tokens(torch.tensor(tokens))
    for layer in model.model.layers:
        normed, attention = layer.input_layernorm(x), layer.self_attn
        q, k, v = (
            p(normed).unflatten(1, (6, -1)).transpose(0, 1)
            for p in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        mixed = (q @ k.mT / math.sqrt(q.shape[-1]) + mask).softmax(-1) @ v
        x = x + attention.o_proj(mixed.transpose(0, 1).flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return (
        model.model.norm(x) @ torch.nn.functional.normalize(model.lm_head.weight).T
    ).log_softmax(-1)


def test_baichuan2_13b(shop):
    model = tiny.make("llama", num_key_value_heads=6, hidden_size=24, vocab_size=125696)
    tiny.save_as_baichuan(model, shop.folder / "model", "BaichuanForCausalLM")
    for layout in LAYOUTS:
        with shop.engine(layout) as engine:
            torch.testing.assert_close(
                logprobs(engine, TOKENS), baichuan2_13b(model, TOKENS), atol=1e-3, rtol=0
            )
    assert "ALiBi" in validated(shop)


def test_qwen1_is_a_qwen2_within_its_trained_length(shop):
    model = tiny.make("qwen2", **FULL_HEADS)
    tiny.save_as_qwen1(model, shop.folder / "model", seq_length=128)
    for layout in LAYOUTS:
        with shop.engine(layout) as engine:
            assert_matches(engine, model)


def test_qwen1_past_its_trained_length(shop):
    """70 tokens on a length of 32 give alpha = 7, and queries grow by log(position, 32)."""
    rope = {"rope_type": "default", "rope_theta": 10000 * 7 ** (16 / 14)}
    model = tiny.make("qwen2", **FULL_HEADS, rope_parameters=rope)
    growth = torch.tensor([[max(math.log(position, 32), 1)] for position in range(1, 71)])
    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(lambda module, inputs, q: q * growth)
    tiny.save_as_qwen1(model, shop.folder / "model", seq_length=32)
    with shop.engine("parallel.tp=2") as engine:
        assert_matches(engine, model)
    assert "log-n" in validated(shop)


def test_baichuan_with_a_resized_vocabulary(shop):
    model = tiny.make("llama", num_key_value_heads=6, hidden_size=24, vocab_size=125700)
    tiny.save_as_baichuan(model, shop.folder / "model", "BaichuanForCausalLM")
    assert "model.overrides.norm_head=true" in shop.refusal()
    record = shop.build("model.overrides.norm_head=true")
    assert 'Inferred position_embedding="alibi"' in record.metrics("convert")["notes"][0]
    tiny.edit_json(shop.folder / "model/config.json", z_loss_weight=0)
    for words in (["model.overrides.norm_head=true"], [], ["model.vocab_size=125696"]):
        with shop.engine(*words) as engine:
            model.resize_token_embeddings(engine.manifest.spec.vocab)
            torch.testing.assert_close(
                logprobs(engine, TOKENS), baichuan2_13b(model, TOKENS), atol=1e-3, rtol=0
            )


def test_baichuans_positions_can_be_overridden(shop):
    model = tiny.make("llama", num_key_value_heads=6)
    tiny.save_as_baichuan(model, shop.folder / "model", "BaichuanForCausalLM")
    tiny.edit_json(shop.folder / "model/config.json", max_position_embeddings=512)
    assert "position_embedding to rope or alibi" in shop.refusal()
    with shop.engine("model.overrides.position_embedding=rope") as engine:
        assert_matches(engine, model)


def test_layers_that_differ_in_every_size(shop, monkeypatch):
    """No family has such layers yet, so a Llama's second layer is swapped for another Llama's."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
    model, other = tiny.make("llama"), tiny.make("llama", head_dim=16, **sizes)
    model.model.layers[1] = other.model.layers[1]
    model.save_pretrained(shop.folder / "model")
    uniform = Llama.spec

    def unlike(self, config):
        spec, second = uniform(self, config), uniform(self, config | sizes).layers[1]
        return replace(spec, layers=(spec.layers[0], second))

    monkeypatch.setattr(Llama, "spec", unlike)
    for layout in LAYOUTS:
        with shop.engine(layout) as engine:
            assert_matches(engine, model)
    ids = shop.folder / "ids.jsonl"
    ids.write_text(json.dumps({"input_ids": TOKENS * 10}))
    with shop.engine("quantize=smoothquant", f"quantize.calibration={ids}") as engine:
        assert_close_when_rounded(engine, model)
