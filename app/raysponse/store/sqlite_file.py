"""A SQLite store's files: who may read them, and the space that is held back so that deleting works on a full disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from raysponse.core.logs import logger

OWNER_ONLY = 0o600
# Deleting overwrites what it deletes, and those pages go through the WAL, so the reserve grows with the store.
MIN_RESERVE_BYTES = 4 << 20
MAX_RESERVE_BYTES = 128 << 20
ROOM_TO_START_BYTES = 256 << 10
BLOCK_BYTES = 64 << 10


class SqliteFile:
    """The database file and its companions. Every method blocks."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).resolve()  # SQLite puts its other files beside a link's target.
        self._reserve = self._companion("-reserve")

    def create(self) -> None:
        """Make the file if there is none. SQLite gives the files that it adds the same mode."""
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # An existing file is never opened here: closing it would drop the locks that SQLite holds in this process.
        with suppress(FileExistsError):
            self._path.touch(OWNER_ONLY, exist_ok=False)

    def make_private(self) -> None:
        for suffix in ("", "-wal", "-shm", "-journal"):
            file = self._companion(suffix)
            try:
                file.chmod(OWNER_ONLY)
            except FileNotFoundError:
                pass
            except PermissionError:
                logger.warning("The mode of %s can't be changed, so other users may be able to read it.", file)

    def size(self) -> int:
        return self._path.stat().st_size

    def is_disk_full(self) -> bool:
        return shutil.disk_usage(self._path.parent).free < ROOM_TO_START_BYTES

    def fill_reserve(self) -> None:
        """Hold back as much as deleting may need, up to an eighth of the disk."""
        with suppress(OSError):  # The disk is full, which the next write reports.
            self._reserve.touch(OWNER_ONLY)
            with self._reserve.open("ab") as reserve:
                held = reserve.tell()
                disk = shutil.disk_usage(self._path.parent)
                room = min(held + disk.free, disk.total // 8)
                wanted = min(MIN_RESERVE_BYTES + self.size(), MAX_RESERVE_BYTES, room)
                for _ in range((wanted - held) // BLOCK_BYTES):
                    reserve.write(os.urandom(BLOCK_BYTES))  # Zeros take no room on a disk that compresses.

    def release_reserve(self) -> None:
        with suppress(OSError):
            os.truncate(self._reserve, 0)

    def _companion(self, suffix: str) -> Path:
        return self._path.with_name(self._path.name + suffix)
