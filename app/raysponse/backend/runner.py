"""A forward pass and the sampler, as the engine's Runner."""

from collections.abc import Collection, Sequence

import torch

from raysponse.backend.drafting import ModelDrafter
from raysponse.backend.model.forward import Forward
from raysponse.backend.model.pages import TensorPages
from raysponse.backend.sampling.candidates import beside
from raysponse.backend.sampling.logprobs import TokenScores
from raysponse.backend.sampling.sampler import Draws
from raysponse.core.job import Job
from raysponse.engine.interface import PageKind, Pending, Sampled, Span


class PendingStep:
    """A step's draws and its scores of prompt tokens, which a GPU may still be computing."""

    draws: Draws

    def __init__(self, logits: torch.Tensor, spans: Sequence[Span], held_logits: dict[int, torch.Tensor]) -> None:
        self._spans = spans
        self._held_logits = held_logits
        self._prompt_scores: dict[int, tuple[Sequence[int], TokenScores]] = {}  # By key.
        self._logits = self._score_prompts(logits) if any(span.scored for span in spans) else logits

    @torch.inference_mode()
    def draw(self, late: Collection[int] = ()) -> None:
        drawing = [draw for span in self._spans for draw in span.draws()]
        for row, span in enumerate(drawing if late else ()):
            if span.key in late:
                self._held_logits[span.key] = self._logits[row : row + 1].clone()
        self.draws = Draws(self._logits, drawing)
        del self._logits  # The next step's are as large.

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
        self._held_logits: dict[int, torch.Tensor] = {}  # By key, of the sequences whose masks were late.
        self.capacity = forward.capacity
        self.media = forward.media
        storage = forward.storage()
        if drafter:
            storage[PageKind.BLOCK] += drafter.own_blocks()
        self.pages = {kind: TensorPages(tensors) for kind, tensors in storage.items()}
        self.vocabulary_size = _logits_width(forward)

    def start(self, spans: Sequence[Span], after: Pending | None = None) -> PendingStep:
        if torch.get_num_threads() != self._threads:  # OpenMP keeps this for each thread, so loading can't set it.
            torch.set_num_threads(self._threads)
        with torch.inference_mode():
            assert after is None or after is self._last_step
            computing = [span for span in spans if span.start < span.end]
            logits = self._compute(computing) if computing else None
            if logits is None or len(computing) < len(spans):
                logits = self._with_held_logits(logits, spans, computing)
            self._last_step = PendingStep(logits, spans, self._held_logits)
        return self._last_step

    def run(self, spans: Sequence[Span]) -> list[Sampled]:
        """One step, waited for."""
        pending = self.start(spans)
        pending.draw()
        return pending.result()

    def release(self, key: int) -> None:
        self._held_logits.pop(key, None)
        self._forward.release(key)

    def _compute(self, spans: list[Span]) -> torch.Tensor:
        indices = [index for index, span in enumerate(spans) if span.is_carried]
        carried = None
        if indices:
            assert self._last_step
            carried = (indices, self._last_step.draws.tokens_of([spans[index].key for index in indices]))
        if self.drafter:
            self.drafter.follow(spans)
        return self._forward.logits(spans, carried)

    def _with_held_logits(
        self, logits: torch.Tensor | None, spans: Sequence[Span], computing: list[Span]
    ) -> torch.Tensor:
        computed = iter(() if logits is None else logits.split([span.logit_count for span in computing]))
        rows = [next(computed) if span.start < span.end else self._held_logits.pop(span.key) for span in spans]
        return torch.cat(rows)


@torch.inference_mode()
def _logits_width(forward: Forward) -> int:
    """A model reads every token that it can write. A tokenizer may know more than that."""
    try:
        return forward.logits([Span(0, Job([0], 1), [0], 0, 1, [0])]).shape[1]
    finally:
        forward.release(0)
