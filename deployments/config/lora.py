"""A LoRA adapter's files, as PEFT saves them."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from raysponse.core.errors import StartupError
from raysponse.core.model_source import ModelSource

FILES = DESCRIPTION, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    folder: Path
    rank: int

    @classmethod
    def fetch(cls, source: str) -> "Adapter":
        folder = Path(source).expanduser()
        try:
            folder = folder if folder.is_dir() else Path(snapshot_download(source, allow_patterns=list(FILES)))
        except (HfHubHTTPError, LocalEntryNotFoundError, ValueError):
            raise StartupError(f"The adapter {source} is not a folder, and Hugging Face didn't supply it.") from None
        if missing := [name for name in FILES if not (folder / name).exists()]:
            raise StartupError(f"The adapter {source} can't be served, since it has no {missing[0]}.")
        try:
            return cls(folder, int(json.loads((folder / DESCRIPTION).read_bytes())["r"]))
        except (KeyError, TypeError, ValueError):
            raise StartupError(f"The adapter {source} states no rank `r` in its {DESCRIPTION}.") from None

    @property
    def fingerprint(self) -> str:
        return ModelSource(self.folder).fingerprint
