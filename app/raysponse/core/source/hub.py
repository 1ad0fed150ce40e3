"""Hugging Face's hub. What it refuses is raised as a StartupError."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import HfApi, HfFileSystem, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from raysponse.core.errors import StartupError


@dataclass(frozen=True)
class Repository:
    """The names of a repository's files at one commit."""

    name: str
    commit: str
    files: list[str]

    @classmethod
    def look_up(cls, name: str, revision: str | None) -> "Repository":
        """Where the hub doesn't answer, it has the files that were downloaded."""
        try:
            info = HfApi().model_info(name, revision=revision)
        except Exception:  # The hub's client raises its HTTP library's errors too. A download tells them apart.
            snapshot = download(name, revision, patterns=[])
            files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
            return cls(name, snapshot.name, files)
        return cls(name, str(info.sha), [sibling.rfilename for sibling in info.siblings or ()])

    def downloaded(self, file: str) -> Path | None:
        found = try_to_load_from_cache(self.name, file, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    @contextmanager
    def open(self, file: str) -> Iterator[BinaryIO]:
        """Fetches only the ranges that are read."""
        try:
            with HfFileSystem().open(f"{self.name}/{file}", revision=self.commit) as stream:
                yield stream
        except StartupError:
            raise
        except GatedRepoError:
            raise _gated(self.name) from None
        except Exception as error:  # As in `look_up`.
            cause = str(error).strip().partition("\n")[0]
            raise StartupError(f"The Hub didn't supply {file} of {self.name} ({cause}).") from None


def download(name: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None) -> Path:
    """The snapshot's folder, whose name is the commit."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))
    except GatedRepoError:
        raise _gated(name) from None
    except LocalEntryNotFoundError:
        raise StartupError(f"{name} is neither a folder nor fully downloaded, and the Hub didn't supply it.") from None
    except (HfHubHTTPError, ValueError):
        raise StartupError(f"{name} is neither a folder nor a model that Hugging Face offers you.") from None


def download_files(name: str, revision: str | None, files: Sequence[str]) -> Path:
    return download(name, revision, [glob.escape(file) for file in files])


def _gated(name: str) -> StartupError:
    return StartupError(f"{name} is gated: accept its terms on Hugging Face and set HF_TOKEN.")
