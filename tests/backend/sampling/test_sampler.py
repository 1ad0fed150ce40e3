import math
import random
from collections import Counter

import pytest
import torch

from raysponse.backend.sampling import sampler
from raysponse.core.job import Job, Sampling
from raysponse.engine.interface import Span

SHARES = [0.1, 0.4, 0.05, 0.3, 0.15]


def sample(logits, spans):
    return [sampled.token for sampled in sampler.sample(logits, spans)]


def span(position=0, prompt=(7,), **job):
    tokens = [*prompt] + [0] * position
    return Span(0, Job(list(prompt), 9999, **job), tokens, len(tokens) - 1, len(tokens), [])


def frequencies(spans, shares=SHARES):
    tokens = sample(torch.tensor(shares).log().repeat(len(spans), 1), spans)
    return {token: count / len(spans) for token, count in Counter(tokens).items()}


def normalized(weights):
    return pytest.approx({token: weight / sum(weights.values()) for token, weight in weights.items()}, abs=0.02)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), dict(enumerate(SHARES))),
        (Sampling(temperature=0), {1: 1}),
        (Sampling(temperature=1e-300), {1: 1}),
        (Sampling(temperature=0.5), {token: share**2 for token, share in enumerate(SHARES)}),
        (Sampling(top_k=2), {1: 4, 3: 3}),
        (Sampling(top_k=10**30), dict(enumerate(SHARES))),
        (Sampling(top_p=0.71), {1: 4, 3: 3, 4: 1.5}),  # The token that crosses p stays.
        (Sampling(top_p=0), {1: 1}),
        (Sampling(min_p=0.3), {1: 4, 3: 3, 4: 1.5}),
        (Sampling(min_p=1), {1: 1}),
        (Sampling(top_k=2, top_p=0.55), {1: 1}),  # Of what top_k leaves, the best token has 4/7.
        (Sampling(top_p=0.75, min_p=0.5), {1: 4, 3: 3}),
        (Sampling(top_p=0.6, temperature=100), {1: 1, 3: 1}),  # Temperature comes last, so it lets no token back in.
        (Sampling(min_p=0.5, temperature=100), {1: 1, 3: 1}),
        (Sampling(min_p=0.5, temperature=100, order=("temperature", "min_p")), dict.fromkeys(range(5), 1)),
        (Sampling(top_k=1, min_p=0.5, order=("min_p",)), {1: 4, 3: 3}),
        # The logits' deviation is 0.749, and they lie 0, 0.29, 0.98, 1.39 and 2.08 below the best.
        (Sampling(top_nsigma=1.25), {1: 4, 3: 3}),
        (Sampling(top_nsigma=1.35), {1: 4, 3: 3, 4: 1.5}),
        (Sampling(top_nsigma=0), dict(enumerate(SHARES))),
        (Sampling(min_p=0.5, top_nsigma=1.9, order=("min_p", "top_n_sigma")), {1: 1}),  # Two lie 2 deviations apart.
        # The entropy is 1.392, and the surprises nearest to it are those of 0.3, 0.4 and 0.15.
        (Sampling(typical_p=0), {3: 1}),
        (Sampling(typical_p=0.5), {1: 4, 3: 3}),
        (Sampling(typical_p=0.75), {1: 4, 3: 3, 4: 1.5}),
        (Sampling(xtc_probability=1, xtc_threshold=0.12), {4: 1.5, 0: 1, 2: 0.5}),
        (Sampling(xtc_probability=1, xtc_threshold=0.35), dict(enumerate(SHARES))),
        (Sampling(xtc_probability=1, xtc_threshold=0, min_p=0.3), {4: 1}),
        (Sampling(xtc_probability=0.25, xtc_threshold=0.2, top_k=2), {1: 0.75 * 4 / 7, 3: 0.75 * 3 / 7 + 0.25}),
        # The entropy is 0.865 of the most possible, so the temperature is 0 + 1.5 * 0.865 ** 8, or 0.470.
        (
            Sampling(temperature=0.5, dynatemp_range=1, dynatemp_exponent=8),
            {token: share ** (1 / 0.470) for token, share in enumerate(SHARES)},
        ),
        (Sampling(logit_bias=((2, math.log(8)), (1, -100), (99, 5))), {0: 1, 2: 4, 3: 3, 4: 1.5}),
        (Sampling(temperature=0, logit_bias=((3, 0.3),), xtc_probability=1, mirostat_mode=2), {3: 1}),
        (Sampling(mirostat_mode=2, mirostat_entropy=1, top_k=1), {1: 4, 3: 3}),  # 2 bits is a share of 1/4.
        (Sampling(mirostat_mode=2, mirostat_entropy=0.1), {1: 1}),
        # Zipf's exponent fits as 0.914, so k is (0.580 * 2 ** mu) ** (1 / 0.914): 2.5, then 3.4.
        (Sampling(mirostat_mode=1, mirostat_entropy=1), {1: 4, 3: 3}),
        (Sampling(mirostat_mode=1, mirostat_entropy=1.2), {1: 4, 3: 3, 4: 1.5}),
    ],
)
def test_draws_follow_the_definitions(sampling, weights):
    assert frequencies([span(seed=seed, sampling=sampling) for seed in range(6000)]) == normalized(weights)


@pytest.mark.parametrize("live", [[1030], [0, 7, 1030], list(range(0, 256, 32))])
def test_top_k_keeps_all_of_the_few_that_are_left(live):
    logits = torch.full([1031], -torch.inf)
    logits[live] = 0
    spans = [span(seed=seed, sampling=Sampling(top_k=8)) for seed in range(200)]
    assert set(sample(logits.repeat(200, 1), spans)) == set(live)


def test_top_k_of_a_large_vocabulary_keeps_exactly_the_best():
    logits = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    logits[100:103] = 9  # Neighbours.
    spans = [span(seed=seed, sampling=Sampling(temperature=100, top_k=8)) for seed in range(200)]
    assert set(sample(logits.repeat(200, 1), spans)) == set(logits.topk(8).indices.tolist())


def test_one_seed_draws_afresh_at_each_position():
    spans = [span(position, seed=5) for position in range(4000)]
    assert frequencies(spans) == normalized(dict(enumerate(SHARES)))


def test_a_long_tail_gets_its_share():
    tail = [0.5 / 4000] * 4000
    assert frequencies([span(seed=seed) for seed in range(2000)], [0.5, *tail])[0] == pytest.approx(0.5, abs=0.03)
    nucleus = frequencies([span(seed=seed, sampling=Sampling(top_p=0.75)) for seed in range(2000)], [0.5, *tail])
    assert nucleus[0] == pytest.approx(2 / 3, abs=0.03) and max(nucleus) <= 2001


@pytest.mark.parametrize(
    ("sampling", "weights"), [(Sampling(temperature=0), {3: 1}), (Sampling(top_k=2), {3: 2, 0: 2 / 3})]
)
def test_ignore_eos_bans_end_tokens_before_any_filter(sampling, weights):
    job = {"sampling": sampling, "end_tokens": frozenset({1, 4, 99}), "ignore_eos": True}
    assert frequencies([span(seed=seed, **job) for seed in range(4000)]) == normalized(weights)


def test_end_tokens_are_drawn_unless_banned():
    job = {"sampling": Sampling(temperature=0), "end_tokens": frozenset({1})}
    spans = [span(**job), span(**job, ignore_eos=True), span(**job)]
    assert sample(torch.tensor([SHARES] * 3), spans) == [1, 3, 1]


def test_a_row_draws_the_same_in_any_batch_and_after_any_prompt():
    rng = random.Random(0)
    logits = torch.randn(200, 3072, generator=torch.Generator().manual_seed(0)).mul(8).round() / 4  # Full of ties.
    choices = [0, 0.7, 1, 2], [0, 5, 40], [1, 0.9, 0.5], [0, 0.05, 0.2]
    jobs = [{"seed": seed, "sampling": Sampling(*map(rng.choice, choices))} for seed in range(len(logits))]
    together = sample(logits.clone(), [span(3, **job) for job in jobs])
    assert together == [sample(row[None], [span(3, [1, 2], **job)])[0] for row, job in zip(logits, jobs, strict=True)]


def test_rounding_in_the_logits_seldom_changes_a_draw():
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 300, 2000, generator=generator)
    spans = [span(seed=seed, sampling=Sampling(top_k=40)) for seed in range(300)]
    pairs = zip(sample(logits + 0.005 * noise, spans), sample(logits, spans), strict=True)
    assert sum(one != other for one, other in pairs) <= 10


def test_every_integer_is_a_seed_of_its_own():
    seeds = [0, 1, -1, 2**32, 2**64, 2**64 + 1, -(2**64), math.factorial(3000)]
    replies = {tuple(sample(torch.zeros(8, 1000), [span(at, seed=seed) for at in range(8)])) for seed in seeds}
    assert len(replies) == len(seeds)
