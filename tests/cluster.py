"""Test hosts on one machine: each has its own network, name, mounts and shared memory."""

import contextlib
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest

ADDRESSES = {"alpha": "10.213.0.1", "beta": "10.213.0.2"}
OPEN_MPI = {"MPI4PY_LIBMPI": "libmpi.so.40", "SHARDWRIGHT_MPIEXEC": "mpiexec.openmpi"}

_UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--mount"]
_BOOT = """set -e
hostname {name}
ip link set lo up
mount -t tmpfs tmpfs /dev/shm
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
mount --bind {folder}/hosts /etc/hosts
echo up
read ended
"""
# Like ssh, it gives the command a bare environment and a process tree of its own.
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
pid=$(cat {folder}/$1.pid) || exit 255
shift
exec nsenter -t $pid -n -u -i -m env -i HOME=/ PATH=/usr/bin:/bin setsid -f sh -c "$*" 2>&1 | cat
"""
_SLURM = """
ClusterName=test
SlurmctldHost=alpha
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
MailProg=/bin/true
ReturnToService=2
NodeName=alpha,beta CPUs=2 RealMemory=2000
PartitionName=all Nodes=ALL Default=YES
"""


def _can_unshare():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "hostname")))
    trial = [*_UNSHARE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "other"]
    return tools and subprocess.run(trial, capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(not _can_unshare(), reason="needs root and iproute2")
needs_open_mpi = pytest.mark.skipif(not shutil.which("mpiexec.openmpi"), reason="needs Open MPI")
needs_slurm = pytest.mark.skipif(
    not all(map(shutil.which, ("slurmctld", "slurmd", "salloc", "munged"))), reason="needs Slurm"
)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Cluster(contextlib.ExitStack):
    """alpha and beta, joined only to each other. Everything in them ends with the block."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.pids, self.environment = folder, {}, {}

    def boot(self):
        lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        (self.folder / "ssh").write_text(_SSH.format(folder=self.folder))
        (self.folder / "ssh").chmod(0o755)
        for name in ADDRESSES:
            self._boot(name)
        ends = [["netns", str(pid)] for pid in self.pids.values()]
        cable = ["ip", "link", "add", "wire", *ends[0], "type", "veth", "peer", "wire", *ends[1]]
        subprocess.run(["unshare", "--net", *cable], check=True)
        for name, address in ADDRESSES.items():
            script = f"ip address add {address}/24 dev wire && ip link set wire up"
            subprocess.run(self.on(name, "sh", "-c", script), check=True)
        wait_until(lambda: all(map(self._has_carrier, ADDRESSES)))
        ssh = str(self.folder / "ssh")
        agents = ("HYDRA_LAUNCHER_EXEC", "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent")
        self.environment |= dict.fromkeys(agents, ssh)

    def start_slurm(self):
        (self.folder / "slurm.conf").write_text(_SLURM.format(folder=self.folder))
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "key").write_bytes(os.urandom(128))
        self.environment["SLURM_CONF"] = str(self.folder / "slurm.conf")
        places = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = [f"--{option}={self.folder / name}" for option, name in places.items()]
        self._daemon("alpha", "munged", "--foreground", "--force", *munge)
        wait_until((self.folder / "munge").exists)
        self._daemon("alpha", "slurmctld", "-D")
        for name in ADDRESSES:
            self._daemon(name, "slurmd", "-D")
        wait_until(lambda: self.run("sinfo", "-hN", "-o%t").stdout.split() == ["idle"] * 2)

    def on(self, name, *command):
        spaces = ["-t", str(self.pids[name]), "-n", "-u", "-i", "-m"]
        return ["nsenter", *spaces, "env", f"--chdir={os.path.abspath('.')}", *command]

    def start(self, *command, **environment):
        """On alpha."""
        return subprocess.Popen(
            self.on("alpha", *command),
            env=os.environ | self.environment | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *command, **environment):
        process = self.start(*command, **environment)
        output, errors = process.communicate(timeout=300)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def processes(self, name):
        space = os.stat(f"/proc/{self.pids[name]}/ns/uts").st_ino  # noqa: PTH116
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if os.stat(f"/proc/{process.pid}/ns/uts").st_ino == space:  # noqa: PTH116
                    yield process

    def pythons(self, name):
        """The processes on a host whose command line has our Python in it."""
        found = []
        for process in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (sys.executable in process.cmdline())
        return found

    def shared_memory(self, name):
        return os.listdir(f"/proc/{self.pids[name]}/root/dev/shm")

    def _boot(self, name):
        script = _BOOT.format(name=name, folder=self.folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen([*_UNSHARE, "bash", "-c", script], **pipes))
        assert holder.stdout.readline() == b"up\n"
        self.pids[name] = holder.pid
        self.callback(self._halt, name)
        (self.folder / f"{name}.pid").write_text(str(self.pids[name]))

    def _has_carrier(self, name):
        """The kernel notes it up to a second late, and until then UCX passes the link over."""
        return b"state UP" in subprocess.check_output(self.on(name, "ip", "link", "show", "wire"))

    def _halt(self, name):
        for process in list(self.processes(name)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _daemon(self, name, *command):
        with (self.folder / f"{command[0]}-{name}.log").open("w") as log:
            subprocess.run(
                self.on(name, "setsid", "-f", *command),
                env=os.environ | self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=True,
            )
