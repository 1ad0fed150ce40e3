"""Reads a model's files, and names what is wrong with one."""

import json
from pathlib import Path

from raysponse.core.errors import StartupError
from raysponse.core.model_config import Config

LFS_POINTER_START = b"version https://git-lfs"


def refuse_lfs_pointer(file: Path) -> None:
    """Refuses the few lines of text that a clone without Git LFS leaves in a large file's place."""
    with file.open("rb") as opened:
        if opened.read(len(LFS_POINTER_START)) == LFS_POINTER_START:
            raise StartupError(f"{file} is a Git LFS pointer and not the file itself: run `git lfs pull` there.")


def read_json(file: Path) -> Config:
    """The object in a file, or an empty one if there is no such file."""
    if not file.exists():
        return {}
    refuse_lfs_pointer(file)
    try:
        return dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise StartupError(f"{file} is not a JSON object: {error}.") from None
