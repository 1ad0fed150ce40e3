"""Folders that we write to describe a model. Each is named by a hash of its content, so none is ever stale."""

import hashlib
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from raysponse.core.errors import StartupError

Files = Mapping[str, bytes | Path]  # By their paths in the folder: a content, or a file to link to.


def cached_folder(files: Files) -> Path:
    """The folder that holds just these files. Any number of processes may ask for it at once."""
    import platformdirs  # Here, so that the backend needs only what torch and transformers bring.

    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(name.encode())
        digest.update(hashlib.sha256(bytes(content)).digest())
    root = platformdirs.user_cache_path("raysponse") / "models"
    folder = root / digest.hexdigest()[:32]
    try:
        if not all((folder / name).exists() for name in files):
            root.mkdir(parents=True, exist_ok=True)
            _write(files, folder)
    except OSError as error:
        raise StartupError(f"{root} can't be written ({error.strerror}): set XDG_CACHE_HOME to a folder.") from None
    return folder


def links_to(folder: Path) -> dict[str, Path]:
    """A model folder's files, for a folder that has them too."""
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return {file.relative_to(folder).as_posix(): file.absolute() for file in files if file.is_file()}


def _write(files: Files, folder: Path) -> None:
    """Each file is moved into place when it is whole, which also mends a folder that a cleaner has thinned."""
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        for index, (name, content) in enumerate(files.items()):
            file = draft / str(index)
            if isinstance(content, Path):
                file.symlink_to(content)
            else:
                file.write_bytes(content)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(folder / name)
    finally:
        shutil.rmtree(draft)
