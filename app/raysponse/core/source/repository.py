"""Files elsewhere that a node downloads: a repository on the hub, or a folder in a bucket."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol

from raysponse.core.source.hub import HubRepository
from raysponse.core.source.name import is_bucket


class Repository(Protocol):
    """The names of its files at one commit."""

    @property
    def name(self) -> str: ...

    @property
    def commit(self) -> str: ...

    @property
    def files(self) -> list[str]: ...

    def downloaded(self, file: str) -> Path | None: ...

    def open(self, file: str) -> AbstractContextManager[BinaryIO]:
        """Fetches only the ranges that are read."""

    def download(self, patterns: Sequence[str], ignored: Sequence[str] = ()) -> Path:
        """A folder with the files that match, whose name is the commit."""


def look_up(place: str, revision: str | None) -> Repository:
    if is_bucket(place):
        from raysponse.core.source.bucket import BucketFolder  # Here, so that only a bucket needs obstore.

        return BucketFolder(place, revision)
    return HubRepository.look_up(place, revision)
