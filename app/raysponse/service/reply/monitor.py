"""What operators learn of each reply: counts and times, and no text."""

import time
from dataclasses import dataclass, field

from pydantic_core import from_json

from raysponse.core.logs import logger
from raysponse.core.tenants import tenant_name
from raysponse.service.output.encoding import STATUSES
from raysponse.service.output.events import CallItem, Outcome, OutputItem, Usage


@dataclass
class Report:
    """One reply's figures."""

    id: str
    model: str
    tenant: str
    arrived: float
    is_run: bool = False
    usage: Usage = field(default_factory=Usage)
    outcome: Outcome | None = None
    first_token: float | None = None
    last_token: float = 0

    def note_tokens(self) -> None:
        self.last_token = time.monotonic()
        self.first_token = self.first_token or self.last_token

    @property
    def status(self) -> str:
        if self.outcome:
            return STATUSES[self.outcome.finish]
        return "handed_over" if self.is_run else "abandoned"  # A run outlives its client, and goes on elsewhere.

    @property
    def first_token_s(self) -> float | None:
        return self.first_token and self.first_token - self.arrived

    @property
    def between_tokens_s(self) -> float | None:
        gaps = self.usage.output_tokens - 1
        return (self.last_token - self.first_token) / gaps if self.first_token and gaps else None

    @property
    def malformed_calls(self) -> int:
        return sum(map(_is_malformed, self.outcome.output)) if self.outcome else 0


class Monitor:
    """Logs. A deployment's subclass adds metrics."""

    def ended(self, report: Report) -> None:
        logger.info(
            "%s %s model=%s input=%d cached=%d output=%d first_token_ms=%.0f total_ms=%.0f tenant=%s",
            report.id,
            report.status,
            report.model,
            report.usage.input_tokens,
            report.usage.cached_tokens,
            report.usage.output_tokens,
            (report.first_token_s or 0) * 1000,
            (time.monotonic() - report.arrived) * 1000,
            tenant_name(report.tenant),
        )

    def encoded(self, model: str, tenant: str, tokens: int, seconds: float) -> None:
        """An embedder or a reranker has answered."""
        line = "encoded model=%s input=%d total_ms=%.0f tenant=%s"
        logger.info(line, model, tokens, seconds * 1000, tenant_name(tenant))

    def rate_limited(self, tenant: str, resource: str) -> None:
        """A request was refused. Its 429 is in the log already."""

    def failed_over(self, stage: str, model: str = "") -> None:
        logger.warning("A replica of the %s was lost, and its work goes to another.", stage)


def _is_malformed(item: OutputItem) -> bool:
    if not (isinstance(item, CallItem) and item.kind == "function" and item.status == "completed"):
        return False
    try:
        return not isinstance(from_json(item.text), dict)
    except ValueError:
        return True
