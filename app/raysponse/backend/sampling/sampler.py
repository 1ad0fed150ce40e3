"""From logits to one token a row: bias and masks over the whole vocabulary, each row's chain, then a seeded draw."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import torch

from raysponse.backend.sampling import filters, mirostat, native
from raysponse.backend.sampling.candidates import Candidates, Filter, beside, to_host
from raysponse.backend.sampling.draw import chance, draw
from raysponse.backend.sampling.logprobs import TokenScores
from raysponse.backend.sampling.masks import add_bias, apply_masks, ban_end_tokens
from raysponse.backend.sampling.penalties import dry, penalties
from raysponse.engine.interface import Sampled, Span


def chain(span: Span) -> tuple[Filter, ...]:
    """A row's filters: only those that would change something, in the order that they apply."""
    sampling = span.job.sampling
    has_penalty = sampling.repeat_penalty != 1 or sampling.presence_penalty != 0 or sampling.frequency_penalty != 0
    has_xtc = sampling.xtc_probability > 0 and sampling.xtc_threshold <= 0.5
    is_dynamic = sampling.dynatemp_range > 0
    steps: dict[str, tuple[Filter, bool]] = {
        "penalties": (penalties, has_penalty),
        "dry": (dry, sampling.dry_multiplier != 0),
        "top_n_sigma": (filters.top_n_sigma, sampling.top_nsigma > 0),
        "top_k": (filters.top_k, sampling.top_k > 0),
        "typical_p": (filters.typical_p, sampling.typical_p < 1),
        "top_p": (filters.top_p, sampling.top_p < 1),
        "min_p": (filters.min_p, sampling.min_p > 0),
        "xtc": (filters.xtc, has_xtc and chance(span) < sampling.xtc_probability),
        "temperature": (
            filters.dynamic_temperature if is_dynamic else filters.temperature,
            is_dynamic or sampling.temperature != 1,
        ),
    }
    ordered = tuple(step for step, is_on in (steps[name] for name in sampling.order) if is_on)
    if sampling.temperature == 0:
        return (*(step for step in ordered if step in (penalties, dry)), filters.greedy)
    if sampling.mirostat_mode:
        return filters.temperature, mirostat.MODES[sampling.mirostat_mode]
    return ordered


def sample(logits: torch.Tensor, spans: Sequence[Span]) -> list[Sampled]:
    """Draws a token from each row, under the span for that row. It overwrites `logits`."""
    return Draws(logits, spans).result()


class Draws:
    """Sampling that may still be running on a GPU. Only `result` waits, and for no work that was queued later."""

    def __init__(self, logits: torch.Tensor, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._scores = TokenScores(logits, [span.job.top_logprobs for span in spans])
        self._tokens, self._surprises = _draw_all(logits, spans)
        self._scores.score(self._tokens)
        self._host_tokens = to_host(self._tokens)
        self._done = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

    def tokens_of(self, keys: Sequence[int]) -> torch.Tensor:
        """The tokens that these sequences drew, still on the device."""
        rows = {span.key: row for row, span in enumerate(self._spans)}
        return self._tokens[beside(self._tokens, [rows[key] for key in keys])]

    def result(self) -> list[Sampled]:
        if self._done:
            self._done.synchronize()
        logprobs = self._scores.logprobs()
        mus = {row: mirostat.next_mu(self._spans[row], float(bits)) for row, bits in self._surprises.items()}
        return [Sampled(token, logprobs.get(row), mus.get(row)) for row, token in enumerate(self._host_tokens.tolist())]


def _draw_all(logits: torch.Tensor, spans: Sequence[Span]) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    """The tokens, and their surprises in the rows that Mirostat steers."""
    add_bias(logits, spans)
    ban_end_tokens(logits, spans)
    apply_masks(logits, spans)

    # Rows that need the same filters go through them together, each with its own values.
    groups: dict[tuple[tuple[Filter, ...], int], list[int]] = defaultdict(list)
    for row, span in enumerate(spans):
        groups[chain(span), span.job.sampling.top_k].append(row)

    tokens = torch.empty(len(spans), dtype=torch.int64, device=logits.device)
    surprises: dict[int, torch.Tensor] = {}
    vocabulary = _vocabulary(logits.shape[1], logits.device)
    for (steps, top_k), rows in groups.items():
        if native.can_draw(logits, steps, top_k):
            tokens.numpy()[rows] = [native.draw(logits, row, steps, spans[row]) for row in rows]
            continue
        members = [spans[row] for row in rows]
        index = beside(logits, rows)
        own_logits = logits if len(groups) == 1 else logits[index]
        candidates = Candidates(own_logits, vocabulary.expand(len(rows), -1), is_whole=True)
        for narrow in steps:
            candidates = narrow(candidates, members)
        drawn = draw(candidates, members)
        tokens[index] = drawn
        if steps and steps[-1] in mirostat.MODES.values():
            surprises.update(zip(rows, to_host(mirostat.surprise(candidates, drawn)), strict=True))
    return tokens, surprises


@cache
def _vocabulary(width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(width, device=device)
