"""Gives a model's deployment a version of its own, so that a change to one model restarts no other.

Serve restarts a replica when its deployment's version changes, and gives every deployment of an application one
version: a hash of all of `args`. It has no option for another, so the deployment's config keeps its own.
"""

import hashlib
import json
from importlib.metadata import version
from typing import Any

from ray.serve._private.config import DeploymentConfig

from ..config.schema import ModelConfig


class _VersionedConfig(DeploymentConfig):
    """Serve sets `version` just before it serializes a config for its controller, so this one sets it again."""

    _own_version: str = ""

    def to_proto(self) -> Any:
        self.version = self._own_version
        return super().to_proto()


def model_version(replica: type, model: ModelConfig) -> str:
    """A hash of what a replica loads by. Serve itself compares the resources and the environment."""
    entry = model.model_dump(mode="json", exclude={"autoscaling"})
    identity = [version("raysponse"), replica.__module__, replica.__qualname__, entry]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def with_version(deployment: Any, own_version: str) -> Any:
    versioned = deployment.options()
    versioned._deployment_config = _VersionedConfig.model_construct(**dict(deployment._deployment_config))
    versioned._deployment_config._own_version = own_version
    return versioned
