"""What depends on more than the logits: history, masks and Mirostat's mu. Then all settings together."""

import math
import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from raysponse.backend.sampling.candidates import Candidates
from raysponse.backend.sampling.penalties import dry, penalties
from raysponse.backend.sampling.sampler import sample
from raysponse.core.job import ORDER, Job, Sampling
from raysponse.engine.interface import Span
from raysponse.prompt.dry_breakers import Breakers
from support.checkpoints import byte_tokenizer

SHARES = [0.1, 0.4, 0.05, 0.3, 0.15]


def span(tokens=(0,), mask=None, mu=None, **job):
    return Span(0, Job(list(tokens), 9, **job), list(tokens), 0, len(tokens), [], mask, mu)


def bits(*tokens):
    return sum(1 << token for token in tokens).to_bytes(max(tokens, default=0) // 8 + 1, "little")


def after(step, logits, tokens, **settings):
    """The logits after one step, which must be the same whether or not a filter has reordered them."""
    spans = [span(tokens, sampling=Sampling(**settings))]
    whole = Candidates(torch.tensor([logits]), torch.arange(len(logits))[None], is_whole=True)
    reordered = step(whole.select(whole.tokens.flip(1)), spans).logits.flip(1)
    assert torch.equal(step(whole, spans).logits, reordered)
    return reordered[0].tolist()


def dry_costs(tokens, width=5, **settings):
    costs = after(dry, [0.0] * width, tokens, **{"dry_multiplier": 1, "dry_base": 2, **settings})
    return {token: round(-cost, 3) for token, cost in enumerate(costs) if cost}


@pytest.mark.parametrize(
    ("settings", "logits"),
    [
        ({"repeat_penalty": 2}, [2, -2, 1.5, 2]),
        ({"repeat_penalty": 2, "repeat_last_n": 2}, [4, -2, 3, 2]),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [4, -1, 3, 2]),
        ({"presence_penalty": -1, "repeat_last_n": -1}, [5, 0, 4, 2]),
        ({"repeat_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 1}, [0.5, -4, 0, 2]),
    ],
)
def test_penalties(settings, logits):
    assert after(penalties, [4.0, -1.0, 3.0, 2.0], [99, 0, 2, 1, 1], **settings) == logits


@pytest.mark.parametrize(
    ("settings", "costs"),
    [
        ({}, {3: 2, 4: 1}),
        ({"dry_allowed_length": 3, "dry_multiplier": 0.5}, {3: 0.5}),
        ({"dry_penalty_last_n": 6}, {4: 1}),
        ({"dry_penalty_last_n": 0}, {}),
        ({"dry_breakers": ((0, 0),)}, {3: 1, 4: 1}),
        ({"dry_breakers": ((0, 3),)}, {4: 1}),
        ({"dry_breakers": ((1, 1, 0),)}, {}),
        ({"dry_breakers": ((1, 1, 4),)}, {3: 2, 4: 1}),
    ],
)
def test_dry(settings, costs):
    assert dry_costs([0, 1, 2, 3, 1, 2, 4, 0, 1, 2], **settings) == costs


def test_dry_equals_a_plain_search():
    rng = random.Random(0)
    for _ in range(200):
        tokens, allowed = rng.choices(range(3), [5, 2, 1], k=rng.randint(1, 14)), rng.randrange(4)
        costs = {}
        for length in range(allowed, len(tokens)):
            for at in range(max(length, 1), len(tokens)):
                if tokens[at - length : at] == tokens[len(tokens) - length :]:
                    costs[tokens[at]] = 2 ** (length - allowed)
        assert dry_costs(tokens, dry_allowed_length=allowed) == costs


def test_dry_stops_a_loop_as_long_as_a_context():
    sampling = Sampling(temperature=0, dry_multiplier=1, dry_penalty_last_n=-1, dry_breakers=((0, 2),))
    assert sample(torch.tensor([SHARES]), [span([1] * 100_000, sampling=sampling)])[0].token == 3


def test_breakers_are_found_inside_and_across_tokens(tmp_path):
    words = ["a", "b", ":", "a:", ":b", "\n", "ba"]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    breakers = Breakers(tmp_path / "tokenizer.json")
    assert breakers.tokens((":", "\n", "")) == ((0, 2, 3, 4, 5),)
    assert breakers.tokens(("ab",)) == ((1, 1, 0, 6),)


def test_a_breaker_of_several_bytes_ends_a_repeat(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tokens, breakers = tokenizer.encode("x。abc x。ab").ids, Breakers(tmp_path / "tokenizer.json").tokens(("。",))
    assert dry_costs(tokens, 256) == {tokenizer.token_to_id("c"): 16}
    assert dry_costs(tokens, 256, dry_breakers=breakers) == {tokenizer.token_to_id("c"): 1}


@pytest.mark.parametrize(
    ("mask", "job", "token"),
    [
        (bits(2, 9), {}, 9),
        (bits(2), {}, 2),
        (bits(2, 40), {}, 2),
        (bits(2, 5), {"ignore_eos": True}, 2),
        (bits(5), {"ignore_eos": True}, 5),
        (bits(), {}, 5),
        (bits(2), {"sampling": Sampling(logit_bias=((2, -100), (3, 100)))}, 2),
    ],
)
def test_a_mask_comes_before_the_filters_and_wins(mask, job, token):
    best = {"sampling": Sampling(top_k=1), "end_tokens": frozenset({5})}
    spans = [span(**best), span(mask=mask, **best | job)]
    assert [each.token for each in sample(torch.arange(11.0).repeat(2, 1), spans)] == [10, token]


@pytest.mark.parametrize("mode", [1, 2])
def test_mirostat_moves_mu_by_the_error_in_surprise(mode):
    sampling = Sampling(mirostat_mode=mode, mirostat_entropy=3, mirostat_learning_rate=0.5)
    spans = [span(), *(span(mu=2, seed=seed, sampling=sampling) for seed in range(30))]
    plain, *steered = sample(torch.tensor(SHARES).log().repeat(31, 1), spans)
    mus = {token: 2 - 0.5 * (-math.log2(SHARES[token] / 0.7) - 3) for token in (1, 3)}
    assert plain.mu is None and {each.token: each.mu for each in steered} == pytest.approx(mus)


def test_logprobs_are_the_models_own():
    sampling = Sampling(temperature=0, logit_bias=((2, 50),))
    spans = [span(mask=bits(0, 2), sampling=sampling, top_logprobs=count) for count in (None, 0, 2, 20)]
    none, *asked = (each.logprobs for each in sample(torch.tensor(SHARES).log().repeat(4, 1) + 7, spans))
    assert none is None and [math.exp(each.own) for each in asked] == pytest.approx([0.05] * 3)
    assert [[token for token, _ in each.top] for each in asked] == [[], [1, 3], [1, 3, 4, 0, 2]]
    assert [math.exp(logprob) for _, logprob in asked[1].top] == pytest.approx([0.4, 0.3])


SHARE, POSITIVE, WINDOW = [0, 5e-324, 0.3, 1 - 1e-16, 1], [5e-324, 0.5, 2, 1.7e308], [-1, 0, 5, 10**400]
EXTREMES = {
    **dict.fromkeys(["top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"], SHARE),
    **dict.fromkeys(["top_nsigma", "dynatemp_range", "dynatemp_exponent", "dry_multiplier"], (0, *POSITIVE)),
    **dict.fromkeys(["dry_base", "mirostat_entropy", "mirostat_learning_rate"], POSITIVE),
    **dict.fromkeys(["repeat_last_n", "dry_penalty_last_n"], WINDOW),
    **dict.fromkeys(["top_k", "dry_allowed_length"], (0, 1, 3, 10**400)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], (-2, 2)),
    "temperature": [0, 5e-324, 0.7, 100],
    "repeat_penalty": [5e-324, 1.3, 100],
    "mirostat_mode": [0, 1, 2],
    "logit_bias": [((1, 100), (2, -100))],
}


def test_any_extreme_settings_draw_an_allowed_token_and_the_same_in_a_batch():
    rng, spans, allowed = random.Random(0), [], []
    for seed in range(1500):
        settings = {name: rng.choice(values) for name, values in EXTREMES.items() if rng.random() < 0.4}
        sampling = Sampling(**settings, order=rng.choice([ORDER, tuple(rng.choices(ORDER, k=12))]))
        allowed.append(rng.sample(range(1, 12), rng.choice([1, 2, 11])))  # NaN would draw token 0.
        tokens = rng.choices(range(12), k=rng.choice([1, 4])) * rng.choice([1, 100])
        job = {"seed": seed, "sampling": sampling, "ignore_eos": True, "end_tokens": frozenset({1})}
        spans.append(span(tokens, bits(*allowed[-1]), rng.choice([None, -1e30, 3]), **job))
    logits = torch.randn(len(spans), 12, generator=torch.Generator().manual_seed(0)) * 5
    logits[::7] = 0
    together = sample(logits.clone(), spans)
    for row, one, own, drawn in zip(logits, spans, allowed, together, strict=True):
        assert drawn.token in own and math.isfinite(drawn.mu or 0), one.job.sampling
        assert sample(row[None], [one])[0].token == drawn.token, one.job.sampling
