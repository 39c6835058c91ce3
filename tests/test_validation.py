"""validate passes a sound engine, and says where a faulty one goes wrong."""

import json
import math
from itertools import cycle
from pathlib import Path

import faults
import pytest
import tiny
import torch
import transformers
import vocabularies
from harness import CALIBRATION, statuses

from shardwright.engines import sharding
from shardwright.engines.folder import read_manifest
from shardwright.runtime.prompts import Prompts
from shardwright.stages import benchmark, validate
from shardwright.system import hub
from shardwright.validation.samples import DEFAULT_TEXT
from shardwright.validation.text import check_text

SCHEMES = [
    "quantize=none",
    "quantize=int8",
    "quantize=int4",
    "quantize=fp8",
    "quantize=gptq",
    "quantize=awq",
    "quantize=smoothquant",
    "limits.kv_dtype=int8",
    "limits.kv_dtype=fp8",
]


@pytest.mark.parametrize(
    ("scheme", "dtype"), list(zip(SCHEMES, cycle(["float32", "float16", "bfloat16"])))
)
def test_one_wrong_tensor_fails(shop, llama, monkeypatch, scheme, dtype):
    words = (
        scheme,
        f"model.dtype={dtype}",
        "parallel.tp=2",
        "until=validate",
        "validate.window=96",
        "validate.max_length=64",
        *CALIBRATION,
    )
    assert shop.build(*words).stages["validate"].metrics["top1_agreement"] > 0.3
    write_part = sharding.write_part

    def write_wrongly(path, *arguments, **options):
        write_part(path, *arguments, **options)
        if path.parts[-2:] == ("rank-1", "layer-001.safetensors"):
            tiny.edit_weights(
                path, lambda old: old | {"down.weight": old["down.weight"].roll(1, 0)}
            )

    monkeypatch.setattr(sharding, "write_part", write_wrongly)
    message = shop.refusal(*words, "force=shard", "output=wrong")
    assert "In layer 1 on rank 1, the feed-forward part is off" in message
    assert not Path("wrong").exists()


def test_the_metrics_are_those_of_transformers(shop, llama):
    Path("text.txt").write_bytes(
        b"\xef\xbb\xbf" + DEFAULT_TEXT.read_bytes().replace(b"\n", b"\r\n")
    )
    words = (
        "quantize=int4",
        "until=validate",
        "validate.text=text.txt",
        "validate.window=50",
        "validate.windows=3",
    )
    metrics = shop.build(*words).stages["validate"].metrics
    with shop.engine(*words) as engine:
        windows = torch.tensor(engine.tokenizer.encode(DEFAULT_TEXT.read_text())[:150]).view(3, 50)
        ours = torch.stack(
            [torch.from_numpy(next(engine.logits(w.tolist()))) for w in windows]
        ).log_softmax(-1)
    theirs = llama(windows, labels=windows)
    kl = (
        torch.nn.functional.kl_div(
            ours, theirs.logits.log_softmax(-1), log_target=True, reduction="sum"
        )
        / 150
    )
    assert metrics["reference_perplexity"] == pytest.approx(math.exp(theirs.loss.item()), rel=1e-4)
    assert metrics["kl"] == pytest.approx(kl.item(), rel=1e-3)
    assert metrics["top1_agreement"] == pytest.approx(
        (ours.argmax(-1) == theirs.logits.argmax(-1)).float().mean()
    )
    assert "validate.max_kl" in shop.refusal(
        *words, f"validate.max_kl={kl / 2:.6f}", "output=other"
    )
    Path("text.txt").write_text("Another text altogether.")
    assert shop.build(*words).stages["validate"].status == "ran"


def test_an_engine_that_does_not_fit_is_streamed(shop, llama, monkeypatch):
    monkeypatch.setattr(validate, "can_hold_probes", lambda *arguments: False)
    monkeypatch.setattr(benchmark, "engine_fits", lambda *arguments: False)
    stages = shop.build("until=null", "parallel.tp=2", "parallel.pp=2").stages
    assert stages["validate"].metrics["streamed"]
    assert stages["validate"].metrics["decode_error"] < 1e-4
    assert stages["benchmark"].status == "skipped"
    assert "does not fit" in stages["benchmark"].reason


QUICK = ("until=validate", "validate.window=16", "validate.max_length=64")


@pytest.mark.parametrize(
    "title",
    [
        "One head's q and k swapped",
        "Norm epsilon of 1e-3",
        "Decoding: the position is off by one",
        "Pages wrap past 512 tokens",
        "Dynamic rope is ignored",
        "A chat prompt lacks its generation prompt",
        "Gate and up swapped in Meta's format",
        "A matmul is wrong for 4 tokens only",
        "A prefix-cache hit gets the wrong page",
        "Penalties forget the output on preemption",
        "Sampling is always greedy",
        "A recurrent state is not cleared",
    ],
)
def test_a_planted_fault_is_found_under_fp8s_noise(shop, monkeypatch, title):
    fault = faults.FAULTS[title]
    faults.SMALL_MODELS[fault.model](Path("model"))
    fault.plant(monkeypatch)
    words = ("quantize=fp8", "parallel.tp=2", "until=validate", "validate.window=16")
    assert fault.is_named_in(message := shop.refusal(*words, *fault.words)), message


def test_a_value_that_is_not_finite_is_traced_to_where_it_arose(shop, llama, monkeypatch):
    faults.in_weights(lambda tensors, layout: tensors["qkv.weight"].mul_(math.nan))(monkeypatch)
    message = shop.refusal(*QUICK, "parallel.tp=2", "parallel.pp=2")
    assert "not finite, first in layer 1 on rank 3, in its projections" in message


def test_the_record_says_what_ran(shop):
    tiny.save("mistral", Path("model"), sliding_window=1100, max_position_embeddings=4096)
    metrics = shop.build("until=validate", "validate.window=16").metrics("validate")
    assert {1, 2, 4, 8} <= set(metrics["decode_steps"])
    assert set(metrics["situations"]) >= {
        "in a later chunk of a prompt",
        "after a prefix-cache hit",
        "after a preemption",
        "past position 1100",
    }
    notes = shop.build(*QUICK).metrics("validate")["notes"]
    assert notes == ["Positions past 1100 were not validated. Raise validate.max_length."]


@pytest.mark.parametrize(
    "limits",
    [
        "limits.max_seq_len=2",
        "limits.max_seq_len=66 parallel.dp=2",
        "limits.max_batch_size=1 limits.max_batch_tokens=1 limits.max_seq_len=80",
    ],
)
def test_the_probes_keep_within_small_limits(shop, llama, limits):
    assert shop.build(*QUICK, *limits.split()).metrics("validate")["decode_error"] < 1e-4


def test_a_routers_near_ties_neither_refuse_nor_hide(shop, monkeypatch):
    """Two experts' rows of the router differ in a few last bits, so rounding picks between them."""
    faults.SMALL_MODELS["mixtral"](Path("model"))

    def tie(tensors):
        for router in (one for name, one in tensors.items() if name.endswith(".gate.weight")):
            router[1] = router[0] * (1 + torch.randn_like(router[0]) / 200)

    tiny.edit_weights(Path("model/model.safetensors"), tie)
    words = (*QUICK, "parallel.tp=2", "force=validate")
    assert 0.02 < shop.build(*words).metrics("validate")["tied_share"] < 0.6
    faults.FAULTS["One expert's output rows shifted"].plant(monkeypatch)
    assert "the feed-forward part" in shop.refusal(*words, "output=wrong")


def test_a_ruined_model_is_refused_and_a_new_limit_measures_nothing(shop, llama):
    def add_outliers(tensors):  # they cancel in float, and take all of int4's range
        tensors["model.norm.weight"][:2] = 0
        tensors["lm_head.weight"] *= 4
        tensors["lm_head.weight"][:, :2] = 100

    tiny.edit_weights(Path("model/model.safetensors"), add_outliers)
    words = (*QUICK, "quantize=int4", "quantize.head=true")
    refused = shop.run(*words)
    assert "over validate.max_kl=1. Try quantize.head=false" in refused.error
    assert (statuses(refused)["validate"], refused.engine) == ("failed", None)
    kl = refused.metrics("validate")["kl"]
    assert kl > 1
    allowed = shop.build(*words, "validate.max_kl=null")
    assert (statuses(allowed)["validate"], allowed.metrics("validate")["kl"]) == ("cached", kl)
    assert "validate.max_kl=0.5" in shop.refusal(*words, "validate.max_kl=0.5")
    assert "validate.max_kl" in shop.refusal(*words, "pipeline.stages.validate.survey=null")


def test_chats_from_the_hub_are_scored_through_the_template(shop, monkeypatch):
    faults.SMALL_MODELS["llama"](Path("model"))
    lines = DEFAULT_TEXT.read_text().splitlines()
    turns = [{"from": "human", "value": lines[0]}, {"from": "gpt", "value": lines[1]}]
    Path("chats.jsonl").write_text(f"{json.dumps({'text': 'unread', 'dialogue': turns})}\n" * 3)
    monkeypatch.setattr(hub, "fetch_data_file", lambda address: Path("chats.jsonl").resolve())
    words = ("validate.text=hf://datasets/a/b/chats.jsonl", "validate.column=dialogue")
    words += ("until=validate", "validate.window=100", "validate.windows=1", "model.dtype=float32")
    metrics = shop.build(*words).metrics("validate")
    chat = [{"role": "user", "content": lines[0]}, {"role": "assistant", "content": lines[1]}]
    ids = transformers.AutoTokenizer.from_pretrained("model").apply_chat_template(chat)["input_ids"]
    window = torch.tensor([(ids * 3)[:100]])
    loss = tiny.load("model")(window, labels=window).loss.item()
    assert metrics["reference_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert metrics["chat_text"]
    Path("chats.jsonl").write_text(json.dumps({"dialogue": "Another revision of the file."}))
    assert statuses(shop.build(*words))["validate"] == "ran"


def _meta(folder):
    tiny.save_as_meta(tiny.make("llama", vocab_size=vocabularies.VOCAB), folder, files=1)


def _llama(folder, family="llama"):
    tiny.make(family, vocab_size=vocabularies.VOCAB, num_hidden_layers=1).save_pretrained(folder)


def _baichuan(folder):
    model = tiny.make("llama", vocab_size=vocabularies.VOCAB, num_key_value_heads=6)
    tiny.save_as_baichuan(model, folder, "BaiChuanForCausalLM")


def _qwen1(folder):
    tiny.save_as_qwen1(
        tiny.make("qwen2", vocab_size=vocabularies.VOCAB, num_key_value_heads=6), folder
    )


TOKENIZERS = {
    **{
        form: (lambda folder, family=family: _llama(folder, family), write, None)
        for form, (family, write) in vocabularies.READ_BY_TRANSFORMERS.items()
        if form.startswith(("tokenizer.json", "vocab.json and", "sentencepiece with markers"))
    },
    "llama2": (_meta, vocabularies.llama2, "meta-llama"),
    "llama3": (_meta, vocabularies.llama3, "meta-llama"),
    "baichuan": (_baichuan, vocabularies.baichuan, "baichuan"),
    "qwen1": (_qwen1, vocabularies.qwen1, "qwen"),
}


@pytest.mark.parametrize("form", TOKENIZERS)
def test_each_form_of_tokenizer_has_a_second_reader(shop, monkeypatch, form):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    save, write, model_type = TOKENIZERS[form]
    save(source := Path("model"))
    write(source)
    engine, config = shop.build().engine, {"model_type": model_type}
    prompts = Prompts.of(engine, read_manifest(engine))
    checked = check_text(prompts, source, config)
    assert (bool(checked.reference), checked.chat, checked.faults) == (True, not model_type, [])
    faults.FAULTS["The tokenizer splits by character"].plant(monkeypatch)
    assert check_text(prompts, source, config).faults
