"""Rank stages on two hosts, which are namespaces of this machine, by hostfile and under Slurm."""

import json
import os
import signal
from pathlib import Path

import chores
import psutil
import pytest
from cluster import OPEN_MPI, Cluster, needs_namespaces, needs_open_mpi, needs_slurm, wait_until
from harness import weights_of

from shardwright import ShardwrightError, Survey
from shardwright.pipelines.hosts import Host, place
from shardwright.pipelines.launchers import read_hostfile

ALLOCATION = ("salloc", "--quiet", "--nodes=2", "--ntasks-per-node=2", "--mem=700")
LAUNCHERS = [
    pytest.param("mpich", marks=needs_namespaces),
    pytest.param("open-mpi", marks=[needs_namespaces, needs_open_mpi]),
    pytest.param("slurm", marks=[needs_namespaces, needs_slurm]),
]


@pytest.fixture
def cluster(real, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as hosts:
        hosts.boot()
        yield hosts


@pytest.fixture(params=LAUNCHERS)
def spread(request, real, cluster):
    """The command line of a run on both hosts."""
    Path("hostfile").write_text("alpha:2\nbeta slots=2\n")
    cluster.environment |= OPEN_MPI if request.param == "open-mpi" else {}
    if request.param == "slurm":
        cluster.start_slurm()
        return lambda *words: [*ALLOCATION, *real.command_line(*words, "launcher=slurm")]
    return lambda *words: real.command_line(*words, "launcher.hostfile=hostfile")


def test_a_build_across_two_hosts(shop, cluster, spread, llama):
    words = ("model.source=model", "quantize=int8", "parallel.tp=4", "output=spread")
    stages = {"work": {"_target_": "chores.work", "ranks": 4, "needs": ["build"]}}
    chores.recipe()
    Path("chores.yaml").write_text(json.dumps({"pipeline": {"stages": stages}}))
    done = cluster.run(*spread("chores.yaml", *words, "until=work"))
    assert done.returncode == 0, done.stderr
    ranks = shop.last_result()["stages"]["work"]["metrics"]["ranks"]
    assert [rank["host"] for rank in ranks] == ["alpha", "alpha", "beta", "beta"]
    here = shop.build("quantize=int8", "parallel.tp=4", "store=other").engine
    assert weights_of("spread") == weights_of(here)
    assert cluster.shared_memory("alpha") == cluster.shared_memory("beta") == []


def test_a_secret_reaches_other_hosts_by_no_file_or_command_line(real, cluster, spread):
    Path("hold-work-1").touch()
    recipe = chores.recipe(work={**chores.LEAK, "ranks": 2})
    run = cluster.start(*spread(recipe), MY_TOKEN=chores.SECRET)
    wait_until(lambda: len(list(Path().glob("began-*"))) == 2)
    holders = chores.commands_holding(chores.SECRET_CORE)
    holders += chores.files_holding(chores.SECRET_CORE, "store", "outputs", cluster.folder)
    Path("hold-work-1").unlink()
    errors = run.communicate()[1]
    assert (run.returncode, holders) == (0, []), errors
    ranks = real.last_result()["stages"]["work"]["metrics"]["ranks"]
    assert [rank["reversed"][::-1] for rank in ranks] == [chores.SECRET] * 2
    assert not chores.files_holding(chores.SECRET_CORE, "store", "outputs", cluster.folder)


def test_kills_on_another_host(real, cluster, spread):
    command = spread(chores.recipe(work={"ranks": 2}))
    Path("hold-work-0").touch()
    Path("kill-work-1").touch()
    assert "Rank 1 on beta was killed" in cluster.run(*command).stderr

    Path("kill-work-1").rename("hold-work-1")
    Path("began-work-1").unlink()
    run = cluster.start(*command)
    wait_until(Path("began-work-1").exists)
    family = [(parent := psutil.Process(run.pid)), *parent.children()]
    next(one for one in family[::-1] if "shardwright" in one.cmdline()).send_signal(signal.SIGKILL)
    run.communicate()
    wait_until(lambda: not cluster.pythons("alpha") and not cluster.pythons("beta"))
    assert cluster.shared_memory("beta") == []


@needs_namespaces
def test_a_host_that_is_absent_or_lacks_the_store(real, cluster):
    recipe = chores.recipe(first={}, work={"ranks": 2, "needs": ["first"]})
    command = real.command_line(recipe, "launcher.hostfile=hostfile")
    Path("hostfile").write_text("alpha\ngamma\n")
    errors = cluster.run(*command, "launcher.idle_timeout=2").stderr
    assert "Check that the launcher reaches alpha, gamma" in errors
    Path("hostfile").write_text("alpha\nbeta\n")
    assert cluster.run("mount", "-t", "tmpfs", "tmpfs", "store").returncode == 0
    assert "beta does not see" in cluster.run(*command).stderr
    assert not Path("began-work-0").exists()


@needs_namespaces
@pytest.mark.parametrize("mpi", ["mpich", pytest.param("open-mpi", marks=needs_open_mpi)])
def test_what_a_job_on_one_host_listens_on(real, cluster, mpi):
    for rank in (0, 1):
        Path(f"hold-work-{rank}").touch()
    command = real.command_line(chores.recipe(work={"ranks": 2}))
    run = cluster.start(*command, **(OPEN_MPI if mpi == "open-mpi" else {}))
    wait_until(lambda: len(list(Path().glob("began-*"))) == 2)
    exposed = {
        process.name()
        for process in cluster.processes("alpha")
        for one in process.net_connections()
        if not one.raddr and one.laddr.ip not in ("127.0.0.1", "::1")
    }
    run.terminate()
    run.communicate()
    assert exposed <= ({"mpiexec.openmpi"} if mpi == "open-mpi" else set())


def test_slurm_outside_an_allocation(real, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_NODELIST", raising=False)
    recipe = chores.recipe(work={"ranks": 2})
    assert "sbatch or salloc" in real.refusal(recipe, "until=null", "launcher=slurm")
    assert real.run(chores.recipe(work={}), "until=null", "launcher=slurm").status == "ok"


def test_each_host_keeps_to_its_own_memory_cores_and_slots():
    sizes = {"small": (250, 8, None), "few": (900, 1, None), "capped": (900, 8, 3)}
    hosts = [Host(name, name, *size) for name, size in (sizes | {"full": (99, 8, None)}).items()]

    def counts(ranks, rank_bytes):
        return list(place(hosts, ranks, Survey(rank_bytes=rank_bytes)).values())

    assert counts(64, 100) == [2, 1, 3]
    assert counts(4, 100) == [2, 1, 1]
    with pytest.raises(ShardwrightError, match="no host has more than"):
        counts(4, 901)


@needs_namespaces
def test_the_budget_is_per_host(real, cluster):
    Path("hostfile").write_text("alpha\nbeta\n")
    work = {"ranks": 4, "survey": "chores.sized", "settings": {"rank_bytes": 200_000_000}}
    words = (chores.recipe(work=work), "launcher.hostfile=hostfile", "memory.host=300MB")
    assert cluster.run(*real.command_line(*words)).returncode == 0
    ranks = real.last_result()["stages"]["work"]["metrics"]["ranks"]
    assert [rank["host"] for rank in ranks] == ["alpha", "beta"] * 2
    assert len({rank["pid"] for rank in ranks}) == 2
    assert all(200e6 <= rank["memory"] <= 300e6 for rank in ranks)


def test_hostfiles(tmp_path):
    (path := tmp_path / "hosts").write_text("# ours\na:2\nb slots=4 max_slots=8\nc\nd\nd\n")
    assert read_hostfile(path) == {"a": 2, "b": 4, "c": None, "d": 2}
    path.write_text(os.linesep)
    with pytest.raises(ShardwrightError, match="names no host"):
        read_hostfile(path)
