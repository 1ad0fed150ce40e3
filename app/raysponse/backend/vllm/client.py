"""vLLM's AsyncLLM, which runs the model in processes of its own."""

import math
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from raysponse.backend.vllm.request import VllmToken, logprobs_of, parameters_of, prompt_of
from raysponse.core.errors import ReplicaLost, StartupError
from raysponse.core.job import Job, Logprobs
from raysponse.engine.interface import EngineStats, Sampled


class StepStats(StatLoggerBase):  # type: ignore[misc]
    """What vLLM said of its last step."""

    def __init__(self) -> None:
        self.at = -math.inf
        self.cache_use = 0.0
        self.running = 0
        self.waiting = 0
        self.preemptions = 0

    def record(self, scheduler_stats: Any, iteration_stats: Any, *others: Any, **more: Any) -> None:
        self.at = time.monotonic()
        if scheduler_stats:
            self.running = scheduler_stats.num_running_reqs
            self.waiting = scheduler_stats.num_waiting_reqs + scheduler_stats.num_skipped_waiting_reqs
            self.cache_use = scheduler_stats.kv_cache_usage
        if iteration_stats:
            self.preemptions += iteration_stats.num_preempted_reqs

    def log_engine_initialized(self) -> None:
        pass


class Client:
    """A running vLLM, in our own terms. Making one takes until the model is loaded."""

    def __init__(self, arguments: dict[str, Any], adapters: Mapping[str, Path], device: str) -> None:
        unknown = arguments.keys() - {field.name for field in fields(AsyncEngineArgs)}
        if unknown:
            raise StartupError(f"vllm_args.{min(unknown)}: vLLM has no such engine argument.")
        built_for = current_platform.device_type
        if built_for != device:
            raise StartupError(f"The model's device is {device}, and vLLM here runs on {built_for or 'none'}.")
        steps = StepStats()
        self._steps = steps
        try:
            self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments), stat_loggers=[lambda *_: steps])
        except Exception as error:
            raise StartupError(f"vLLM did not start: {' '.join(str(error).split())}") from error
        self._loras = {name: LoRARequest(name, id, str(adapters[name])) for id, name in enumerate(adapters, 1)}
        self.context_tokens: int = self._llm.model_config.max_model_len
        self.vocabulary_size: int = self._llm.model_config.get_vocab_size()
        self._step_tokens: int = self._llm.vllm_config.scheduler_config.max_num_batched_tokens

    async def load_adapters(self) -> None:
        """Loads them all now, since one that failed to load for a request would stop the engine."""
        for name, lora in self._loras.items():
            try:
                await self._llm.add_lora(lora)
            except Exception as error:
                self.close()
                raise StartupError(f"vLLM can't load the adapter {name}: {' '.join(str(error).split())}") from error

    @property
    def is_alive(self) -> bool:
        return not self._llm.errored

    @property
    def stepped_at(self) -> float:
        return self._steps.at

    @property
    def stats(self) -> EngineStats:
        steps = self._steps
        if not self._llm.get_num_unfinished_requests():  # No step follows the last abort.
            return EngineStats(0, 0, 0.0, 0.0, steps.preemptions)
        backlog = self._llm.get_num_queued_tokens() / self._step_tokens
        return EngineStats(steps.running, steps.waiting, steps.cache_use, backlog, steps.preemptions)

    def close(self) -> None:
        self._llm.shutdown()

    async def tokens(self, key: int, job: Job, room: int) -> AsyncGenerator[VllmToken, None]:
        """Up to `room` tokens of a job's output. Closing this aborts the request."""
        parameters = SamplingParams(**parameters_of(job, room), output_kind=RequestOutputKind.DELTA)
        lora = self._loras[job.adapter] if job.adapter else None
        try:
            async with aclosing(self._llm.generate(prompt_of(job), parameters, str(key), lora_request=lora)) as outputs:
                async for output in outputs:
                    for token in _tokens_in(output, job):
                        yield token
        except Exception:
            if self.is_alive:
                raise
            raise ReplicaLost("vLLM has stopped.") from None


def _tokens_in(output: Any, job: Job) -> Iterator[VllmToken]:
    """The new tokens in one of vLLM's RequestOutputs."""
    prompt_logprobs = []
    if output.prompt_logprobs:  # The first token has none.
        for token, scores in zip(job.prompt[1:], output.prompt_logprobs[1:], strict=True):
            prompt_logprobs.append(_logprobs(token, scores, job))
    completion = output.outputs[0]
    for index, token in enumerate(completion.token_ids):
        logprobs = None if job.top_logprobs is None else _logprobs(token, completion.logprobs[index], job)
        yield VllmToken(Sampled(token, logprobs), output.num_cached_tokens or 0, prompt_logprobs)
        prompt_logprobs = []


def _logprobs(token: int, scores: Mapping[int, Any], job: Job) -> Logprobs:
    return logprobs_of(token, {one: score.logprob for one, score in scores.items()}, job.top_logprobs or 0)
