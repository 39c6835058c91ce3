"""Merging adapters, with PEFT's own forward pass, unmerged, as the reference."""

import shutil
from pathlib import Path

import peft
import pytest
import tiny
import tokenizers
import torch
from harness import assert_matches, logprobs, statuses, weights_of
from test_hub import hub  # noqa: F401
from test_quantized_sources import VALIDATE, save_gptq

from shardwright import Engine
from shardwright.engines.folder import read_manifest
from shardwright.planning import host

MODEL, ADAPTER = Path("model"), Path("adapter")
CONFIG, WEIGHTS = ADAPTER / "adapter_config.json", ADAPTER / "adapter_model.safetensors"
MERGE = "model.adapter=adapter"
ENDS = ["embed_tokens", "lm_head"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(model, vocab=None, safe=True, **settings):
    """Save an adapter with random values in all that PEFT would train."""
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    config = peft.LoraConfig(
        **{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    )
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    adapted.save_pretrained(ADAPTER, safe, save_embedding_layers="auto" if not vocab else True)
    return adapted


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"safe": False}),
        ("llama", {"use_rslora": True, "layers_to_transform": [1], "target_modules": ["v_proj"]}),
        ("qwen2", {"use_dora": True, "bias": "all"}),
        (
            "llama",
            {
                "rank_pattern": {"0.mlp.up_proj": 1, "up_proj": 7, ".*_proj": 5},
                "alpha_pattern": {r"^model\.layers\.1\..*": 3.5, "q_proj": 30},
            },
        ),
        ("phi3", {"use_dora": True}),
        ("falcon-grouped", {"lora_bias": True}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
        ("gemma3", {"target_modules": ["embed_tokens"], "modules_to_save": ["norm"]}),
        ("llama", {"vocab": 310, "target_modules": [*ENDS, "q_proj"]}),
        ("llama-biased-tied", {"vocab": 310, "modules_to_save": ["lm_head"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("gpt-oss", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]}),
        ("qwen3-moe", {"target_modules": ["gate_proj", "up_proj", "down_proj", "gate"]}),
    ],
)
def test_a_merge_matches_peft(shop, family, settings):
    adapted = train(tiny.save(family, MODEL), **settings)
    with shop.engine(MERGE, "parallel.tp=3", *VALIDATE) as engine:
        assert_matches(engine, adapted)


@pytest.mark.parametrize(
    "settings",
    [
        {"vocab": 310},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_a_head_that_stays_tied(shop, settings):
    adapted = train(tiny.save("llama-biased-tied", MODEL), **settings)
    with shop.engine(MERGE, *VALIDATE) as engine:
        assert engine.manifest.spec.tied
        assert_matches(engine, adapted)


def test_an_export_in_bfloat16_has_pefts_merged_weights(shop):
    tiny.save("gpt2", MODEL, dtype=torch.bfloat16)
    adapted = train(tiny.load(MODEL), fan_in_fan_out=True)
    shop.build(MERGE, *VALIDATE)
    shop.build(MERGE, "pipeline=export", "until=null", "output=exported")
    expected = adapted.merge_and_unload().bfloat16().state_dict()
    for name, found in tiny.load("exported").bfloat16().state_dict().items():
        assert (found != expected[name]).float().mean() < 1e-3  # a last bit may flip a rounding


def test_quantizing_follows_the_merge(shop):
    adapted = train(tiny.save("llama", MODEL))
    ours = shop.build(MERGE, "quantize=int8", "output=ours", *VALIDATE).engine
    adapted.merge_and_unload().save_pretrained("merged")
    with shop.engine("model.source=merged", "quantize=int8") as theirs, Engine.load(ours) as engine:
        tokens = list(range(40))
        assert (logprobs(engine, tokens) - logprobs(theirs, tokens)).abs().max() < 1e-2


def test_an_adapter_on_a_quantized_base(shop):
    adapted = train(save_gptq("llama"), target_modules=["q_proj", "down_proj"])
    with shop.engine(MERGE, "model.dtype=float32", "parallel.tp=2", *VALIDATE) as engine:
        kept = {name.split(".")[1] for name in engine.manifest.scheme.formats}
        assert kept == {"out", "up"}
        assert_matches(engine, adapted)


def test_an_adapter_as_the_source_brings_its_base_and_its_tokenizer(shop, llama):
    adapted = train(llama, vocab=tiny.VOCAB + 1)
    tokenizer = tokenizers.Tokenizer.from_file("model/tokenizer.json")
    tokenizer.add_special_tokens(["<tool>"])
    tokenizer.save("adapter/tokenizer.json")
    shutil.copy(MODEL / "config.json", ADAPTER)  # as some trainers do
    with shop.engine("model.source=adapter", *VALIDATE) as engine:
        assert engine.tokenizer.encode("<tool>") == [tiny.VOCAB]
        assert_matches(engine, adapted)
    assert "Only one can be merged" in shop.refusal("model.source=adapter", MERGE)
    tiny.edit_json(CONFIG, base_model_name_or_path="/moved/away")
    assert "Give the base as model.source" in shop.refusal("model.source=adapter")


def test_adapters_share_the_download_and_a_changed_one_is_merged_anew(shop):
    train(tiny.save("llama", MODEL))
    plain = weights_of(shop.build().engine)
    first = shop.build(MERGE)
    assert statuses(first)["download"] == "cached"
    assert read_manifest(first.engine).adapter.startswith(f"{ADAPTER.absolute()}@")
    before = weights_of(first.engine)
    tiny.edit_json(CONFIG, lora_alpha=5)
    assert weights_of(shop.build(MERGE).engine) not in (plain, before)


def test_an_adapter_on_the_hub(hub, llama):  # noqa: F811
    train(llama)
    hub.files = {path.name: path.read_bytes() for path in ADAPTER.iterdir()}
    for words in (
        ["model.source=model", "model.adapter=owner/tiny@main"],
        ["model.source=owner/tiny"],
    ):
        result = hub.run(*words)
        assert "Merged the adapter owner/tiny." in result.stdout, result.stderr
    assert sorted(hub.fetched) == ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("dora", [False, True])
def test_the_budget_changes_no_byte(shop, monkeypatch, dora):
    train(tiny.save("llama", MODEL), r=24, use_dora=dora)
    expected = weights_of(shop.build(MERGE, "parallel.tp=2").engine)
    monkeypatch.setattr(host, "_pace", lambda *_: host.Streaming(1, 1, threads=1, block_values=20))
    assert weights_of(shop.build(MERGE, "parallel.tp=2", "force=all").engine) == expected


def test_what_cannot_be_merged_is_refused_by_name(shop):
    train(tiny.save("llama", MODEL))
    original = CONFIG.read_text()
    for change, cause in [
        ({"peft_type": "IA3"}, 'peft_type="IA3"'),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"use_new_variant": True}, "use_new_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"rank_pattern": {"(": 2}}, "adapter_config.json cannot be read"),
        ({"r": 5}, "adapter_config.json give (5, 96)"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
    ]:
        CONFIG.write_text(original)
        tiny.edit_json(CONFIG, **change)
        assert cause in shop.refusal(MERGE)
    CONFIG.write_text(original)
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    tiny.edit_weights(WEIGHTS, lambda old: old[name][0].fill_(torch.nan))
    assert "up_proj holds NaN" in shop.refusal(MERGE)
    tiny.edit_weights(WEIGHTS, lambda old: old | {name.replace(".1.", ".2."): old[name].clone()})
    assert "a LoRA for model.layers.2.mlp.up_proj, which the model has no" in shop.refusal(MERGE)
    assert "model is no PEFT adapter" in shop.refusal("model.adapter=model")
