"""Where this installation keeps its data, and the key of its encrypted items."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

DATA_FOLDER_VARIABLE, ENCRYPTION_KEY_VARIABLE = "RAYSPONSE_DATA_DIR", "RAYSPONSE_ENCRYPTION_KEY"
API_KEY_VARIABLE, STORE_VARIABLE = "RAYSPONSE_API_KEY", "RAYSPONSE_STORE"


def data_folder() -> Path:
    return Path(os.environ.get(DATA_FOLDER_VARIABLE) or platformdirs.user_data_path("raysponse")).absolute()


def listed(keys: str) -> list[str]:
    return keys.replace(",", " ").split()


def kept_key() -> str:
    file = data_folder() / "encryption.key"
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as fresh, suppress(FileExistsError):
        fresh.write(secrets.token_urlsafe(32))
        fresh.flush()
        os.fsync(fresh.fileno())
        os.link(fresh.name, file)  # Whole or not at all, and the first of two servers wins.
    return file.read_text()
