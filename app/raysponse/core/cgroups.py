"""The control groups that limit this process, as a container's do."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class Group(NamedTuple):
    folder: Path
    is_v1: bool


def groups(controller: str) -> Iterator[Group]:
    """An ancestor's limit binds too, and a container may see its own group as the root. So a folder may not exist."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            yield Group(CGROUPS / controllers / folder, is_v1=bool(controllers))


def cpu_quotas() -> Iterator[float]:
    """In cores, from each group that has one."""
    for group in groups("cpu"):
        with suppress(OSError, ValueError):  # It isn't visible, or its quota is "max".
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if group.is_v1 else ["cpu.max"]
            text = " ".join((group.folder / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:  # Version 1 writes -1 for none.
                yield quota / period
