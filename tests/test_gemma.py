"""Gemma 3 as it is published: a text model inside a multimodal wrapper, most of it sliding."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from harness import assert_matches
from test_configs import GEMMA3_27B

from shardwright.cli import plan

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def save_wrapper(**options):
    text = tiny.make("gemma3")
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(), vision_config=VISION, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained("model", **options)
    return transformers.Gemma3ForConditionalGeneration.from_pretrained("model")


@pytest.mark.parametrize("as_on_the_hub", [True, False])
def test_the_wrapper(shop, as_on_the_hub):
    model = save_wrapper(save_original_format=as_on_the_hub)
    record = shop.build("until=validate", "validate.window=70", "parallel.tp=2")
    (note,) = [note for note in record.metrics("convert")["notes"] if "vision tower" in note]
    assert note.startswith("Left out")
    assert record.metrics("validate")["logit_error"] < 1e-4
    with shop.engine("parallel.tp=2") as engine:
        assert_matches(engine, model)


def test_the_wrapper_exports_as_a_text_model(shop):
    model = save_wrapper()
    shop.build("pipeline=export", "until=null", "output=exported")
    exported, tokens = tiny.load("exported"), torch.arange(3, 50)[None]
    assert type(exported).__name__ == "Gemma3ForCausalLM"
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits, atol=1e-5, rtol=0)


def test_corrections_reach_only_the_full_layers(shop):
    save_wrapper()
    words = ("model.rope_theta=500", "model.rope_scaling={rope_type: linear, factor: 2}")
    with shop.engine(*words, "until=validate", "validate.window=70") as engine:
        sliding, full = (layer.mixer.rope for layer in engine.manifest.spec.layers)
    assert (sliding.rope_theta, sliding.rope_type) == (1e4, "default")
    assert (full.rope_theta, full.factor) == (500, 2)


def test_the_planned_cache_of_the_27b_at_128k(shop, capsys):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(GEMMA3_27B))
    words = ["model.source=model", "device=cpu", "limits.max_seq_len=131072", "until=convert"]
    plan.main([*words, "store=store", "--json"])
    result = json.loads(capsys.readouterr().out)
    full_length_layers = 62 * 131072 * 2 * 16 * 128 * 2
    assert result["cache_tokens"] == 131072
    assert result["gpu_bytes"]["kv_cache"] < full_length_layers / 4
