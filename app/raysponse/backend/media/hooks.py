"""Hooks on what a model hands its text decoder. Each acts for one thread, so encoding can run beside the steps."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from raysponse.backend.media.processor import Inputs


class InputHook:
    """Lets a thread see, change or stop its own calls to a module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._local = threading.local()
        module.register_forward_pre_hook(self._hook, with_kwargs=True)

    @contextmanager
    def calling(self, visit: Callable[[Inputs], None]) -> Iterator[None]:
        """`visit` sees the keyword arguments of this thread's calls to the module, and may change them."""
        outer = getattr(self._local, "visit", None)
        self._local.visit = visit
        try:
            yield
        finally:
            self._local.visit = outer

    def intercept(self, call: Callable[[], object]) -> Inputs:
        """Runs `call` as far as the module, and returns what that would have been given."""
        seen: Inputs = {}

        def stop(inputs: Inputs) -> None:
            seen.update(inputs)
            raise _Reached

        with self.calling(stop), suppress(_Reached):
            call()
        return seen

    def _hook(self, module: torch.nn.Module, arguments: Any, inputs: Inputs) -> tuple[Any, Inputs]:
        visit = getattr(self._local, "visit", None)
        if visit:
            visit(inputs)
        return arguments, inputs


class _Reached(Exception):
    """Ends a call that has come as far as the module."""
