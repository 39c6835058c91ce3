"""How much memory and how many cores this process may use."""

import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_CGROUPS = Path("/sys/fs/cgroup")


def parse_size(size: str | int) -> int:
    """Bytes from a size such as 2GB, 1.5GiB or 800M, as the config's schema admits them."""
    match = re.fullmatch(r"([\d.]+) *([kmgt]?)(i?)b?", str(size).lower())
    assert match, size
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** _UNITS[unit])


def format_size(size: float) -> str:
    if 0 < size < 1e6:
        return f"{math.ceil(size / 1e3)} kB"
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def cores() -> int:
    usable = len(os.sched_getaffinity(0))
    for file in _cgroup_files("", "cpu.max"):
        quota, period = file.read_text().split()
        if quota != "max":
            usable = min(usable, max(1, round(int(quota) / int(period))))
    return usable


def available_memory() -> int:
    """What the host has free, or less where a cgroup limit leaves less."""
    return int(min([psutil.virtual_memory().available, *(left for _, left in cgroup_memory())]))


def cgroup_memory() -> Iterator[tuple[int, int]]:
    """Each cgroup limit on this process, and what is left of it."""
    for controller, name, resident in (
        ("", "memory.max", "anon"),
        ("memory", "memory.limit_in_bytes", "total_rss"),
    ):
        for file in _cgroup_files(controller, name):
            if (limit := file.read_text().strip()) != "max":
                lines = file.with_name("memory.stat").read_text().splitlines()
                used = dict(line.split() for line in lines).get(resident, 0)
                yield int(limit), int(limit) - int(used)


def existing_parent(path: Path) -> Path:
    return next(level for level in (path, *path.parents) if level.exists())


def file_system(path: Path) -> int:
    """The device that holds a path, or would hold it."""
    return existing_parent(path).stat().st_dev


def free_disk(path: Path) -> int:
    return shutil.disk_usage(existing_parent(path)).free


def peak_rss() -> int:
    """This process's highest resident memory. getrusage would count its parent's too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    peaks = [int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")]
    return peaks[0] if peaks else int(psutil.Process().memory_info().rss)


def _cgroup_files(controller: str, name: str) -> Iterator[Path]:
    """A control file of our cgroup and of each one above it. Version 2 has controller ''."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for level in (relative, *relative.parents):
                if (file := _CGROUPS / controller / level / name).exists():
                    yield file
