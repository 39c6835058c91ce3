"""Real plans are built here. Their graphs run in ONNX Runtime, and on a supported GPU they run."""

import pytest
import tiny
import torch
from harness import logprobs

from shardwright import hardware

pytest.importorskip("tensorrt_rtx")

TOKENS = list(range(5, 45))
SCHEMES = ["quantize=int8", "quantize=int8 quantize.group_size=32", "quantize=int4", "quantize=fp8"]


@pytest.fixture(autouse=True)
def shared_plans(tmp_path, tmp_path_factory):
    """Many of these models have the same blocks."""
    (shared := tmp_path_factory.getbasetemp() / "shared-plans").mkdir(exist_ok=True)
    (tmp_path / "store").mkdir()
    (tmp_path / "store/shared").symlink_to(shared)


def compare_backends(shop, *words):
    results = []
    for backend in ("torch", "tensorrt"):
        with shop.engine(f"backend={backend}", *words) as engine:
            results.append(logprobs(engine, TOKENS))
    torch.testing.assert_close(*results, atol=5e-2 if "quantize=fp8" in words else 1e-3, rtol=0)
    plans = list(shop.folder.glob("engine/rank-*/plans/*.plan"))
    assert all(plan.stat().st_size > 1000 for plan in plans)
    return plans


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_family(shop, family):
    tiny.save(family, shop.folder / "model", num_hidden_layers=3)
    assert len(compare_backends(shop, "parallel.tp=2")) == 2 * 4


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scheme(shop, family, scheme):
    tiny.save(family, shop.folder / "model")
    assert len(compare_backends(shop, *scheme.split(), "parallel.pp=2")) == 3 + 4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scheme", ["quantize=none", *SCHEMES])
def test_validate_says_what_ran(shop, llama, dtype, scheme):
    stages = shop.build(
        "backend=tensorrt", *scheme.split(), f"model.dtype={dtype}", "gpu=rtx4090", "until=null"
    ).stages
    runs = [gpu.capability for gpu in hardware.local_gpus()[:1]] == [(8, 9)]
    assert stages["validate"].metrics["plans_executed"] == runs
    assert runs or "were not executed" in stages["validate"].metrics["note"]
    assert stages["benchmark"].status == ("ran" if runs else "skipped")
