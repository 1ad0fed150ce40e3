"""How much more memory this process may take, within the machine's and any container's limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


class _Names(NamedTuple):
    """What one version of cgroups calls its files, and the file cache in memory.stat."""

    limit: str
    usage: str
    file_cache: tuple[str, str]


_V1 = _Names("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Names("memory.max", "memory.current", ("active_file", "inactive_file"))


def free_host_memory() -> int:
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """An ancestor's limit binds too, and a container may see its own group as the root."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, KeyError, ValueError):  # It isn't visible, or its limit is "max".
                yield _room(CGROUPS / controllers / folder, _V1 if controllers else _V2)


def _room(folder: Path, names: _Names) -> int:
    limit = int((folder / names.limit).read_text())
    usage = int((folder / names.usage).read_text())
    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    reclaimable = sum(int(stat[name]) for name in names.file_cache)
    return max(0, limit - usage + reclaimable)
