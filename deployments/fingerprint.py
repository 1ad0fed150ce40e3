"""How an ingress and a replica tell that they have the same model's files."""

import hashlib
from pathlib import Path

from pydantic_core import to_json

from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.core.source.name import ModelName

from .config.schema import ModelConfig


def fingerprint_of(config: ModelConfig, source: ModelSource) -> str:
    """Names a model's files. An ingress has no weights to read, so their source stands for them."""
    identity = [config.model, source.commit, config.engine, config.adapters, source.description_fingerprint]
    return hashlib.sha256(to_json(identity)).hexdigest()[:16]


class FolderWatch:
    """Tells a replica when its folder has come to hold another model, for which no new ingress could plan its jobs."""

    def __init__(self, config: ModelConfig, source: ModelSource, fingerprint: str) -> None:
        self._config = config
        self._source = source
        self._fingerprint = fingerprint
        self._checked = self._stamp()

    def is_replaced(self) -> bool:
        """Not while the folder is missing or half written: a new replica could not start then."""
        place, _ = ModelName.parse(self._config.model)
        if self._source.commit or not Path(place).expanduser().exists():
            return False
        try:
            stamp = self._stamp()
            if stamp == self._checked:
                return False
            source = ModelSource.fetch(self._config.model, weights=True)
            if fingerprint_of(self._config, source) == self._fingerprint:
                self._checked = stamp
                return False
            source.load_tokenizer()
            return bool(source.config and (source.gguf or source.tensor_files))
        except (OSError, StartupError):
            return False

    def _stamp(self) -> list[tuple[int, int]]:
        """The files' sizes and times, which spare reading them at every check."""
        files = [*sorted(self._source.folder.glob("*.json")), *self._source.weight_files]
        stats = [file.stat() for file in files if file.exists()]
        return [(stat.st_size, stat.st_ctime_ns) for stat in stats]
