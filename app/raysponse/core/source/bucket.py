"""A model's files in S3 or Google Cloud Storage, which a node downloads once, however many replicas it has."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import obstore
from filelock import FileLock
from huggingface_hub import constants as hub
from obstore import exceptions
from obstore.store import GCSStore, S3Store

from raysponse.core.errors import StartupError, TransientStartupError
from raysponse.core.progress import PROGRESS

PART_BYTES = 16 << 20
PARALLEL_PARTS = 16
MODEL_FILES = ("*.json", "*.jinja", "*.txt", "*.safetensors", "*.gguf")
TRAINER_FILES = "checkpoint-*"
# The timeout is one part's. Plain HTTP is used only where the operator names such an endpoint.
CLIENT: Any = {"timeout": timedelta(minutes=5), "allow_http": True}
RETRIES: Any = {"max_retries": 4, "retry_timeout": timedelta(seconds=30)}  # The start itself is tried again too.
# obstore asks the cloud's metadata address unless it has one of these. The last is the operator's choice to do so.
CREDENTIALS = {
    "s3": (
        ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
        ("AWS_METADATA_ENDPOINT",),
    ),
    "gs": (
        ("GOOGLE_APPLICATION_CREDENTIALS",),
        ("GOOGLE_SERVICE_ACCOUNT",),
        ("GOOGLE_SERVICE_ACCOUNT_PATH",),
        ("GOOGLE_SERVICE_ACCOUNT_KEY",),
        ("GOOGLE_BEARER_TOKEN",),
        ("GCE_METADATA_HOST",),
    ),
}


class Object(NamedTuple):
    size: int
    etag: str | None


def has_credentials(scheme: str) -> bool:
    return any(all(map(os.environ.get, names)) for names in CREDENTIALS[scheme])


class BucketFolder:
    """The files under a prefix, as they were listed. A hash of their names and ETags stands for a commit."""

    def __init__(self, url: str, revision: str | None) -> None:
        """Where the bucket doesn't answer, it has the last listing. A `revision` is an earlier listing's commit."""
        self.name = url.rstrip("/")
        self._scheme, _, path = self.name.partition("://")
        bucket, _, self._prefix = path.partition("/")
        # Beside the hub's files, so that one volume keeps all weights.
        self._cache = Path(hub.HF_ASSETS_CACHE, "raysponse", f"{self._scheme}--{_digest(self.name)}")
        with self._translated():
            kind = S3Store if self._scheme == "s3" else GCSStore
            anonymous: Any = {} if has_credentials(self._scheme) else {"skip_signature": True}
            self._store = kind(bucket, client_options=CLIENT, retry_config=RETRIES, **anonymous)
        self._objects = self._listing(revision)
        self.commit = _digest(self._objects)
        self.files = list(self._objects)
        if revision not in (None, self.commit):
            raise StartupError(f"{self.name} has the revision {self.commit} now, and not {revision}.")

    def downloaded(self, file: str) -> Path | None:
        path = self._cache / self.commit / file
        return path if path.exists() else None

    @contextmanager
    def open(self, file: str) -> Iterator[BinaryIO]:
        """Fetches only the ranges that are read."""
        with self._translated():
            yield cast(BinaryIO, obstore.open_reader(self._store, self._path(file), size=self._objects[file].size))

    def download(self, patterns: Sequence[str], ignored: Sequence[str] = ()) -> Path:
        """The folder of this commit, with at least the files that match."""
        wanted = [file for file in self.files if _matches(file, patterns) and not _matches(file, ignored)]
        missing = [file for file in wanted if not self.downloaded(file)]
        if missing:
            PROGRESS.expect(sum(self._objects[file].size for file in missing))
        snapshot = self._cache / self.commit
        with self._translated():
            snapshot.mkdir(parents=True, exist_ok=True)
            for file in missing:
                self._fetch(file, snapshot / file)
        return snapshot

    def _listing(self, revision: str | None) -> dict[str, Object]:
        known = self._known_listing(revision) if revision else None
        if known:
            return known
        try:
            with self._translated():
                objects = self._list()
                self._cache.mkdir(parents=True, exist_ok=True)
                for name in (_digest(objects), "latest"):
                    _write_whole(self._cache / f"{name}.json", json.dumps(objects))
            return objects
        except TransientStartupError:
            known = self._known_listing("latest")
            if not known:
                raise
            return known

    def _known_listing(self, name: str) -> dict[str, Object] | None:
        file = self._cache / f"{name}.json"
        if not file.exists():
            return None
        return {path: Object(*fields) for path, fields in json.loads(file.read_text()).items()}

    def _list(self) -> dict[str, Object]:
        objects = {}
        for page in obstore.list(self._store, self._prefix or None):
            for entry in page:
                file = entry["path"].removeprefix(self._prefix).lstrip("/")
                if _matches(file.lower(), MODEL_FILES) and not fnmatch(file, TRAINER_FILES):
                    objects[file] = Object(entry["size"], entry["e_tag"])
        if not objects:
            raise StartupError(f"{self.name} holds no model's files.")
        return dict(sorted(objects.items()))

    def _fetch(self, file: str, target: Path) -> None:
        """A file that two commits share is one blob."""
        blob = self._cache / "blobs" / _digest([file, self._objects[file]])
        blob.parent.mkdir(exist_ok=True)
        with FileLock(blob.with_suffix(".lock")):
            if blob.exists():
                PROGRESS.advance(self._objects[file].size)
            else:
                self._download_parts(file, blob.with_suffix(".incomplete"))
                blob.with_suffix(".incomplete").replace(blob)
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)  # A link whose blob was deleted.
                target.symlink_to(os.path.relpath(blob, target.parent))

    def _download_parts(self, file: str, draft: Path) -> None:
        size, etag = self._objects[file]

        def download_part(start: int) -> None:
            options: Any = {"range": (start, min(start + PART_BYTES, size)), "if_match": etag}
            data = obstore.get(self._store, self._path(file), options=options).bytes()
            with draft.open("r+b") as opened:
                opened.seek(start)
                opened.write(data)
            PROGRESS.advance(len(data))

        with draft.open("wb") as opened, ThreadPoolExecutor(PARALLEL_PARTS) as pool:
            list(pool.map(download_part, range(0, size, PART_BYTES)))
            os.fsync(opened.fileno())

    def _path(self, file: str) -> str:
        return f"{self._prefix}/{file}".lstrip("/")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.PreconditionError, FileNotFoundError):
            raise TransientStartupError(f"{self.name} changed while it was downloaded.") from None
        except exceptions.BaseError as error:
            raise self._refusal(error) from None
        except OSError as error:
            raise StartupError(f"{self._cache} can't be written ({error.strerror}): set HF_HOME to a folder.") from None

    def _refusal(self, error: Exception) -> StartupError:
        """obstore tells a failed listing's status only in its message."""
        cause = str(error).partition("\n")[0]
        found = re.search(r"status code: (\d+)", cause)
        status = int(found[1]) if found else None
        if status in (401, 403):
            given = "these" if has_credentials(self._scheme) else "a request with no"
            return StartupError(f"{self.name} refuses {given} credentials: see docs/configuration.md#buckets.")
        if status == 404:
            return StartupError(f"The bucket of {self.name} doesn't exist.")
        if (status or 0) >= 500 or status in (408, 429) or ("HTTP error" in cause and "builder" not in cause):
            return TransientStartupError(f"{self.name} doesn't answer ({cause}).")
        return StartupError(f"{self.name} can't be read ({cause}).")


def _matches(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(file, pattern) for pattern in patterns)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _write_whole(file: Path, text: str) -> None:
    with FileLock(file.with_suffix(".lock")):
        file.with_suffix(".incomplete").write_text(text)
        file.with_suffix(".incomplete").replace(file)
