"""Cache pages as files, which outlast the replica and can be shared by several."""

import hmac
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from raysponse.core.errors import StartupError
from raysponse.core.logs import logger
from raysponse.engine.cache.tiers import PageKey
from raysponse.engine.interface import PageContent

SUFFIX = ".page"
NONCE_BYTES = 12
TRIM_TO = 0.9  # Of the limit, so that the folder is not listed for every page.


class PageFolder:
    """One file for each page, up to a size. Those that were used longest ago are deleted first.

    A prompt can be read back from its keys and values, so a file is encrypted under the hash of its prefix: only one
    who has the tenant's name and the whole text can open it. The cipher's tag also shows any damage.
    """

    def __init__(self, path: Path, limit_bytes: int, model_identity: bytes) -> None:
        """`model_identity` must differ wherever the same tokens would give other pages."""
        self._path = path.expanduser()
        self._limit_bytes = limit_bytes
        self._identity = model_identity
        self._has_warned = False
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()
            self._room_bytes = self._trim()
        except OSError as error:
            raise StartupError(f"cache_folder can't be written: {error}") from None

    def touch(self, key: PageKey) -> bool:
        try:
            os.utime(self._file(key))
        except OSError:
            return False
        return True

    def get(self, key: PageKey) -> PageContent | None:
        file = self._file(key)
        try:
            data = memoryview(file.read_bytes())
            content = self._cipher(key).decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], None)
        except (OSError, InvalidTag, ValueError):
            with suppress(OSError):
                file.unlink()  # So that it is written again.
            return None
        return np.frombuffer(content, np.uint8)

    def put(self, key: PageKey, content: PageContent) -> None:
        if self.touch(key):
            return
        nonce = os.urandom(NONCE_BYTES)
        data = nonce + self._cipher(key).encrypt(nonce, content.data, None)
        try:
            self._write(self._file(key), data)
        except OSError as error:
            if not self._has_warned:
                logger.warning(f"cache_folder can't be written, so prefixes are kept in memory only: {error}")
            self._has_warned = True

    def _write(self, file: Path, data: bytes) -> None:
        if len(data) > self._room_bytes:
            self._room_bytes = self._trim(len(data))
        if len(data) > self._room_bytes:
            return
        self._room_bytes -= len(data)
        # One that a crash leaves behind has the suffix too, and so is trimmed in its turn.
        with tempfile.NamedTemporaryFile(dir=self._path, suffix=SUFFIX, delete=False) as partial:
            partial.write(data)
        os.replace(partial.name, file)

    def _trim(self, wanted_bytes: int = 0) -> int:
        """Makes room, and returns how much may be written before the next look. Other replicas write meanwhile too."""
        files = []
        for file in self._path.glob(f"*{SUFFIX}"):
            with suppress(FileNotFoundError):
                status = file.stat()
                files.append((status.st_mtime_ns, status.st_size, file))
        allowance = max(self._limit_bytes - int(self._limit_bytes * TRIM_TO), min(wanted_bytes, self._limit_bytes))
        total = sum(size for _, size, _ in files)
        for _, size, file in sorted(files):
            if total + allowance <= self._limit_bytes:
                break
            file.unlink(missing_ok=True)
            total -= size
        return allowance

    def _file(self, key: PageKey) -> Path:
        return self._path / (self._derive(key, b"name").hex() + SUFFIX)

    def _cipher(self, key: PageKey) -> AESGCM:
        return AESGCM(self._derive(key, b"key"))

    def _derive(self, key: PageKey, purpose: bytes) -> bytes:
        kind, digest = key
        return hmac.digest(digest, b":".join([purpose, kind.value.encode(), self._identity]), "sha256")
