"""A job's settings and grammar, in the terms of vLLM's own sampler."""

import json
from hashlib import blake2b
from itertools import groupby
from typing import Any

from raysponse.core.job import ORDER, Job, Sampling

VLLM_ORDER = ("penalties", "temperature", "min_p", "top_k", "top_p")
MAX_TEMPERATURE = 2
MAX_LISTED_TOKENS = 1024  # In `logit_bias` or `allowed_token_ids`. With more, vLLM's worker dies.
BAN = -1e9  # Finite, so that a mask overrules it.


def unsupported_setting(sampling: Sampling) -> str | None:
    """The name of a setting that would change the draws, and that vLLM's sampler lacks."""
    active = _active_samplers(sampling)
    is_random = sampling.temperature > 0
    lacked = {
        "mirostat_mode": is_random and sampling.mirostat_mode > 0,
        "dry_multiplier": "dry" in active,
        "top_nsigma": "top_n_sigma" in active,
        "typical_p": "typical_p" in active,
        "xtc_probability": "xtc" in active,
        "dynatemp_range": "temperature" in active and sampling.dynatemp_range > 0,
        "temperature": "temperature" in active and sampling.temperature > MAX_TEMPERATURE,
        "repeat_last_n": "penalties" in active and sampling.repeat_last_n not in (-1, Sampling().repeat_last_n),
        "samplers": all(active != [name for name in order if name in active] for order in (ORDER, VLLM_ORDER)),
    }
    return next((name for name, is_lacked in lacked.items() if is_lacked), None)


def sampler_parameters(job: Job) -> dict[str, Any]:
    """The arguments of SamplingParams that shape the distribution."""
    sampling = job.sampling
    active = _active_samplers(sampling)
    parameters: dict[str, Any] = {"temperature": 1.0, "logit_bias": logit_bias(job) or None}
    for name in {"temperature", "min_p", "top_k", "top_p"}.intersection(active):
        parameters[name] = getattr(sampling, name)
    if "penalties" in active:
        parameters["repetition_penalty"] = sampling.repeat_penalty
        parameters["presence_penalty"] = sampling.presence_penalty
        parameters["frequency_penalty"] = sampling.frequency_penalty
    if sampling.temperature == 0 or parameters.get("top_p") == 0:  # vLLM refuses a top_p of 0.
        parameters |= {"temperature": 0, "top_p": 1.0}
    return parameters


def logit_bias(job: Job) -> dict[int, float]:
    """With the ban that `ignore_eos` means here. vLLM's setting of that name lets an end token be written."""
    bias = dict(job.sampling.logit_bias)
    if job.ignore_eos:
        bias |= dict.fromkeys(job.end_tokens - job.stop_tokens, BAN)
    return bias


def seed_of(job: Job, stream: str) -> int:
    """A seed in vLLM's range, which ours may exceed. Each `stream` has noise of its own."""
    digest = blake2b(f"{job.seed:x} {stream}".encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def lark_of(grammar: str, end_tokens: frozenset[int]) -> str:
    """A job's grammar as vLLM takes it.

    vLLM lets only the tokenizer's one end token follow a grammar, and many models end a turn with another.
    """
    lark: str = json.loads(grammar)["grammars"][0]["lark_grammar"] if grammar.startswith("{") else grammar
    if not end_tokens:
        return lark
    return f"start: whole_reply {_one_of(sorted(end_tokens))}?\nwhole_reply{lark.removeprefix('start')}"


def only(tokens: list[int]) -> dict[str, Any]:
    """The arguments of SamplingParams that make its first token one of these, which are ascending."""
    if len(tokens) <= MAX_LISTED_TOKENS:
        return {"allowed_token_ids": tokens}
    return {"structured_outputs": {"grammar": f"start: {_one_of(tokens)}"}}


def _one_of(tokens: list[int]) -> str:
    """llguidance's spelling for any one of some ascending tokens."""
    ranges = []
    for _, run in groupby(enumerate(tokens), lambda pair: pair[1] - pair[0]):
        consecutive = [token for _, token in run]
        ranges.append(f"{consecutive[0]}-{consecutive[-1]}")
    return f"<[{','.join(ranges)}]>"


def _active_samplers(sampling: Sampling) -> list[str]:
    """Those that would change something, in the job's order."""
    has_penalty = sampling.repeat_penalty != 1 or sampling.presence_penalty != 0 or sampling.frequency_penalty != 0
    is_on = {"penalties": has_penalty and sampling.repeat_last_n != 0, "dry": sampling.dry_multiplier != 0}
    if sampling.temperature:
        is_on |= {
            "top_n_sigma": sampling.top_nsigma > 0,
            "top_k": sampling.top_k > 0,
            "typical_p": sampling.typical_p < 1,
            "top_p": sampling.top_p < 1,
            "min_p": sampling.min_p > 0,
            "xtc": sampling.xtc_probability > 0 and sampling.xtc_threshold <= 0.5,
            "temperature": sampling.temperature != 1 or sampling.dynatemp_range > 0,
        }
    return [name for name in sampling.order if is_on.get(name)]
