"""Finds the files of a GGUF model, on this machine or in a repository, and reads their headers."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from raysponse.core.errors import StartupError
from raysponse.core.gguf.names import choose, part_names
from raysponse.core.source.files import refuse_lfs_pointer
from raysponse.core.source.repository import Repository

if TYPE_CHECKING:
    from raysponse.core.gguf.model import Description, GgufModel, Open


class FoundGguf(NamedTuple):
    weights: "GgufModel"
    description: "Description"
    commit: str | None = None


def from_file(file: Path) -> FoundGguf:
    """`file` may be any part of a split model."""
    return _read(str(file), [file.with_name(name) for name in part_names(file.name)])


def from_folder(folder: Path, quant: str | None) -> FoundGguf:
    return _read(str(folder), [folder / name for name in choose(str(folder), names_in(folder), quant)])


def from_repository(repository: Repository, quant: str | None, weights: bool) -> FoundGguf:
    """Without `weights`, only the start of each file is fetched."""
    names = choose(repository.name, repository.files, quant)
    if weights:
        snapshot = repository.download([glob.escape(name) for name in names])
        return _read(repository.name, [snapshot / name for name in names], snapshot.name)
    downloaded = [file for file in map(repository.downloaded, names) if file]
    if len(downloaded) == len(names):
        return _read(repository.name, downloaded, repository.commit)
    remote = {Path("remote:", repository.name, name): name for name in names}
    for file, name in remote.items():
        if name not in repository.files:
            raise _missing(file)
    return _found(repository.name, list(remote), lambda file: repository.open(remote[file]), repository.commit)


def names_in(folder: Path) -> list[str]:
    """A folder's GGUF files. A split model often has a folder of its own inside."""
    files = [*folder.glob("*.gguf"), *folder.glob("*/*.gguf")]
    return [file.relative_to(folder).as_posix() for file in files]


def _read(model: str, files: Sequence[Path], commit: str | None = None) -> FoundGguf:
    try:
        for file in files:
            if not file.exists():
                raise _missing(file)
            refuse_lfs_pointer(file)
        return _found(model, files, lambda file: file.open("rb"), commit)
    except OSError as error:
        raise StartupError(f"{model} can't be read ({error}).") from None


def _found(model: str, files: Sequence[Path], open_file: "Open", commit: str | None) -> FoundGguf:
    from raysponse.core.gguf.model import read_gguf  # Here, so that only a GGUF needs the gguf package.

    weights, description = read_gguf(model, files, open_file)
    return FoundGguf(weights, description, commit)


def _missing(file: Path) -> StartupError:
    return StartupError(f"{file} is missing, and the model needs all of its parts.")
