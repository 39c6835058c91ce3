"""Launching ranks with MPICH or Open MPI, and joining them from inside a rank."""

import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.system import cleanup
from shardwright.system.errors import ShardwrightError
from shardwright.system.processes import Command, SupervisedProcess

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

REINSTALL = "`pip install --force-reinstall mpi4py mpich` installs a matching pair."
NO_START = (
    "If MPI could not start, the launcher may belong to another MPI than the one that mpi4py "
    f"loads: set SHARDWRIGHT_MPIEXEC to that library's mpiexec. {REINSTALL}"
)

# The ranks of one host talk through shared memory, and whatever else they open stays on loopback.
_ONE_HOST = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
_OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
_OPEN_MPI_FLAGS = ("--oversubscribe", "--bind-to", "none")
# MPICH gives the ranks on other hosts the whole environment. Open MPI has to be told each name.
_FORWARDED = re.compile(r"(PYTHON)?PATH$|(LD|MPI4PY|SHARDWRIGHT|HF|UCX|FI|TRITON)_")
_OPEN_MPI_VERSION = re.compile(r"\((?:Open MPI|OpenRTE)\) (\d+)")
_REMOTE_GRACE_SECONDS = 5
_VERSION_SECONDS = 60


def find_mpiexec() -> str:
    """$SHARDWRIGHT_MPIEXEC, else the launcher beside this Python, else the one on PATH."""
    name = os.environ.get("SHARDWRIGHT_MPIEXEC", "mpiexec")
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if found := shutil.which(name, path=folders):
        return found
    raise ShardwrightError(f"Several ranks need {name}, which was not found. {REINSTALL}")


def launch(command: Command, size: int, folder: Path) -> Command:
    """The command that runs `size` copies of `command` on this host as one MPI job.

    `folder` is a private one, for the launcher's own files.
    """
    mpiexec = find_mpiexec()
    version = _version_text(mpiexec)
    environment = {**command.environment, **_ONE_HOST}
    launcher = [mpiexec]
    if open_mpi := _OPEN_MPI_VERSION.search(version):
        environment |= _OPEN_MPI
        environment["OMPI_MCA_orte_tmpdir_base"] = str(folder)
        environment["PRTE_MCA_prte_tmpdir_base"] = str(folder)
        launcher += [*_OPEN_MPI_FLAGS, "--host", f"localhost:{size}", "--mca", "btl", "^tcp"]
        # Version 5 refuses this if the host has another interface. Its ranks use loopback anyway.
        if int(open_mpi[1]) < 5:
            launcher += ["--mca", "oob_tcp_if_include", "lo"]
    elif "HYDRA" in version:
        # MPICH's gforker opens no port, while Hydra listens on every interface.
        gforker = Path(mpiexec).with_name("mpiexec.gforker")
        launcher = [str(gforker)] if gforker.exists() else [mpiexec, "-launcher", "fork"]
    arguments = [*launcher, "-n", str(size), *command.arguments]
    return Command(arguments, environment, is_local_launcher=True)


def spread(command: Command, copies: Mapping[str, int], options: Sequence[str]) -> Command:
    """The command that runs so many copies of `command` on each host, numbered host by host."""
    mpiexec = find_mpiexec()
    environment = dict(command.environment)
    hosts = ",".join(f"{host}:{count}" for host, count in copies.items())
    flags = ["-hosts", hosts]
    if _OPEN_MPI_VERSION.search(_version_text(mpiexec)):
        names = {*environment, *filter(_FORWARDED.match, os.environ)}
        flags = [*_OPEN_MPI_FLAGS, "--host", hosts, "--map-by", "slot"]
        flags += [word for name in sorted(names) for word in ("-x", name)]
        environment |= _OPEN_MPI
    launcher = [mpiexec, *flags, *options, "-n", str(sum(copies.values()))]
    return Command([*launcher, *command.arguments], environment, _REMOTE_GRACE_SECONDS)


def _version_text(mpiexec: str) -> str:
    with SupervisedProcess(Command([mpiexec, "--version"])) as process:
        if not process.wait(_VERSION_SECONDS):
            raise ShardwrightError(f"`{mpiexec} --version` hangs. {REINSTALL}")
        return process.stop().output


def load() -> str:
    """Load the MPI library and name it, after the checks that turn a crash into a message."""
    import mpi4py

    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ShardwrightError(f"mpi4py found no MPI library ({cause}). {REINSTALL}") from None

    library = " ".join(re.split("[,\n\0]", MPI.Get_library_version())[0].split())
    built_for = Path(MPI.__file__).name.split(".")[1]
    if built_for in ("mpich", "openmpi") and (built_for == "openmpi") != ("Open MPI" in library):
        raise ShardwrightError(
            f"mpi4py's {built_for} module has loaded '{library}', which would crash it. "
            f"Unset MPI4PY_MPIABI, MPI4PY_LIBMPI and LD_PRELOAD. {REINSTALL}"
        )
    return library


def join(size: int) -> "Intracomm":
    """Initialise MPI in a rank."""
    library = load()
    from mpi4py import MPI

    MPI.Init_thread(MPI.THREAD_FUNNELED)
    if MPI.COMM_WORLD.size != size:
        raise ShardwrightError(
            f"{size} ranks were started but MPI sees {MPI.COMM_WORLD.size}: the launcher belongs "
            f"to another MPI than '{library}'. Set SHARDWRIGHT_MPIEXEC to that library's mpiexec."
        )
    MPI.COMM_WORLD.Barrier()  # every rank has opened the shared memory by its name
    cleanup.unlink_mapped_segments()
    return MPI.COMM_WORLD


@contextmanager
def joined(size: int, variable: str | None) -> Iterator[int]:
    """This process's index in a job of `size`, from a launcher's `variable` or else from MPI."""
    if variable or size == 1:
        yield int(os.environ[variable]) if variable else 0
    else:
        # If we are killed in MPI_Init, this folder's lock makes the next job clear /dev/shm.
        with cleanup.private_folder():
            world = join(size)
        yield world.rank
        _finalize(world)  # not after an error: an exit without it makes the launcher end the job


def _finalize(world: "Intracomm") -> None:
    """Wait for the other ranks without spinning on a core that they could use."""
    from mpi4py import MPI

    barrier = world.Ibarrier()
    while not barrier.Test():
        time.sleep(0.005)
    MPI.Finalize()
