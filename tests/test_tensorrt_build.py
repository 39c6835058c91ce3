"""The builder: what it shares, what it reports, and the room that its plans need."""

import logging
import re
import shutil
from dataclasses import replace

import pytest
import tiny

from shardwright import ShardwrightError
from shardwright.backends.tensorrt import graph, library, signature, support, workspace
from shardwright.backends.tensorrt.compiler import Compiler, Graph
from shardwright.engines.manifest import Blueprint, Limits, Target
from shardwright.models.config import Corrections, read_model
from shardwright.models.layout import rank_layouts
from shardwright.models.parallel import Parallel
from shardwright.models.scheme import Scheme
from shardwright.planning import memory
from shardwright.quantization.settings import Settings, choose_scheme
from shardwright.system import hardware

tensorrt_rtx = pytest.importorskip("tensorrt_rtx")

from simulated_tensorrt import pretend_gpu, pretend_module, pretend_versions  # noqa: E402

BUILD = ("backend=tensorrt", "device=cpu")
LIMITS = Limits(256, 1024, 8192)
LLAMA_70B = tiny.CONFIGS["llama"] | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
GPT2_XL = {"model_type": "gpt2", "n_embd": 1600, "n_head": 25, "n_layer": 1, "vocab_size": 50257}


def blueprint(config, dtype="float16", method="none", tp=1, zero_points=False):
    spec = read_model(config, Corrections(dtype)).spec
    scheme = choose_scheme(spec, Settings(method, calibration="never read"))
    formats = {name: replace(one, zero_point=zero_points) for name, one in scheme.formats.items()}
    target = Target("tensorrt")
    return Blueprint(spec, replace(scheme, formats=formats), Parallel(tp), LIMITS, 0.9, target)


def graphs(blueprint):
    layout, dtype = rank_layouts(blueprint.spec, blueprint.parallel)[0], blueprint.spec.dtype
    for name, block in signature.distinct_blocks(layout, blueprint.scheme).items():
        room = workspace.block_bytes(block, dtype, LIMITS.max_batch_tokens)
        yield Graph(name, graph.export(block, dtype).SerializeToString(), room)


def compiler(store, capability=None):
    target = library.choose(None, "cpu", "float16", Scheme())
    return Compiler(replace(target, capability=capability), LIMITS, store)


def ignore(units):
    pass


@pytest.fixture
def built(monkeypatch):
    """Takes the kinds of block that were compiled since it was last called."""
    names, build = [], Compiler._build

    def counted(self, graph, advance):
        names.append(graph.name.partition("-")[0])
        return build(self, graph, advance)

    def take():
        taken, names[:] = sorted(names), []
        return taken

    monkeypatch.setattr(Compiler, "_build", counted)
    return take


def test_a_block_is_built_once_across_layers_ranks_and_sweeps(shop, built):
    tiny.save("llama", shop.folder / "model", num_hidden_layers=4)
    shop.build(*BUILD, "parallel.pp=2")
    assert built() == ["head", "mlp", "out", "qkv"]
    assert shop.build(*BUILD, "limits.max_seq_len=64").stages["build"].status == "ran"
    assert built() == []
    shop.build(*BUILD, "quantize=int8")
    assert built() == ["mlp", "out", "qkv"]
    shop.build(*BUILD, "limits.max_batch_size=4")
    assert built() == ["head", "mlp", "out", "qkv"]

    for kept in shop.folder.glob("store/shared/tensorrt/*.plan"):
        kept.write_bytes(kept.read_bytes()[:-1] + b"?")
    shop.build(*BUILD, "parallel.pp=2", "force=build")
    assert built() == ["head", "mlp", "out", "qkv"]


def test_a_cache_that_is_deleted_or_cannot_be_written_costs_only_time(tmp_path, built):
    *_, head = graphs(blueprint(tiny.CONFIGS["llama"]))
    assert compiler(tmp_path).plan(head, lambda units: shutil.rmtree(tmp_path / "shared", True))
    shutil.rmtree(tmp_path / "shared")
    (tmp_path / "shared").touch()
    assert compiler(tmp_path).plan(head, ignore)
    assert built() == ["head", "head"]


def test_ranks_in_their_own_processes_share_blocks_and_a_log(real):
    tiny.save("llama", real.folder / "model", num_key_value_heads=2, vocab_size=512)
    real.build(*BUILD, "parallel.tp=2")
    log = (real.folder / "run-1/build.log").read_text()
    assert sorted(re.findall(r"(\w+)-\w+: reused", log)) == ["head", "out", "qkv"]
    assert log.count(": building") == 5  # the MLPs of the ranks differ in width
    assert len(re.findall(r"build\[\d\] INFO Engine generation completed", log)) == 5


def test_progress_follows_the_builders_own_steps(tmp_path):
    *_, head = graphs(blueprint(tiny.CONFIGS["llama"]))
    plans = set()
    for least in (20, 1):  # built, then reused
        plans.add(compiler(tmp_path).plan(head, (advances := []).append))
        assert len(plans) == 1
        assert sum(advances) == pytest.approx(1)
        assert min(advances) >= 0
        assert sum(units > 0 for units in advances) >= least


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_data_centre_tensorrt_gets_its_timings_back(tmp_path, monkeypatch):
    given, create = [], tensorrt_rtx.IBuilderConfig.create_timing_cache

    def recorded(config, stored):
        given.append(stored)
        return create(config, stored) if len(given) != 3 else None  # as after a driver's upgrade

    monkeypatch.setattr(tensorrt_rtx.IBuilderConfig, "create_timing_cache", recorded)
    pretend_gpu(monkeypatch, "H100", (9, 0))
    pretend_versions(monkeypatch, tensorrt="11.0.0")
    target = library.choose(hardware.local_gpus()[0], "auto", "float16", Scheme())
    for one in list(graphs(blueprint(tiny.CONFIGS["llama"])))[:3]:
        assert Compiler(target, LIMITS, tmp_path).plan(one, ignore)
    assert [bool(stored) for stored in given] == [False, True, True, False]


@pytest.mark.parametrize(
    "model",
    [
        *((LLAMA_70B, "float16", name, 4) for name in ("none", "int8", "fp8", "smoothquant")),
        (LLAMA_70B, "float16", "int4", 4, True),
        (GPT2_XL, "float32", "none", 1),  # its vocabulary is odd, and TensorRT pads it
        (GPT2_XL, "bfloat16", "int4", 2),
    ],
)
def test_the_planner_counts_the_workspace(tmp_path, caplog, model):
    planned = blueprint(*model)
    with caplog.at_level(logging.INFO):
        for one in graphs(planned):
            compiler(tmp_path).plan(one, ignore)
    needed = max(map(int, re.findall(r"Total Activation Memory: (\d+)", caplog.text)))
    layout = rank_layouts(planned.spec, planned.parallel)[0]
    assert needed <= memory.fixed_bytes(planned, layout)["workspace"] <= 2.1 * needed
    assert "needs more workspace" not in caplog.text
    assert "workspace" not in memory.fixed_bytes(replace(planned, target=Target("torch")), layout)


def test_a_block_that_outgrows_its_workspace(tmp_path, caplog):
    mlp = next(one for one in graphs(blueprint(LLAMA_70B)) if one.name.startswith("mlp"))
    assert compiler(tmp_path).plan(replace(mlp, workspace_bytes=mlp.workspace_bytes // 2), ignore)
    assert "needs more workspace than `plan` counts" in caplog.text
    with pytest.raises(ShardwrightError, match=r"could not build mlp-\w+ \(.*workspace limit"):
        compiler(tmp_path).plan(replace(mlp, workspace_bytes=1 << 20), ignore)


@pytest.mark.parametrize("capability", support.RTX_GPUS)
def test_the_precisions_that_we_refuse_are_those_that_the_builder_does(tmp_path, capability):
    def succeeds(function, *arguments):
        try:
            function(*arguments)
        except ShardwrightError:
            return False
        return True

    gpu = hardware.Gpu("card", 1, capability, 1)
    floats = [(dtype, "none") for dtype in ("float32", "bfloat16")]
    methods = "int8", "int4", "fp8", "smoothquant"
    for dtype, method in [*floats, *(("float16", name) for name in methods)]:
        planned = blueprint(tiny.CONFIGS["llama"], dtype, method)
        _, out, *_ = graphs(planned)
        allowed = succeeds(support.check_precisions, gpu, dtype, planned.scheme, True)
        assert succeeds(compiler(tmp_path, capability).plan, out, ignore) == allowed


def test_a_builder_that_does_not_start(tmp_path, monkeypatch):
    class Builder(tensorrt_rtx.Builder):
        def __del__(self):
            pass

        def __init__(self, logger):
            logger.log(logger.Severity.ERROR, "CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    pretend_module(monkeypatch, "tensorrt_rtx", Builder=Builder)
    with pytest.raises(ShardwrightError, match=r"could not start \(CUDA initialization failure"):
        compiler(tmp_path).plan(next(graphs(blueprint(tiny.CONFIGS["llama"]))), ignore)
