"""From a job to requests for vLLM, and back to a job in vLLM's workers."""

import hashlib
import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from raysponse.backend.vllm.sampling import MAX_LISTED_TOKENS, logit_bias, unsupported_setting
from raysponse.core.errors import ApiError
from raysponse.core.job import Job, Logprobs
from raysponse.engine.interface import Sampled

IMPOSSIBLE = -9999.0  # JSON has no infinity.

Prompt = dict[str, Any]  # vLLM's engine input: tokens, a cache salt, and any processed images.
Parameters = dict[str, Any]  # The arguments of SamplingParams.


class VllmToken(NamedTuple):
    """One token of a request's output."""

    sampled: Sampled
    cached_tokens: int
    prompt_logprobs: list[Logprobs]  # With the first token, if they were asked for.


def check_supported(job: Job, has_own_sampler: bool) -> None:
    """Refuses by name what can't be honoured on vLLM."""
    for medium in job.media:
        if medium.kind != "image":
            raise _unsupported(medium.param, f"This model runs on vLLM, where it takes no {medium.kind}.")
    if job.sampling.mirostat_mode and job.sampling.temperature:  # Its state would be lost at each preemption.
        raise _unsupported("mirostat_mode", "This model runs on vLLM, where there is no Mirostat.")
    if has_own_sampler:
        return
    setting = unsupported_setting(job.sampling)
    if setting:
        advice = "The model's config needs `sampler: raysponse` for it."
        raise _unsupported(setting, f"This model samples with vLLM's sampler, which can't honour this value. {advice}")
    if len(logit_bias(job)) > MAX_LISTED_TOKENS:
        limit = f"{MAX_LISTED_TOKENS} tokens, with the end tokens that ignore_eos bans"
        raise _unsupported("logit_bias", f"vLLM's sampler can bias {limit}.")


def _unsupported(param: str, reason: str) -> ApiError:
    return ApiError(f"{param}: {reason}", param, "unsupported_parameter")


def text_prompt(job: Job) -> Prompt:
    """The prompt, with a salt that keeps tenants' cached blocks apart. vLLM itself does so for adapters."""
    salt = hashlib.sha256(job.tenant.encode()).hexdigest()
    return {"type": "token", "prompt_token_ids": job.prompt, "cache_salt": salt}


def reading_parameters(job: Job, room: int, scores_prompt: bool) -> Parameters:
    """What a request needs with either sampler: where it ends, and what it reports."""
    return {
        "max_tokens": room,
        "ignore_eos": True,  # The job names every token that ends it.
        "stop_token_ids": sorted(job.end_tokens),  # Not the client's, which count only in the answer.
        "logprobs": job.top_logprobs,
        "prompt_logprobs": (job.top_logprobs or 0) if scores_prompt else None,
        "detokenize": False,
    }


def own_sampler_parameters(job: Job) -> Parameters:
    """Our sampler leaves one token possible, so vLLM's only takes the best."""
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
    return {"temperature": 0, "extra_args": {"rules": pickle.dumps(rules), "prompt_tokens": len(job.prompt)}}


def job_in(extra_args: Mapping[str, Any], tokens: list[int]) -> Job:
    """As much of the job as decides its draws."""
    rules: Job = pickle.loads(extra_args["rules"])
    split = extra_args["prompt_tokens"]
    return replace(rules, prompt=tokens[:split], resumed=tuple(tokens[split:]))


def logprobs_of(token: int, scores: Mapping[int, float], count: int) -> Logprobs:
    """A token's logprobs, from vLLM's list of it together with the best."""
    best = sorted(scores, key=lambda one: -scores[one])[:count]
    return Logprobs(max(scores[token], IMPOSSIBLE), tuple((one, max(scores[one], IMPOSSIBLE)) for one in best))
