"""A LoRA adapter's files, as PEFT saves them."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from raysponse.core.errors import StartupError
from raysponse.core.source.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from raysponse.core.source.files import refuse_lfs_pointer
from raysponse.core.source.model_source import ModelSource

FILES = [ADAPTER_CONFIG, ADAPTER_WEIGHTS]


@dataclass(frozen=True)
class Adapter:
    folder: Path
    rank: int

    @classmethod
    def fetch(cls, source: str) -> "Adapter":
        folder = Path(source).expanduser()
        if not folder.is_dir():
            folder = _download(source)
        for name in FILES:
            if not (folder / name).exists():
                raise StartupError(f"The adapter {source} can't be served, since it has no {name}.")
            refuse_lfs_pointer(folder / name)
        config = ModelSource(folder).read_json(ADAPTER_CONFIG)
        try:
            return cls(folder, rank=int(config["r"]))
        except (KeyError, TypeError, ValueError):
            raise StartupError(f"The adapter {source} states no rank `r` in its {ADAPTER_CONFIG}.") from None

    @property
    def fingerprint(self) -> str:
        return ModelSource(self.folder).fingerprint


def _download(source: str) -> Path:
    try:
        return Path(snapshot_download(source, allow_patterns=FILES))
    except (HfHubHTTPError, LocalEntryNotFoundError, ValueError):
        raise StartupError(f"The adapter {source} is not a folder, and Hugging Face didn't supply it.") from None
