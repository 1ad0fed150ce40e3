"""What operators learn of each reply: counts and times, and no text."""

import time
from dataclasses import dataclass, field

from pydantic_core import from_json

from raysponse.core.logs import logger
from raysponse.core.wire import JsonDict
from raysponse.service.output.builder import ResponseBuilder


@dataclass
class Report:
    model: str
    draft: ResponseBuilder
    arrived: float
    first_token: float | None = None
    last_token: float = field(default_factory=time.monotonic)

    def note_tokens(self) -> None:
        self.last_token = time.monotonic()
        self.first_token = self.first_token or self.last_token

    @property
    def first_token_s(self) -> float | None:
        return self.first_token and self.first_token - self.arrived

    @property
    def between_tokens_s(self) -> float | None:
        gaps = self.draft.usage.output_tokens - 1
        return (self.last_token - self.first_token) / gaps if self.first_token and gaps else None

    @property
    def malformed_calls(self) -> int:
        return sum(map(_is_malformed, self.draft.output))


class Monitor:
    """Logs. A deployment's adds metrics."""

    def ended(self, report: Report) -> None:
        draft, usage = report.draft, report.draft.usage
        logger.info(
            "%s %s model=%s input=%d cached=%d output=%d first_token_ms=%.0f total_ms=%.0f",
            *(draft.id, draft.outcome, report.model, usage.input_tokens, usage.cached_tokens, usage.output_tokens),
            *((report.first_token_s or 0) * 1000, (time.monotonic() - report.arrived) * 1000),
        )

    def failed_over(self, stage: str, model: str = "") -> None:
        logger.warning("A %s replica was lost, and its work goes to another.", stage)


def _is_malformed(item: JsonDict) -> bool:
    if item["type"] != "function_call" or item["status"] != "completed":
        return False
    try:
        return not isinstance(from_json(item["arguments"]), dict)
    except ValueError:
        return True
