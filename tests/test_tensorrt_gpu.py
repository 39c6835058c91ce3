"""The plans themselves. These need a GPU that the installed TensorRT supports."""

import pytest
import tiny
import torch
from harness import CALIBRATION, logprobs
from test_quantized_sources import save_gptq

from shardwright import ShardwrightError
from shardwright.backends.tensorrt import library, workspace
from shardwright.backends.tensorrt.plans import Plans
from shardwright.engines.folder import rank_folder, read_manifest
from shardwright.formats.weights import WeightFormat
from shardwright.models.layout import rank_layouts
from shardwright.models.scheme import Scheme
from shardwright.quantization.settings import METHODS
from shardwright.system import hardware

SCHEMES = [
    "quantize=none",
    "quantize=int8",
    "quantize=int4",
    "quantize=fp8",
    "quantize=smoothquant",
]


def require_support(dtype="float16", scheme="quantize=none"):
    if not hardware.local_gpus():
        pytest.skip("needs a GPU")
    method = METHODS.get(scheme.split()[0].partition("=")[2])
    formats = {"any": WeightFormat(method.element)} if method else {}
    try:
        library.choose(hardware.local_gpus()[0], "cuda", dtype, Scheme("any", formats))
    except ShardwrightError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_validate_runs_the_plans(shop, dtype, scheme):
    require_support(dtype, scheme)
    tiny.save("llama", shop.folder / "model", tokenizer=True)
    words = "backend=tensorrt", scheme, *CALIBRATION, f"model.dtype={dtype}", "until=null"
    stages = shop.build(*words).stages
    assert stages["validate"].metrics["plans_executed"]
    assert stages["benchmark"].status == "ran"


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_captured_and_eager_steps_match_the_torch_backend(shop, family):
    """Three layers call one context with different weights inside a graph, at several sizes."""
    require_support("float32")
    tiny.save(family, shop.folder / "model", num_hidden_layers=3)
    prompts, results = [list(range(1, 2 + 5 * n)) for n in range(7)], []
    for backend in ("torch", "tensorrt"):
        with shop.engine(f"backend={backend}") as engine:
            batches = [
                engine.generate(prompts[:size], max_tokens=6, temperature=0, ignore_eos=True)
                for size in (1, 3, 7, 1)
            ]
            chosen = torch.tensor([answer.logprobs for batch in batches for answer in batch])
            results.append((chosen, logprobs(engine, prompts[-1])))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_zero_points(shop):
    require_support("float16", "quantize=int4")
    save_gptq("llama")
    stages = shop.build("backend=tensorrt", "model.dtype=float16", "until=validate").stages
    assert stages["validate"].metrics["plans_executed"]


def test_ranks_in_processes_of_their_own(real):
    require_support()
    tiny.save("llama", real.folder / "model")
    words = "backend=tensorrt", "model.dtype=float16", "parallel.tp=2", "parallel.pp=2"
    assert real.build(*words, "until=validate").stages["validate"].metrics["plans_executed"]


def test_the_workspace_is_within_the_plan_and_caches_are_kept(shop, monkeypatch):
    require_support()
    monkeypatch.setenv("XDG_CACHE_HOME", str(shop.folder / "user-cache"))
    tiny.save("llama", shop.folder / "model")
    folder = shop.build("backend=tensorrt", "model.dtype=float16").engine
    manifest = read_manifest(folder)
    plans = Plans(rank_folder(folder, 0), manifest, torch.device("cuda"))
    (layout,) = rank_layouts(manifest.spec, manifest.parallel)
    assert len(plans._workspace) <= workspace.rank_bytes(manifest, layout)
    rtx = library.of(manifest.target) is library.RTX
    assert any(shop.folder.rglob("*.kernels" if rtx else "*.timings"))
