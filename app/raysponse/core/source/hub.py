"""Hugging Face's hub. What it refuses is raised as a StartupError."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import HfApi, HfFileSystem, constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from raysponse.core.errors import StartupError, TransientStartupError
from raysponse.core.progress import PROGRESS


@dataclass(frozen=True)
class HubRepository:
    """A Repository on the hub."""

    name: str
    commit: str
    files: list[str]
    revision: str | None  # As it was asked for.

    @classmethod
    def look_up(cls, name: str, revision: str | None) -> "HubRepository":
        """Where the hub doesn't answer, it has the files that were downloaded."""
        try:
            info = HfApi().model_info(name, revision=revision)
        except Exception:  # The hub's client raises its HTTP library's errors too. A download tells them apart.
            snapshot = download(name, revision, patterns=[])
            files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file()]
            return cls(name, snapshot.name, files, revision)
        return cls(name, str(info.sha), [sibling.rfilename for sibling in info.siblings or ()], revision)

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
            kind = TransientStartupError if _is_transient(error) else StartupError
            raise kind(f"The Hub didn't supply {file} of {self.name} ({_first_line(error)}).") from None

    def download(self, patterns: Sequence[str], ignored: Sequence[str] = ()) -> Path:
        return download(self.name, self.revision, list(patterns), list(ignored) or None)


class _ReportingBar(tqdm):
    """The hub's progress bars, of which one counts the bytes that are written."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._counts_bytes = options.get("name") == "huggingface_hub.snapshot_download" and options.get("unit") == "B"
        super().__init__(*arguments, **options)

    def update(self, n: float | None = 1) -> Any:
        if self._counts_bytes:
            PROGRESS.expect(int(self.total or 0))
            PROGRESS.advance(int(n or 0))
        return super().update(n)


def download(name: str, revision: str | None, patterns: list[str], ignored: list[str] | None = None) -> Path:
    """The snapshot's folder, whose name is the commit."""
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=_ReportingBar
            )
        )
    except GatedRepoError:
        raise _gated(name) from None
    except Exception as error:
        raise _refusal(name, error) from None


def _refusal(name: str, error: Exception) -> StartupError:
    if _is_transient(error):
        cause = _first_line(error.__cause__ or error)
        return TransientStartupError(f"{name} is neither a folder nor fully downloaded, and the Hub failed ({cause}).")
    if isinstance(error, LocalEntryNotFoundError):
        return StartupError(f"{name} is neither a folder nor fully downloaded, and the Hub didn't supply it.")
    if isinstance(error, HfHubHTTPError | ValueError):
        return StartupError(f"{name} is neither a folder nor a model that Hugging Face offers you.")
    return StartupError(f"{name} can't be downloaded ({_first_line(error)}).")


def _is_transient(error: BaseException) -> bool:
    """Whatever is not the hub's own refusal, a wrong name or a fault of this machine's disk."""
    if constants.HF_HUB_OFFLINE:
        return False
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code >= 500 or error.response.status_code in (408, 429)
    if isinstance(error, LocalEntryNotFoundError):
        return not error.__cause__ or _is_transient(error.__cause__)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return False
    return not isinstance(error, ValueError)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _gated(name: str) -> StartupError:
    return StartupError(f"{name} is gated: accept its terms on Hugging Face and set HF_TOKEN.")
