"""Whether a model can answer now."""

import time
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ModelStatus:
    state: Literal["asleep", "starting", "ready", "failed"]
    phase: str | None = None  # Of a start.
    progress: float | None = None  # Of that phase, from 0 to 1, where it is counted.
    error: str | None = None  # Why it failed, or what a start waits for.


READY = ModelStatus("ready")
ASLEEP = ModelStatus("asleep")


@dataclass
class PendingModel:
    """A model of the config whose tokenizer and template this ingress has not got. It goes on trying."""

    name: str
    status: ModelStatus
    aliases: list[str] = field(default_factory=list)
    created: int = field(default_factory=lambda: int(time.time()))
