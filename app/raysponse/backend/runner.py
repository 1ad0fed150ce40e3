"""A forward pass and the sampler, as the engine's Runner."""

from collections.abc import Sequence

import torch

from raysponse.backend.drafting import ModelDrafter
from raysponse.backend.model.forward import Forward
from raysponse.backend.sampling.candidates import beside
from raysponse.backend.sampling.logprobs import TokenScores
from raysponse.backend.sampling.sampler import Draws
from raysponse.core.job import Job
from raysponse.engine.interface import Pending, Sampled, Span


class PendingStep:
    """A step's draws and its scores of prompt tokens, which a GPU may still be computing."""

    def __init__(self, logits: torch.Tensor, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._prompt_scores: dict[int, tuple[Sequence[int], TokenScores]] = {}  # By key.
        if any(span.scored for span in spans):
            logits = self._score_prompts(logits)
        self.draws = Draws(logits, [draw for span in spans for draw in span.draws()])

    def result(self) -> list[Sampled]:
        drawn = self.draws.result()  # The scores were queued first, so this waits for them too.
        if not self._prompt_scores:
            return drawn
        draws = iter(drawn)
        sampled: list[Sampled] = []
        for span in self._spans:
            if span.scored:
                tokens, scores = self._prompt_scores[span.key]
                sampled += map(Sampled, tokens, scores.logprobs().values())
            sampled += [next(draws) for _ in range(span.logit_count - span.scored)]
        return sampled

    def _score_prompts(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the rows that are left, which draw."""
        drawing = []
        for span, rows in zip(self._spans, logits.split([span.logit_count for span in self._spans]), strict=True):
            if span.scored:
                first = span.end - span.logit_count + 1  # A position's logits are about the token after it.
                tokens = span.tokens[first : first + span.scored]
                scores = TokenScores(rows, [span.job.top_logprobs or 0] * span.scored)
                scores.score(beside(rows, tokens))
                self._prompt_scores[span.key] = (tokens, scores)
            drawing.append(rows[span.scored :])
        return torch.cat(drawing)


class ModelRunner:
    """Runs a Forward and samples from its logits. Make it before any block is in use: it writes to the first."""

    def __init__(self, forward: Forward, threads: int, drafter: ModelDrafter | None = None) -> None:
        self.drafter = drafter
        self._forward = forward
        self._threads = threads
        self._last_step: PendingStep | None = None
        self.capacity = forward.capacity
        self.media = forward.media
        self.vocabulary_size = _logits_width(forward)

    def start(self, spans: Sequence[Span], after: Pending | None = None) -> PendingStep:
        if torch.get_num_threads() != self._threads:  # OpenMP keeps this for each thread, so loading can't set it.
            torch.set_num_threads(self._threads)
        with torch.inference_mode():
            carried = None
            if after:
                assert self._last_step is not None and self._last_step is after
                carried = (list(range(len(spans))), self._last_step.draws.tokens_of([span.key for span in spans]))
            if self.drafter:
                self.drafter.follow(spans)
            self._last_step = PendingStep(self._forward.logits(spans, carried), spans)
        return self._last_step

    def run(self, spans: Sequence[Span]) -> list[Sampled]:
        """One step, waited for."""
        return self.start(spans).result()

    def release(self, key: int) -> None:
        self._forward.release(key)


@torch.inference_mode()
def _logits_width(forward: Forward) -> int:
    """A model reads every token that it can write. A tokenizer may know more than that."""
    try:
        return forward.logits([Span(0, Job([0], 1), [0], 0, 1, [0])]).shape[1]
    finally:
        forward.release(0)
