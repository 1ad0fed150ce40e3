"""What vLLM loads into each of its workers for `sampler: raysponse`."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from raysponse.backend.vllm.rows import Slots, decide
from raysponse.engine.constraints import ConstraintFactory


class OwnSampler(LogitsProcessor):  # type: ignore[misc]
    """Our sampler as a logits processor, so that a job draws the same tokens on either engine."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        tokenizer = Tokenizer.from_file(str(Path(vllm_config.model_config.model, "tokenizer.json")))
        self._states = req_states
        self._slots = Slots(ConstraintFactory(tokenizer))

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._slots.add(req_idx, sampling_params.extra_args)
        return bool(sampling_params.extra_args)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        states = self._states
        slots = ctx.idx_mapping_np.tolist()  # Without speculation, a request has one row.
        lengths = (ctx.pos + 1).tolist()
        rows = self._slots.rows(slots, lengths, states.prefill_len.np, states.all_token_ids.gpu, ctx.input_ids.tolist())
        return decide(logits, rows)
