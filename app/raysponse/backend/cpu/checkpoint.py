"""A folder's safetensors, read one tensor at a time."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from raysponse.core.errors import StartupError


class SafetensorsReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists():
            self._files = dict.fromkeys(self._open(single).keys(), single)
        elif index.exists():
            self._files = {name: folder / file for name, file in json.loads(index.read_text())["weight_map"].items()}
        else:
            raise StartupError(f"There is no model.safetensors in {folder}.")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """The file is opened anew each time, so that its pages are unmapped when the tensor is dropped."""
        stored = name if name in self else name.removeprefix("model.")  # As a model without its head saves it.
        if stored not in self:
            raise StartupError(f"The checkpoint in {self._folder} has no {name}.")
        tensor: torch.Tensor = self._open(self._files[stored]).get_tensor(stored)
        if tensor.shape != shape:
            raise StartupError(f"{name} in {self._folder} is {tuple(tensor.shape)}, and config.json implies {shape}.")
        return tensor

    @staticmethod
    def _open(file: Path) -> safe_open:
        try:
            return safe_open(file, framework="pt")
        except (OSError, SafetensorError) as error:
            raise StartupError(f"{file} can't be read: {error}.") from error
