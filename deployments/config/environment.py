"""The variables that we read, and the files in the data folder that outlive a restart."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

API_KEY_VARIABLE = "RAYSPONSE_API_KEY"
ALLOW_NO_API_KEY_VARIABLE = "RAYSPONSE_ALLOW_NO_API_KEY"
DATA_FOLDER_VARIABLE = "RAYSPONSE_DATA_DIR"
ENCRYPTION_KEY_VARIABLE = "RAYSPONSE_ENCRYPTION_KEY"
LOST_KEYS_VARIABLE = "RAYSPONSE_LOST_ENCRYPTION_KEYS"
STORE_VARIABLE = "RAYSPONSE_STORE"

ENCRYPTION_KEY_FILE = "encryption.key"
INSTALLATION_ID_FILE = "installation.id"


def data_folder() -> Path:
    return Path(os.environ.get(DATA_FOLDER_VARIABLE) or platformdirs.user_data_path("raysponse")).absolute()


def split_list(text: str) -> list[str]:
    """The entries of a list that is written with commas or spaces."""
    return text.replace(",", " ").split()


def read_or_create(name: str) -> str:
    """The text of a file in the data folder. A missing one is made, with a random token."""
    file = data_folder() / name
    if file.exists():
        return file.read_text()
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as fresh, suppress(FileExistsError):
        fresh.write(secrets.token_urlsafe(32))
        fresh.flush()
        os.fsync(fresh.fileno())
        os.link(fresh.name, file)  # Whole or not at all, and the first of two servers wins.
    return file.read_text()
