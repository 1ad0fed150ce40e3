"""What takes the place of a module's `weight` where the matrix stays packed, on a CPU or a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only


class StandInWeight(ABC):
    """Stands in for a matrix of floats. torch hands it the calls to `linear` and `embedding`.

    So a module keeps its own `forward`, with any scaling in it. A model that does anything else with the matrix gets
    it as floats, which are then kept.
    """

    @abstractmethod
    def linear(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def _unpack(self) -> Tensor: ...

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and isinstance(args[1], cls):
            if function is functional.linear:
                return args[1].linear(args[0], *args[2:], **kwargs)
            if function is functional.embedding and kwargs.get("max_norm") is None:
                return args[1].embed(args[0])
        args, kwargs = tree_map_only(cls, lambda weight: weight._floats, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # torch and Python probe for such names.
            raise AttributeError(name)
        return getattr(self._floats, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self._floats[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self._floats @ other

    @cached_property
    def _floats(self) -> Tensor:
        return self._unpack()
