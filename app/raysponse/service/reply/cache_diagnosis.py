"""Explains why a prompt did not find an earlier one in the prefix cache, from an outline that is stored with each."""

import hashlib
from array import array

from pydantic_core import to_json

from raysponse.core.request.items import Compaction
from raysponse.core.wire import JsonDict
from raysponse.service.output.events import CacheDiagnosis, Usage
from raysponse.service.planning.plan import Plan

TAIL_TOKENS = 8  # A prompt's last tokens open the reply, which the next turn's prompt may spell otherwise.
SLACK_TOKENS = 128  # Caches keep whole blocks, so this much less than the whole is still a hit.


def outline_of(plan: Plan, usage: Usage) -> JsonDict:
    """Digests of a prompt and of what shaped it. This is stored, so every release must read it."""
    length = max(0, len(plan.job.prompt) - TAIL_TOKENS)
    return {
        "length": length,
        "prefix": _prefix_digest(plan, length),
        "reusable_tokens": max(0, usage.input_tokens - TAIL_TOKENS),  # With its media, as the model counted them.
        "causes": _causes(plan),
        "cache_key": plan.job.cache_key,
    }


def diagnose(plan: Plan, usage: Usage, compared: JsonDict | None) -> CacheDiagnosis:
    if compared is None:
        return CacheDiagnosis("comparison_response_not_found")
    if not compared:
        return CacheDiagnosis("unavailable")
    reusable = compared["reusable_tokens"]
    missed = max(0, reusable - usage.cached_tokens)
    if _prefix_digest(plan, compared["length"]) != compared["prefix"]:
        changed = (reason for reason, digest in _causes(plan).items() if compared["causes"].get(reason) != digest)
        return CacheDiagnosis("cache_miss", next(changed, "input_changed"), missed, reusable)
    if missed < SLACK_TOKENS:
        return CacheDiagnosis("cache_hit")
    if plan.job.cache_key != compared["cache_key"]:  # It chooses the replica.
        return CacheDiagnosis("cache_miss", "prompt_cache_key_changed", missed, reusable)
    return CacheDiagnosis("unavailable")  # The prefix was evicted, or its replica is gone. The API has no such reason.


def _causes(plan: Plan) -> dict[str, str]:
    """What can change a prompt apart from its input, by the reason that it would be. The first that differs counts."""
    turn = plan.turn
    compactions = [item.encrypted_content for item in plan.loaded.all_items if isinstance(item, Compaction)]
    causes = {
        "model_changed": [plan.model.name, plan.job.fingerprint],
        "tools_changed": [*turn.tools, *plan.loaded.server_tools],
        "text_format_changed": [plan.spec.schema, turn.schema_description],
        "reasoning_effort_changed": plan.resolved.settings.reasoning_effort,
        "context_compacted": compactions[-1:],
    }
    return {reason: _digest(to_json(value)) for reason, value in causes.items()}


def _prefix_digest(plan: Plan, length: int) -> str:
    job = plan.job
    media = [medium.digest for medium in job.media if medium.position < length]
    tokens = array("I", job.prompt[:length]).tobytes()
    return _digest(b"".join([job.fingerprint.encode(), plan.model.name.encode(), tokens, *media]))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
