"""From a job to a request for vLLM, and back to a job in vLLM's workers."""

import hashlib
import math
import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from raysponse.core.errors import ApiError
from raysponse.core.job import Job, Logprobs, Sampling
from raysponse.engine.interface import Sampled

IMPOSSIBLE = -9999.0  # JSON has no infinity.


class VllmToken(NamedTuple):
    """One token of a request's output."""

    sampled: Sampled
    cached_tokens: int
    prompt_logprobs: list[Logprobs]  # With the first token, if they were asked for.


def check_supported(job: Job) -> None:
    """Refuses by name what can't be honoured on vLLM."""
    if job.media:
        param = job.media[0].param
        raise ApiError(f"{param}: This model runs on vLLM, where it takes text only.", param, "unsupported_parameter")
    if job.sampling.mirostat_mode and job.sampling.temperature:  # Its state would be lost at each preemption.
        message = "mirostat_mode: This model runs on vLLM, where there is no Mirostat."
        raise ApiError(message, "mirostat_mode", "unsupported_parameter")


def prompt_of(job: Job) -> dict[str, Any]:
    """The prompt, with a salt that keeps tenants' cached blocks apart. vLLM itself does so for adapters."""
    salt = hashlib.sha256(job.tenant.encode()).hexdigest()
    return {"type": "token", "prompt_token_ids": [*job.prompt, *job.resumed], "cache_salt": salt}


def parameters_of(job: Job, room: int) -> dict[str, Any]:
    """The arguments of SamplingParams. Our sampler leaves one token possible, so vLLM's only takes the best."""
    rules = Job(
        prompt=[],
        max_tokens=job.max_tokens,
        sampling=job.sampling,
        seed=job.seed,
        end_tokens=job.end_tokens,
        ignore_eos=job.ignore_eos,
        stop_tokens=job.stop_tokens,
        constraints=job.constraints,
    )
    scores_prompt = job.scores_prompt and not job.resumed
    return {
        "temperature": 0,
        "max_tokens": room,
        "ignore_eos": True,  # The job names every token that ends it.
        "stop_token_ids": sorted(job.end_tokens),  # Not the client's, which count only in the answer.
        "logprobs": job.top_logprobs,
        "prompt_logprobs": (job.top_logprobs or 0) if scores_prompt else None,
        "detokenize": False,
        "extra_args": {"rules": pickle.dumps(rules), "prompt_tokens": len(job.prompt)},
    }


def last_token_forced(job: Job) -> Job:
    """For a prompt that fills the context, which vLLM refuses: a job that writes its last token, and so scores it."""
    sampling = Sampling(temperature=0, logit_bias=((job.prompt[-1], math.inf),))
    return Job(
        prompt=job.prompt[:-1],
        max_tokens=1,
        sampling=sampling,
        tenant=job.tenant,
        top_logprobs=job.top_logprobs or 0,
        scores_prompt=job.scores_prompt,
        adapter=job.adapter,
    )


def job_in(extra_args: Mapping[str, Any], tokens: list[int]) -> Job:
    """As much of the job as decides its draws."""
    rules: Job = pickle.loads(extra_args["rules"])
    split = extra_args["prompt_tokens"]
    return replace(rules, prompt=tokens[:split], resumed=tuple(tokens[split:]))


def logprobs_of(token: int, scores: Mapping[int, float], count: int) -> Logprobs:
    """A token's logprobs, from vLLM's list of it together with the best."""
    best = sorted(scores, key=lambda one: -scores[one])[:count]
    return Logprobs(max(scores[token], IMPOSSIBLE), tuple((one, max(scores[one], IMPOSSIBLE)) for one in best))
