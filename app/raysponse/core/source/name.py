"""The ways in which a config's `model` is written."""

from pathlib import Path
from typing import NamedTuple

_HUB_PREFIXES = ("hf.co/", "huggingface.co/")  # Ollama's.


class ModelName(NamedTuple):
    place: str  # A file, a folder or a repository.
    quant: str | None  # Picks among its GGUF files.

    @classmethod
    def parse(cls, model: str) -> "ModelName":
        if Path(model).expanduser().exists():
            return cls(model, None)
        for prefix in _HUB_PREFIXES:
            model = model.removeprefix(prefix)
        place, colon, quant = model.rpartition(":")
        if not colon:
            return cls(model, None)
        return cls(place, None if quant in ("", "latest") else quant)
