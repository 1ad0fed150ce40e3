"""What vLLM loads into each of its workers for `sampler: raysponse`, in releases that have its first model runner."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from vllm.v1.sample.logits_processor import LogitsProcessor, process_dict_updates

from raysponse.backend.vllm.request import job_in
from raysponse.backend.vllm.rows import Row, decide
from raysponse.engine.constraints import ConstraintFactory


class OwnSampler(LogitsProcessor):  # type: ignore[misc]
    """Our sampler as a logits processor, so that a job draws the same tokens on either engine."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        tokenizer = Tokenizer.from_file(str(Path(vllm_config.model_config.model, "tokenizer.json")))
        self._constraints = ConstraintFactory(tokenizer)
        self._rows: dict[int, Row] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: Any) -> None:
        process_dict_updates(self._rows, batch_update, self._row)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        return decide(logits, self._rows)

    def _row(self, parameters: Any, prompt: list[int], output: list[int]) -> Row | None:
        if not parameters.extra_args:  # vLLM warms up with requests of its own.
            return None
        return Row(job_in(parameters.extra_args, prompt), output, self._constraints)
