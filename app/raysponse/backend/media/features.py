"""Lets a model's own forward take image features that were computed earlier, on another thread."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers


class ImageFeatures:
    """Stands in for a model's `get_image_features`, for one thread at a time."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        owner: Any = model.base_model
        self._local = threading.local()
        self._own: Any = getattr(owner, "get_image_features", None)
        if self._own:
            owner.get_image_features = self._get

    def compute(self, forward: Callable[[], object]) -> object:
        """Runs `forward` as far as the features. None for a model that has no such step."""
        found = []

        def stop(*arguments: Any, **named: Any) -> None:
            found.append(self._own(*arguments, **named))
            raise _Computed

        if self._own:
            with self._answering(stop), suppress(_Computed):
                forward()
        return found[0] if found else None

    @contextmanager
    def given(self, features: object) -> Iterator[None]:
        """Within it, the model gets these features. With None, it computes them."""
        with self._answering(None if features is None else lambda *_, **__: features):
            yield

    @contextmanager
    def _answering(self, answer: Callable[..., object] | None) -> Iterator[None]:
        self._local.answer = answer
        try:
            yield
        finally:
            self._local.answer = None

    def _get(self, *arguments: Any, **named: Any) -> Any:
        return (getattr(self._local, "answer", None) or self._own)(*arguments, **named)


def tensor_bytes(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(tensor_bytes, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


class _Computed(Exception):
    """Ends a forward pass that has come as far as the features."""
