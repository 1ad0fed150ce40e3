"""How much more memory this process may take, within the machine's and any container's limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from raysponse.core import cgroups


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
    for group in cgroups.groups("memory"):
        with suppress(OSError, KeyError, ValueError):  # It isn't visible, or its limit is "max".
            yield _room(group.folder, _V1 if group.is_v1 else _V2)


def _room(folder: Path, names: _Names) -> int:
    limit = int((folder / names.limit).read_text())
    usage = int((folder / names.usage).read_text())
    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    reclaimable = sum(int(stat[name]) for name in names.file_cache)
    return max(0, limit - usage + reclaimable)
