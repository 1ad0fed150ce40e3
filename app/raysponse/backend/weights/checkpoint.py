"""What every format's reader provides."""

from typing import NamedTuple, Protocol

import torch

from raysponse.backend.weights.matrix import StoredMatrix


class Expert(NamedTuple):
    """One expert's matrices, each as an nn.Linear would hold it, however the model lays them out."""

    gate: StoredMatrix | None  # An expert with a plain activation has none.
    up: StoredMatrix
    down: StoredMatrix


class Checkpoint(Protocol):
    """A checkpoint's weights, for one model. Names are those of that model's `state_dict`.

    Whatever opens one has checked that it fills the model, and that nothing in it would go unapplied.
    """

    @property
    def description(self) -> str:
        """Its format, as a phrase for the log: "bfloat16", "AWQ", "GGUF Q4_K_M"."""

    def tensor(self, name: str) -> torch.Tensor:
        """Any parameter or stored buffer, whole, in the model's shape. One that is quantized is expanded to floats."""

    def matrix(self, name: str) -> StoredMatrix:
        """A parameter of two dimensions. Names that are tied to each other give the same object."""

    def expert(self, module: str, index: int) -> Expert:
        """`module` holds the parameters of all of a layer's experts, as in "model.layers.0.mlp.experts".

        Asking again gives the same object.
        """
