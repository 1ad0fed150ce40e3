"""Logprobs for the scripted model."""

from raysponse.core.job import Logprobs
from raysponse.engine.interface import Sampled


def score_tokens(runner, monkeypatch):
    """Each token gets -0.5, and its rivals, the ids after it, get less."""
    run = runner.run

    def scored(token, count):
        if count is None:
            return Sampled(token)
        return Sampled(token, Logprobs(-0.5, tuple((token + rank, -0.5 - rank) for rank in range(count))))

    def scoring(spans):
        counts = [span.job.top_logprobs for span in spans if span.samples]
        return [scored(sampled.token, count) for sampled, count in zip(run(spans), counts, strict=True)]

    monkeypatch.setattr(runner, "run", scoring)
