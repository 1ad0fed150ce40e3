import random

import pytest
import torch

from raysponse.backend.sampling import native, sampler
from raysponse.core.job import Job, Sampling
from raysponse.engine.interface import Span

pytest.importorskip("raysponse.backend.cpu._kernels")


def test_c_draws_what_torch_does(monkeypatch):
    rng = random.Random(0)
    torch.manual_seed(0)
    logits = 3 * torch.randn(600, 1001)
    logits[::3].masked_fill_(torch.rand(200, 1001) < 0.99, -torch.inf)[:, 1000] = 0
    spans = []
    for seed in range(len(logits)):
        sampling = Sampling(
            temperature=rng.choice([0, 1e-300, 0.3, 0.8, 1, 5]),
            top_k=rng.choice([1, 2, 40, 256]),
            top_p=rng.choice([0, 0.5, 0.95, 1]),
            min_p=rng.choice([0, 0.05, 1]),
        )
        spans.append(Span(0, Job([7], 9, sampling, seed=seed), [7], 0, 1, []))
    assert all(native.can_draw(logits, sampler.chain(span), span.job.sampling.top_k) for span in spans)
    in_c = sampler.sample(logits.clone(), spans)
    monkeypatch.setattr(native, "_kernels", None)
    assert in_c == sampler.sample(logits.clone(), spans)
