"""The ways in which a config's `model` is written."""

from pathlib import Path
from typing import NamedTuple

from raysponse.core.gguf.names import is_gguf

_HUB_PREFIXES = ("hf.co/", "huggingface.co/")  # Ollama's.
_BUCKET_PREFIXES = ("s3://", "gs://")


def is_bucket(model: str) -> bool:
    return model.startswith(_BUCKET_PREFIXES)


class ModelName(NamedTuple):
    place: str  # A file, a folder, a repository or a folder in a bucket.
    quant: str | None  # Picks among its GGUF files.

    @classmethod
    def parse(cls, model: str) -> "ModelName":
        if Path(model).expanduser().exists():
            return cls(model, None)
        if is_bucket(model) and is_gguf(model) and model.count(":") == 1:
            folder, _, file = model.rpartition("/")
            return cls(folder, file)
        for prefix in _HUB_PREFIXES:
            model = model.removeprefix(prefix)
        place, colon, quant = model.rpartition(":")
        if not colon or quant.startswith("//"):
            return cls(model, None)
        return cls(place, None if quant in ("", "latest") else quant)
