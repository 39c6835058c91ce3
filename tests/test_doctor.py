"""`shardwright doctor`, and runs where MPI is broken, with the real libraries."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import chores
import pytest
from cluster import OPEN_MPI, needs_open_mpi

from shardwright.cli import doctor, preflight, probes, recipes
from shardwright.pipelines.launchers import Mpi
from shardwright.pipelines.records import RunRecord
from shardwright.pipelines.runner import Runner
from shardwright.system import resources
from shardwright.system.errors import ShardwrightError

# mpi4py's module for MPICH gets Open MPI's functions, and hands them MPICH's handles.
MISMATCH = {
    "MPI4PY_MPIABI": "mpich",
    "LD_PRELOAD": "libmpi.so.40",
    "LD_LIBRARY_PATH": f"{sys.prefix}/lib",
}
SMALL = ("model.source=model", "limits.max_batch_size=2", "until=build", "output=engine")


def set_all(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


def test_a_healthy_machine(real):
    done = real.command("doctor", "--json")
    findings = json.loads(done.stdout)
    assert done.returncode == 0, findings
    for name in ("MPI library", "MPI launcher", "MPI job", "torch", "Triton"):
        assert findings[name]["status"] == "ok"
    assert {"driver", "TensorRT", "memory", "disk"} < findings.keys()
    assert os.listdir() == []


def test_probes_that_crash_hang_or_fail(real, monkeypatch, capsys):
    Path("torch.py").write_text("import ctypes; ctypes.string_at(0)")
    Path("triton.py").write_text("import time; time.sleep(1000)")
    Path("pynvml.py").write_text("raise OSError('the library is of another version')")
    Path("file").touch()
    monkeypatch.setenv("PYTHONPATH", f"{real.folder}:{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.setenv("MPI4PY_LIBMPI", "absent.so")
    assert doctor.main(["store=file/store", "launcher.idle_timeout=3"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert "failed MPI library mpi4py found no MPI library" in report
    assert "failed torch The process that loaded it died (Segmentation fault). Run `pip" in report
    assert "failed driver OSError: the library is of another version Repair" in report
    assert "failed Triton The process that loaded it hung for 3 s" in report
    assert "failed disk" in report


def test_a_cgroup_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("800000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000000\nfile 400000000\n")
    monkeypatch.setattr(resources, "_cgroup_files", lambda controller, name: tmp_path.glob(name))
    finding = doctor._memory(recipes.load(["memory.host=2GB"]))
    assert finding.detail.startswith("500 MB available of a cgroup limit of 800 MB")
    assert "memory.host" in finding.remedy


def test_a_gpu_needs_triton(monkeypatch):
    monkeypatch.setattr(probes.hardware, "local_gpus", lambda: ["a card"])
    monkeypatch.setattr(probes.util, "find_spec", lambda name: None)
    assert probes._triton().status == "failed"


@needs_open_mpi
def test_mpi4py_for_mpich_with_open_mpi_loaded(real, llama, monkeypatch):
    set_all(monkeypatch, MISMATCH)
    bare = subprocess.run([sys.executable, "-c", "import mpi4py.MPI"], capture_output=True)
    assert bare.returncode == -signal.SIGSEGV
    assert "mpich module has loaded 'Open MPI" in doctor._probe("MPI library", Mpi()).detail
    assert "mpich module has loaded 'Open MPI" in real.refusal("parallel.tp=2")
    real.build()
    answer = real.command("generate", "engine", "a", "--max-tokens", "2")
    assert answer.returncode == 0, answer.stderr


@needs_open_mpi
@pytest.mark.parametrize("variable", OPEN_MPI)
def test_the_launcher_of_the_other_mpi(real, monkeypatch, variable):
    monkeypatch.setenv(variable, OPEN_MPI[variable])
    error = real.run(chores.recipe(work={"ranks": 2}), "until=null").error
    assert "SHARDWRIGHT_MPIEXEC" in error
    assert not Path("began-work-0").exists()


def test_one_rank_builds_with_no_mpi_library_under_slurms_variables(real, llama, monkeypatch):
    set_all(monkeypatch, {"MPI4PY_LIBMPI": "absent.so", "SLURM_NTASKS": "4", "SLURM_PROCID": "3"})
    assert real.build().engine
    assert "pip install --force-reinstall mpi4py mpich" in real.refusal("parallel.tp=2")


def test_a_path_that_looks_like_an_interpolation(shop, llama):
    assert r"write \${" in shop.refusal("output=${x}")
    assert shop.build(r"output=\${x}").engine == shop.folder / "${x}"


def test_mpi_ranks_take_odd_paths_as_typed(real, llama):
    record = real.build("parallel.tp=2", "store=a b=c,d é", "output=e f=g,h ü")
    assert record.stages["shard"].artifact.is_relative_to(real.folder / "a b=c,d é")
    assert record.engine == real.folder / "e f=g,h ü"


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        ("parallel.tp=2 quantize=int8 until=build", True),
        ("parallel.dp=2 launcher=serial", True),
        ("parallel.tp=2 quantize=int8 until=build launcher=serial", False),
        ("parallel.tp=2 until=build", False),  # shard itself is the first work
        ("quantize=int8", False),
    ],
)
def test_a_run_proves_mpi_only_if_it_will_need_it_later(real, monkeypatch, words, refused):
    monkeypatch.setenv("SHARDWRIGHT_MPIEXEC", "absent")
    recipe = recipes.load(["model.source=.", *words.split()])
    stages, launcher = recipe.chosen_stages(), recipe.launcher.create()
    runner = Runner(stages, real.folder, real.folder, RunRecord(), launcher, 1 << 30)
    try:
        preflight.check_ranks(recipe, list(stages), runner)
    except ShardwrightError as error:
        assert refused and "Several ranks need absent" in str(error)
    else:
        assert not refused


def test_a_broken_launcher_stops_a_run_before_it_quantizes(real, llama, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_MPIEXEC", "absent")
    refusal = real.refusal("model.source=model", "quantize=int8", "parallel.tp=2")
    assert "Several ranks need absent" in refusal
    assert not Path("store/quantize").exists()
