"""vLLM's AsyncLLM, which runs the model in processes of its own."""

import asyncio
import hashlib
import itertools
import math
import time
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import fields
from pathlib import Path
from typing import Any

from PIL import Image
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.config import StructuredOutputsConfig
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.reader import Counter, Gauge, get_metrics_snapshot

from raysponse.backend.vllm.request import Parameters, Prompt, VllmToken, logprobs_of, text_prompt
from raysponse.core.errors import ApiError, ReplicaLost, StartupError
from raysponse.core.job import Job, Logprobs, Medium
from raysponse.engine.interface import EngineStats, Sampled
from raysponse.media import decode


class StepClock(StatLoggerBase):  # type: ignore[misc]
    """When vLLM last finished a step. It reads none of the step's figures, whose fields change between releases."""

    def __init__(self) -> None:
        self.at = -math.inf

    def record(self, *figures: Any, **more: Any) -> None:
        self.at = time.monotonic()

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
        clock = StepClock()
        self._clock = clock
        try:
            engine_arguments = AsyncEngineArgs(**_typed(arguments))
            self._llm = AsyncLLMEngine.from_engine_args(engine_arguments, stat_loggers=[lambda *_: clock])
        except Exception as error:
            raise StartupError(f"vLLM did not start: {' '.join(str(error).split())}") from error
        self._loras = {name: LoRARequest(name, id, str(adapters[name])) for id, name in enumerate(adapters, 1)}
        self.context_tokens: int = self._llm.model_config.max_model_len
        self.vocabulary_size: int = self._llm.model_config.get_vocab_size()
        self._step_tokens: int = self._llm.vllm_config.scheduler_config.max_num_batched_tokens
        self.has_own_sampler = bool(arguments.get("logits_processors"))
        # Its first model runner, which later releases lack, draws from a stream that starts again with each request.
        self.keys_noise_on_position: bool = getattr(self._llm.vllm_config, "use_v2_model_runner", True)
        self._request_ids = itertools.count()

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
        return self._clock.at

    @property
    def stats(self) -> EngineStats:
        """From vLLM's Prometheus metrics, whose names it keeps stable."""
        metrics = {each.name: each.value for each in get_metrics_snapshot() if isinstance(each, Counter | Gauge)}
        preemptions = metrics["vllm:num_preemptions"]
        if not self._llm.get_num_unfinished_requests():  # No step follows the last abort.
            return EngineStats(0, 0, 0.0, 0.0, preemptions)
        running = int(metrics["vllm:num_requests_running"])
        waiting = int(metrics["vllm:num_requests_waiting"])
        backlog = self._llm.get_num_queued_tokens() / self._step_tokens
        return EngineStats(running, waiting, metrics["vllm:kv_cache_usage_perc"], backlog, preemptions)

    def close(self) -> None:
        self._llm.shutdown()

    async def prompt_with_images(self, job: Job) -> Prompt:
        """The job's prompt once vLLM's processor has replaced each image's placeholder with its tokens."""
        param = job.media[0].param
        if not self._llm.model_config.is_multimodal_model:
            raise ApiError("This model takes no image input on vLLM.", param)
        images = [await asyncio.to_thread(_decoded, medium) for medium in job.media]
        # vLLM finds an image's encoding by this name, so tenants share none.
        names = [hashlib.sha256(medium.digest + job.tenant.encode()).hexdigest() for medium in job.media]
        unprocessed = {
            "prompt_token_ids": job.prompt,
            "cache_salt": text_prompt(job)["cache_salt"],
            "multi_modal_data": {"image": images},
            "multi_modal_uuids": {"image": names},
        }
        try:
            prompts: list[Prompt] = await self._llm.renderer.render_cmpl_async([unprocessed])
        except (VLLMClientError, ValueError) as error:
            raise ApiError(f"The model can't take this prompt's images: {error}", param) from None
        return prompts[0]

    async def tokens(self, job: Job, prompt: Prompt, parameters: Parameters) -> AsyncGenerator[VllmToken, None]:
        """The output of one request for a job. Closing this aborts the request."""
        lora = self._loras[job.adapter] if job.adapter else None
        request_id = str(next(self._request_ids))
        try:
            outputs = self._llm.generate(prompt, _sampling_params(parameters), request_id, lora_request=lora)
            async with aclosing(outputs):
                async for output in outputs:
                    for token in _tokens_in(output, job):
                        yield token
        except VLLMClientError as error:
            param = getattr(error, "parameter", None)
            raise ApiError(f"vLLM refuses this request: {error}", param, "unsupported_parameter") from None
        except Exception:
            if self.is_alive:
                raise
            raise ReplicaLost("vLLM has stopped.") from None


def _typed(arguments: dict[str, Any]) -> dict[str, Any]:
    """vLLM turns most of its nested settings from dictionaries into its own classes, but not this one."""
    return arguments | {"structured_outputs_config": StructuredOutputsConfig(**arguments["structured_outputs_config"])}


def _sampling_params(parameters: Parameters) -> Any:
    grammar = parameters.get("structured_outputs")
    typed = parameters | {"structured_outputs": StructuredOutputsParams(**grammar) if grammar else None}
    return SamplingParams(**typed, output_kind=RequestOutputKind.DELTA)


def _decoded(medium: Medium) -> Image.Image:
    try:
        return decode.image(medium.data)
    except ValueError as error:
        raise ApiError(f"The model can't take this image: {error}", medium.param) from error


def _tokens_in(output: Any, job: Job) -> Iterator[VllmToken]:
    """The new tokens in one of vLLM's RequestOutputs."""
    prompt_logprobs = []
    if output.prompt_logprobs:  # The first token has none.
        for token, scores in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True):
            prompt_logprobs.append(_logprobs(token, scores, job))
    completion = output.outputs[0]
    for index, token in enumerate(completion.token_ids):
        logprobs = None if job.top_logprobs is None else _logprobs(token, completion.logprobs[index], job)
        yield VllmToken(Sampled(token, logprobs), output.num_cached_tokens or 0, prompt_logprobs)
        prompt_logprobs = []


def _logprobs(token: int, scores: Mapping[int, Any], job: Job) -> Logprobs:
    return logprobs_of(token, {one: score.logprob for one, score in scores.items()}, job.top_logprobs or 0)
