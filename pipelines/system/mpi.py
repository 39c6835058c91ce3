"""Launching ranks with MPICH or Open MPI, and joining them from inside a rank."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from shardwright.pipelines.system.errors import ShardwrightError
from shardwright.pipelines.system.processes import Command

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

_REINSTALL = "`pip install --force-reinstall mpi4py mpich` installs a matching pair."

# The ranks of one host talk through shared memory, and whatever else they open stays on loopback.
_ONE_HOST = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "FI_SOCKETS_IFACE": "lo"}
_OPEN_MPI = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def find_mpiexec() -> str:
    """$SHARDWRIGHT_MPIEXEC, else the launcher beside this Python, else the one on PATH."""
    name = os.environ.get("SHARDWRIGHT_MPIEXEC", "mpiexec")
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if found := shutil.which(name, path=folders):
        return found
    raise ShardwrightError(f"Several ranks need {name}, which was not found. {_REINSTALL}")


def launch(command: Command, size: int) -> Command:
    """The command that runs `size` copies of `command` on this host as one MPI job."""
    mpiexec = find_mpiexec()
    version = subprocess.run(
        [mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True
    ).stdout
    environment = {**command.environment, **_ONE_HOST}
    launcher = [mpiexec]
    if "Open MPI" in version or "OpenRTE" in version:
        environment |= _OPEN_MPI
        launcher += ["--oversubscribe", "--bind-to", "none", "--host", f"localhost:{size}"]
        launcher += ["--mca", "btl", "^tcp", "--mca", "oob_tcp_if_include", "lo"]
    elif "HYDRA" in version:
        # MPICH's launcher for one host opens no port. Its general one listens on every interface.
        forker = Path(mpiexec).with_name("mpiexec.gforker")
        launcher = [str(forker)] if forker.exists() else [mpiexec, "-launcher", "fork"]
    return Command([*launcher, "-n", str(size), *command.arguments], environment)


def join(size: int) -> "Intracomm":
    """Initialise MPI in a rank, after the checks that turn a crash into a message."""
    import mpi4py

    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise ShardwrightError(f"mpi4py found no MPI library ({cause}). {_REINSTALL}") from None

    library = MPI.Get_library_version().splitlines()[0].strip()
    built_for = Path(MPI.__file__).name.split(".")[1]
    if built_for in ("mpich", "openmpi") and (built_for == "openmpi") != ("Open MPI" in library):
        raise ShardwrightError(
            f"mpi4py's {built_for} module has loaded '{library}', which would crash it. "
            f"Unset MPI4PY_MPIABI, MPI4PY_LIBMPI and LD_PRELOAD. {_REINSTALL}"
        )
    MPI.Init_thread(MPI.THREAD_FUNNELED)
    if MPI.COMM_WORLD.size != size:
        raise ShardwrightError(
            f"{size} ranks were started but MPI sees {MPI.COMM_WORLD.size}: the launcher belongs "
            f"to another MPI than '{library}'. Set SHARDWRIGHT_MPIEXEC to that library's mpiexec."
        )
    return MPI.COMM_WORLD


def leave(world: "Intracomm") -> None:
    """Wait for the other ranks without spinning on a core that they could use."""
    from mpi4py import MPI

    barrier = world.Ibarrier()
    while not barrier.Test():
        time.sleep(0.005)
    MPI.Finalize()
