"""gptq, awq and smoothquant, and the choice of what is quantized."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import torch
from harness import CALIBRATION, assert_matches, logprobs, weights_of
from safetensors.torch import load_file

from shardwright import ShardwrightError
from shardwright.calibration import smoothing, solving
from shardwright.calibration.layers import Calibrator
from shardwright.formats.weights import WeightFormat
from shardwright.planning import calibration
from shardwright.validation.samples import DEFAULT_TEXT

WEIGHTS = Path("model/model.safetensors")
CHECKED = (*CALIBRATION, "until=validate", "validate.window=64", "validate.max_length=128")


def kl(shop, *words):
    return shop.build(*CHECKED, *words).stages["validate"].metrics["kl"]


def unbalance(tensors):
    """As in trained models, a few channels are much more active than the rest."""
    for name, tensor in tensors.items():
        if tensor.ndim == 1 and name.endswith("weight") and any(map(str.isdigit, name)):
            tensor[::16] *= 6
            tensor /= 2


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_every_family_loses_less_than_with_plain_rounding(shop, family):
    tiny.save(family, shop.folder / "model", tokenizer=True)
    tiny.edit_weights(WEIGHTS, unbalance)
    plain = kl(shop, "quantize=int4")
    assert kl(shop, "quantize=gptq", "parallel.tp=2", "parallel.pp=2") < 0.5 * plain
    assert kl(shop, "quantize=awq") < 0.8 * plain
    assert kl(shop, "quantize=smoothquant", "parallel.tp=3") < 0.1 * plain


@pytest.mark.parametrize(
    "family", ["llama-biased-tied", "gpt2", "falcon-one-norm", "qwen3", "gemma3"]
)
def test_scaling_alone_changes_no_output(shop, family, monkeypatch):
    """The float model with the scaled vectors and matrices is the source's model."""
    model, seen = tiny.save(family, shop.folder / "model", tokenizer=True), []
    run_layer = Calibrator._run_float

    def twice(self, weights):
        inputs, scaled = self._float_stream, {name: one.clone() for name, one in weights.items()}
        found = run_layer(self, weights)
        before, self._float_stream = self._float_stream, inputs
        formats = dict.fromkeys(found.magnitudes, self._result.scheme.distinct_formats[0])
        smoothing.smooth(self._spec.layers[self._layer], scaled, found.magnitudes, formats)
        seen.append(not torch.equal(scaled["out.weight"], weights["out.weight"]))
        run_layer(self, scaled)
        torch.testing.assert_close([*self._float_stream], [*before], atol=1e-4, rtol=0)
        return found

    monkeypatch.setattr(Calibrator, "_run_float", twice)
    shop.build("quantize=smoothquant", *CALIBRATION)
    assert seen == [True] * model.config.num_hidden_layers


def test_feedback_is_the_published_algorithm():
    """Against the update of the GPTQ paper, which takes the inverse Hessian column by column."""
    torch.manual_seed(0)
    x = torch.randn(400, 96) @ (torch.eye(96) + torch.randn(96, 96) / 8)
    weight, grid = torch.randn(12, 96), solving.Quantizer(WeightFormat("int4", 32, "float32"))
    sums, scales = x.T @ x, grid.round_to_nearest(weight).scales
    curvature = solving.Hessian.of(sums)  # which damps `sums`
    left, inverse = weight.double(), sums.double().inverse()
    expected = torch.empty(12, 96, dtype=torch.int8)
    for column in sums.diagonal().argsort(descending=True).tolist():
        step = scales[:, column // 32]
        expected[:, column] = (left[:, column] / step).round().clamp(-8, 7)
        shares = inverse[column] / inverse[column, column]
        left -= (left[:, column] - expected[:, column] * step).outer(shares)
        inverse -= inverse[:, column].outer(shares)
    assert torch.equal(grid.gptq(weight, scales, curvature).values, expected)


@pytest.mark.parametrize("method", ["gptq", "awq", "smoothquant"])
def test_resuming_and_spilling_change_no_byte(shop, method, monkeypatch):
    tiny.save("qwen2", shop.folder / "model", True, torch.bfloat16, num_hidden_layers=4)
    words = (f"quantize={method}", *CALIBRATION)
    expected, write, written = weights_of(shop.build(*words).engine), Calibrator.write_layer, []

    def interrupted(self, path, layer):
        if layer >= 2 and not Path("went-on").exists():
            raise ShardwrightError("interrupted")
        written.append(layer)
        return write(self, path, layer)

    monkeypatch.setattr(Calibrator, "write_layer", interrupted)
    monkeypatch.setattr(calibration, "spills", lambda *_: True)
    assert "interrupted" in shop.refusal(*words, "store=other", "output=other-engine")
    Path("went-on").touch()
    assert weights_of(shop.build(*words, "store=other").engine) == expected
    assert written == [0, 1, 2, 3]


def test_zero_rows_and_dead_channels(shop, llama):
    def deaden(tensors):
        tensors["model.layers.0.input_layernorm.weight"][5] = 0
        tensors["model.layers.0.mlp.up_proj.weight"][7] = 0

    tiny.edit_weights(WEIGHTS, deaden)
    source = load_file(WEIGHTS)["model.layers.0.self_attn.q_proj.weight"][:, 5]
    shop.build("quantize=smoothquant", *CHECKED)
    layer = load_file("engine/rank-0/layer-000.safetensors")
    kept = layer["qkv.weight"][:96, 5] * layer["qkv.scale"][:96, 0]
    torch.testing.assert_close(kept, source, atol=0.005, rtol=0)
    assert not layer["up.weight"][160 + 7].any()
    for method in ("gptq", "awq"):
        shop.build(f"quantize={method}", *CHECKED)
        assert (load_file("engine/rank-0/layer-000.safetensors")["up.weight"][167] == 0x88).all()


def test_a_singular_hessian_is_damped_and_then_given_up(shop, llama):
    indefinite = torch.tensor([[1.0, 1.05], [1.05, 1.0]])
    assert solving.Hessian.of(indefinite).damping == 0.1
    name = "model.layers.1.post_attention_layernorm.weight"
    tiny.edit_weights(WEIGHTS, lambda tensors: tensors[name].zero_())
    remarks = shop.build("quantize=gptq", *CHECKED).stages["quantize"].metrics["remarks"]
    assert remarks == {
        f"layer-001.{module}.weight": "singular Hessian: rounded plainly"
        for module in ("gate", "up", "down")
    }


def test_a_source_that_is_not_finite(shop, llama):
    name = "model.layers.1.mlp.up_proj.weight"
    tiny.edit_weights(WEIGHTS, lambda tensors: tensors[name][1, 2].fill_(torch.nan))
    assert "layers.1.mlp.up_proj.weight holds NaN" in shop.refusal("quantize=awq", *CALIBRATION)


def test_each_kind_of_file_gives_the_same_weights(shop, llama):
    text = DEFAULT_TEXT.read_text().strip()
    paragraphs = text.split("\n\n")
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    lines = "".join(json.dumps({"id": 1, "text": p}) + "\r\n\r\n" for p in paragraphs)
    Path("a b.jsonl").write_bytes(b"\xef\xbb\xbf" + lines.encode())
    chats = (json.dumps({"messages": [{"role": "user", "content": p}]}) for p in paragraphs)
    Path("chats.jsonl").write_text("\n".join(chats))
    pyarrow.parquet.write_table(pyarrow.table({"body": [*paragraphs, None]}), "rows.parquet")
    words = ("quantize=smoothquant", *CALIBRATION[1:])
    expected = weights_of(shop.build(*words, CALIBRATION[0]).engine)
    for name in ("windows.txt", "a b.jsonl", "chats.jsonl", "rows.parquet"):
        column = ["quantize.column=body"] * name.endswith("parquet")
        record = shop.build(*words, f"quantize.calibration={name}", *column)
        assert weights_of(record.engine) == expected
    Path("windows.txt").write_text(text[:900])
    assert weights_of(shop.build(*words, "quantize.calibration=windows.txt").engine) != expected


def test_bad_calibration_data(shop, llama):
    assert "For example: quantize.calibration=" in shop.refusal("quantize=gptq")
    assert "is not a file" in shop.refusal("quantize=gptq", "quantize.calibration=absent.txt")
    assert not Path("store").exists()
    for name, content, cause in [
        ("a.txt", " \n", "too little text"),
        ("a.jsonl", "", "too little text"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "Line 2 of"),
        ("a.jsonl", '{"txet": "a"}', "Did you mean 'txet'"),
        ("a.jsonl", '{"text": 3}', "neither text"),
        ("a.jsonl", '{"input_ids": [1, 9999]}', "outside the vocabulary"),
        ("a.parquet", "words", "cannot be read as Parquet"),
        ("a.jsonl.gz", "words", "Convert it"),
    ]:
        Path(name).write_text(content)
        assert cause in shop.refusal("quantize=awq", f"quantize.calibration={name}")


def test_token_ids_need_no_tokenizer(shop):
    tiny.save("llama", shop.folder / "model")
    assert "must hold token ids" in shop.refusal("quantize=awq", *CALIBRATION)
    Path("ids.jsonl").write_text(f"{json.dumps({'input_ids': list(range(100))})}\n" * 3)
    record = shop.build("quantize=awq", "quantize.calibration=ids.jsonl", "quantize.window=64")
    assert record.stages["quantize"].metrics["calibration_tokens"] == 256


@pytest.mark.parametrize("method", ["int4", "fp8", "gptq", "smoothquant"])
def test_leaving_matrices_out_and_quantizing_the_head(shop, method):
    tiny.save("llama-biased-tied", shop.folder / "model", tokenizer=True)
    words = (f"quantize={method}", 'quantize.ignore=["*.down","layer-000.k"]', "quantize.head=true")
    record = shop.build(*words, "parallel.tp=2", *CHECKED)
    kinds = [load_file(f"engine/rank-1/layer-00{n}.safetensors").keys() for n in (0, 1)]
    scaled = [{name for name in names if name.endswith("scale")} for names in kinds]
    assert scaled == [{"out.scale", "up.scale"}, {"qkv.scale", "out.scale", "up.scale"}]
    assert load_file("engine/rank-1/head.safetensors")["logits.weight"].element_size() == 1
    errors = record.stages["quantize"].metrics["relative_errors"]
    assert len(errors) == 3 + 6 + 1
    assert all(0 < error < 0.5 for error in errors.values())


def test_leaving_everything_out_gives_the_float_model(shop, llama):
    with shop.engine("quantize=gptq", *CALIBRATION, 'quantize.ignore=["*"]') as engine:
        assert_matches(engine, llama)
    assert "matches no matrix" in shop.refusal("quantize=int8", "quantize.ignore=[down_proj]")


def test_the_layout_does_not_change_calibrated_weights(shop, llama):
    results = []
    for tp in (1, 6):
        record = shop.build("quantize=gptq", *CALIBRATION, f"parallel.tp={tp}")
        with shop.engine("quantize=gptq", *CALIBRATION, f"parallel.tp={tp}") as engine:
            results.append(logprobs(engine, list(range(40))))
    assert record.stages["quantize"].status == "cached"
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
