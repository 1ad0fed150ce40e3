"""From a job to a request for vLLM, and back to a job in vLLM's workers."""

import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raysponse.core.errors import ApiError
from raysponse.core.job import Job, Logprobs

IMPOSSIBLE = -9999.0  # JSON has no infinity.


def check(job: Job) -> None:
    if job.media:
        param = job.media[0].param
        raise ApiError(f"{param}: This model runs on vLLM, where it takes text only.", param, "unsupported_parameter")
    if job.sampling.mirostat_mode and job.sampling.temperature:  # Its state would be lost at each preemption.
        message = "mirostat_mode: This model runs on vLLM, where there is no Mirostat."
        raise ApiError(message, "mirostat_mode", "unsupported_parameter")


def prompt_of(job: Job) -> dict[str, Any]:
    """vLLM itself keeps the cached blocks of adapters apart."""
    salt = hashlib.sha256(job.tenant.encode()).hexdigest()
    return {"type": "token", "prompt_token_ids": [*job.prompt, *job.resumed], "cache_salt": salt}


def parameters_of(job: Job, room: int) -> dict[str, Any]:
    """Our sampler leaves one token possible, so vLLM's only has to take the best."""
    rules = Job([], job.max_tokens, job.sampling, job.seed, job.end_tokens, job.ignore_eos, constraints=job.constraints)
    return {
        "temperature": 0,
        "max_tokens": room,
        "ignore_eos": True,  # The job names every token that ends it.
        "stop_token_ids": sorted(job.end_tokens),
        "logprobs": job.top_logprobs,
        "detokenize": False,
        "extra_args": {"rules": pickle.dumps(rules), "prompt_tokens": len(job.prompt)},
    }


def job_in(extra_args: Mapping[str, Any], tokens: list[int]) -> Job:
    """As much of the job as decides its draws."""
    rules: Job = pickle.loads(extra_args["rules"])
    split = extra_args["prompt_tokens"]
    return replace(rules, prompt=tokens[:split], resumed=tuple(tokens[split:]))


def logprobs_of(token: int, scores: Mapping[int, float], count: int) -> Logprobs:
    """vLLM lists the drawn token together with the best."""
    best = sorted(scores, key=lambda one: -scores[one])[:count]
    return Logprobs(max(scores[token], IMPOSSIBLE), tuple((one, max(scores[one], IMPOSSIBLE)) for one in best))
