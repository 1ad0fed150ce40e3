"""Whether a model can answer now."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ModelStatus:
    state: Literal["asleep", "starting", "ready", "failed"]
    phase: str | None = None  # Of a start.
    progress: float | None = None  # Of that phase, from 0 to 1, where it is counted.
    error: str | None = None  # Why it failed, or what a start waits for.


READY = ModelStatus("ready")
ASLEEP = ModelStatus("asleep")
