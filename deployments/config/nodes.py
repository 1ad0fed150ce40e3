"""Reads settings from the environments of a cluster's nodes.

Serve builds an application in a task that may run on any node, so the build's own environment can't be trusted to
hold the secrets. The head node's decides, and a node that disagrees with it stops the start.
"""

import os
import secrets
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysponse.core.errors import StartupError

from . import environment
from .environment import (
    ALLOW_NO_API_KEY_VARIABLE,
    API_KEY_VARIABLE,
    ENCRYPTION_KEY_FILE,
    ENCRYPTION_KEY_VARIABLE,
    INSTALLATION_ID_FILE,
    LOST_KEYS_VARIABLE,
    STORE_VARIABLE,
    split_list,
)

HEAD_RESOURCE = "node:__internal_head__"
SECRETS = (API_KEY_VARIABLE, STORE_VARIABLE, ENCRYPTION_KEY_VARIABLE)
ANSWER_S = 120


@dataclass(frozen=True, repr=False)
class NodeSettings:
    """What one node's environment and data folder hold."""

    variables: dict[str, str]
    data_folder: Path
    hostname: str
    installation_id: str
    kept_key: str


def read_here(makes_key: bool) -> NodeSettings:
    """With `makes_key`, a node that has no encryption key gets one."""
    variables = _variables()
    folder = environment.data_folder()
    kept_key = ""
    try:
        if ENCRYPTION_KEY_VARIABLE not in variables and (makes_key or (folder / ENCRYPTION_KEY_FILE).exists()):
            kept_key = environment.read_or_create(ENCRYPTION_KEY_FILE)
    except OSError as error:
        raise StartupError(f"{folder / ENCRYPTION_KEY_FILE} can't be read or made: {error.strerror}.") from None
    try:
        installation_id = environment.read_or_create(INSTALLATION_ID_FILE)
    except OSError:  # With PostgreSQL and a given key, the folder may be read-only. No restart is recognized then.
        installation_id = secrets.token_urlsafe()
    return NodeSettings(variables, folder, socket.gethostname(), installation_id, kept_key)


def read_on_head(makes_key: bool) -> NodeSettings:
    if is_on_head():
        return read_here(makes_key)
    try:
        settings: NodeSettings = ray.get(_start_task(_head_id(), read_here, makes_key), timeout=ANSWER_S)
    except StartupError:
        raise
    except RayError as error:
        raise StartupError(f"The head node's settings can't be read ({type(error).__name__}).") from None
    return settings


def is_on_head() -> bool:
    """Whether this process has the head node's environment. A driver has its shell's, wherever it runs."""
    context = ray.get_runtime_context()
    return bool(context.worker.mode == ray.WORKER_MODE and context.get_node_id() == _head_id())


def check_agreement(decided: dict[str, str], source: str) -> None:
    """Stop the start if any node, or this process, sets a secret otherwise than `source` does. It may leave one out."""
    _compare(decided, source, _variables(), "the process that builds the application")
    own_id = ray.get_runtime_context().get_node_id() if is_on_head() else None
    others = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != own_id]
    tasks = [_start_task(node["NodeID"], _variables) for node in others]
    if tasks:
        ray.wait(tasks, num_returns=len(tasks), timeout=ANSWER_S)
    for node, task in zip(others, tasks, strict=True):
        place = f"the node {node['NodeManagerAddress']}"
        try:
            variables = ray.get(task, timeout=0)
        except RayError:
            ray.cancel(task)
            if API_KEY_VARIABLE not in decided and _is_alive(node["NodeID"]):
                raise StartupError(f"There is no telling whether {place} has {API_KEY_VARIABLE} set.") from None
        else:
            _compare(decided, source, variables, place)


def _compare(decided: dict[str, str], source: str, variables: dict[str, str], place: str) -> None:
    for name in SECRETS:
        if name not in variables:
            continue
        if name not in decided:
            raise StartupError(f"{name} is set on {place} but not on {source}, where it is read.")
        if set(split_list(variables[name])) != set(split_list(decided[name])):
            raise StartupError(f"{name} differs between {source} and {place}; set it alike, or on the head alone.")


def _variables() -> dict[str, str]:
    names = (*SECRETS, ALLOW_NO_API_KEY_VARIABLE, LOST_KEYS_VARIABLE)
    return {name: os.environ[name] for name in names if split_list(os.environ.get(name, ""))}


def _start_task(node_id: str, function: Any, *arguments: object) -> Any:
    """It takes no CPU, since KubeRay's head has none."""
    on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=on_node).remote(*arguments)


def _head_id() -> str:
    for node in ray.nodes():
        if node["Alive"] and HEAD_RESOURCE in node["Resources"]:
            return str(node["NodeID"])
    raise StartupError("The cluster has no head node to read the API keys and the store from.")


def _is_alive(node_id: str) -> bool:
    return any(node["Alive"] and node["NodeID"] == node_id for node in ray.nodes())
