"""Ways to change what a transformers model computes, once and for one copy of it, with nothing global patched."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
import transformers


def copy_with_attention(model: transformers.PreTrainedModel, attention_name: str) -> transformers.PreTrainedModel:
    """A second tree of modules, whose language model uses the attention that is registered under a name.

    The two trees share their weights and hooks. The original stays as it is, for trials and for media, which may run
    it on another thread.
    """
    copies: dict[int, Any] = {}
    copied: transformers.PreTrainedModel = _copy_module(model, copies)
    copied.config.get_text_config(decoder=True)._attn_implementation = attention_name
    return copied


def _copy_module(module: torch.nn.Module, copies: dict[int, Any]) -> Any:
    """`copies` has what is copied already, by the original's id, so that a shared module or config stays shared."""
    if id(module) in copies:
        return copies[id(module)]
    copied = copy.copy(module)
    copies[id(module)] = copied
    copied._modules = {
        name: None if child is None else _copy_module(child, copies) for name, child in module._modules.items()
    }
    for name, value in vars(module).items():
        if isinstance(value, transformers.PreTrainedConfig):
            setattr(copied, name, copy.deepcopy(value, copies))
    return copied


def override_method(module: torch.nn.Module, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a method for one module, and not for its class."""
    setattr(module, name, replacement)


def called_function(module: torch.nn.Module, name: str) -> Callable[..., Any] | None:
    """The global function that a module's `forward` calls by this name, if it calls one."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType) or name not in forward.__code__.co_names:
        return None
    return forward.__globals__.get(name)


def override_functions(module: torch.nn.Module, replacements: dict[str, Callable[..., Any]]) -> None:
    """Gives one module a `forward` with the same code, in which some global names mean other functions.

    It lacks the decorators of the class's, which in a layer only rename old arguments or fetch offloaded weights.
    """
    own = inspect.unwrap(type(module).forward)
    names = own.__globals__ | replacements
    forward = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    override_method(module, "forward", MethodType(forward, module))
