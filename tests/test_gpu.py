"""Whole engines on a GPU."""

from pathlib import Path

import pytest
import tiny
import torch
from harness import CALIBRATION, assert_matches

from shardwright import Engine
from shardwright.models.parallel import Parallel
from shardwright.planning import memory
from shardwright.runtime import worker
from shardwright.runtime.cache_config import CacheConfig
from shardwright.runtime.collectives import NcclCollectives

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FAMILIES = tiny.CONFIGS | tiny.RECENT
METHODS = ["none", "int8", "int4", "fp8", "fp8-block", "mxfp4", "nvfp4"]
CALIBRATED = ["gptq", "awq", "smoothquant"]
# Naming an absent card leaves the compiling to the first load, which all tests then share.
UNTUNED = ("gpu=t4", "limits.max_batch_size=1")


def save_wide(family, folder, **changes):
    """Wide enough for the packed kernels."""
    wide = {"intermediate_size": 512, "moe_intermediate_size": 128, "head_dim": 64}
    widths = {key: size for key, size in wide.items() if key in FAMILIES[family]}
    tiny.save(family, folder / "model", True, torch.bfloat16, hidden_size=384, **widths | changes)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", METHODS + CALIBRATED)
def test_the_error_is_within_twice_plain_pytorch(shop, family, method, record_property):
    """Both pass validate, where `closest_share` is the largest error of a part over its limit."""
    save_wide(family, shop.folder)
    words = [f"quantize={method}", *(CALIBRATION if method in CALIBRATED else ())]
    words += ["gpu=t4", "limits.max_batch_size=4", "until=validate"]
    words += ["validate.window=100", "validate.windows=1", "validate.max_length=512"]
    ours, plain = (
        shop.build(*words, f"device={device}").stages["validate"].metrics["closest_share"]
        for device in ("cuda", "cpu")
    )
    record_property("ratio", ours / plain)
    assert ours <= 2 * plain


def test_nccl_inside_the_graphs(shop, llama, monkeypatch):
    """NCCL refuses two ranks on one GPU, so this is one."""
    device = torch.device("cuda", 0)
    nccl = NcclCollectives(0, Parallel(), shop.folder / "rendezvous @ home", device)
    monkeypatch.setattr(worker, "Collectives", lambda: nccl)
    with shop.engine(*UNTUNED) as engine:
        assert engine._replicas._executor._worker._graphs
        assert_matches(engine, llama)


def test_a_built_engine_compiles_nothing(real, monkeypatch):
    save_wide("llama", real.folder, intermediate_size=8192)
    real.build("quantize=int4", "limits.max_batch_size=32")
    assert "matvec" in Path("engine/rank-0/tuning.json").read_text()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(real.folder / "cache"))
    Path("requests.jsonl").write_text("".join(f'{{"prompt": {[1] * n}}}\n' for n in range(1, 30)))
    assert real.command("generate", "engine", "--input", "requests.jsonl").returncode == 0
    assert not list(real.folder.glob("cache/*/*.cubin"))


def test_the_cache_is_sized_from_what_is_free(shop, llama, monkeypatch):
    folder = shop.build(*UNTUNED, "limits.max_seq_len=4000000").engine
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**9, 80 * 10**9))
    with pytest.raises(Exception, match=r"of the 1\.00 GB that is free"):
        Engine.load(folder)


def test_the_plan_is_above_the_measurement_and_that_above_a_real_step(shop):
    save_wide("llama", shop.folder, intermediate_size=16384, vocab_size=65536)
    folder = shop.build(*UNTUNED, "limits.max_batch_tokens=8192").engine
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with Engine.load(folder, max_batch_size=32) as engine:
        info, layout = engine.worker_info, engine._replicas._executor._worker.layout
        engine.generate([[n] * 256 for n in range(32)], max_tokens=3, top_p=0.9)
        cache = info.pages * CacheConfig.of(engine.manifest).page_bytes(layout)
        used = torch.cuda.memory_reserved() - before - cache
        planned = sum(memory.fixed_bytes(engine.manifest, layout).values())
    assert 500e6 < used <= 1.03 * info.measured_bytes
    assert info.measured_bytes <= planned
