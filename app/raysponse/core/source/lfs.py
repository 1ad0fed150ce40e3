"""Git LFS's stand-ins for large files."""

from pathlib import Path

from raysponse.core.errors import StartupError

LFS_POINTER_START = b"version https://git-lfs"


def refuse_lfs_pointer(file: Path) -> None:
    """Refuses the few lines of text that a clone without Git LFS leaves in a large file's place."""
    with file.open("rb") as opened:
        if opened.read(len(LFS_POINTER_START)) == LFS_POINTER_START:
            raise StartupError(f"{file} is a Git LFS pointer and not the file itself: run `git lfs pull` there.")
