"""Logprobs for the scripted model."""

from raysponse.engine.interface import Sampled
from support.runner import made_up_logprobs


def score_tokens(runner, monkeypatch):
    """Each token gets -0.5, and its rivals, the ids after it, get less."""
    run = runner.run

    def scored(token, count):
        if count is None:
            return Sampled(token)
        return Sampled(token, made_up_logprobs(token, count))

    def scoring(spans):
        counts = [span.job.top_logprobs for span in spans if span.samples]
        return [scored(sampled.token, count) for sampled, count in zip(run(spans), counts, strict=True)]

    monkeypatch.setattr(runner, "run", scoring)
