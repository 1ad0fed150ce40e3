"""What a model's start is doing, and how long each of its phases took."""

import threading
import time


class Progress:
    """Any thread may report to it. A phase lasts until the next begins."""

    def __init__(self) -> None:
        self.phase = ""
        self._done_bytes = 0
        self._total_bytes = 0
        self._began_at = 0.0
        self._seconds: dict[str, float] = {}
        self._lock = threading.Lock()

    def begin(self, phase: str, total_bytes: int = 0, began_at: float | None = None) -> None:
        with self._lock:
            now = began_at or time.time()
            if self.phase:
                self._seconds[self.phase] = self._seconds.get(self.phase, 0) + now - self._began_at
            self.phase = phase
            self._began_at = now
            self._done_bytes = 0
            self._total_bytes = total_bytes

    def expect(self, total_bytes: int) -> None:
        """For a phase that learns its size on the way."""
        self._total_bytes = total_bytes

    def advance(self, count: int) -> None:
        with self._lock:
            self._done_bytes += count

    @property
    def share(self) -> float | None:
        """How much of this phase is done, if it counts that."""
        if not (self._total_bytes and self._done_bytes):
            return None
        return min(1.0, round(self._done_bytes / self._total_bytes, 3))

    def finish(self) -> dict[str, float]:
        """The seconds of each phase, in their order."""
        self.begin("")
        seconds, self._seconds = self._seconds, {}
        return {phase: round(spent, 2) for phase, spent in seconds.items()}


PROGRESS = Progress()  # A process starts one model.
