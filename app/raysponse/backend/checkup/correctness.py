"""Whether a device's kernels give transformers' logits, and its sampler the CPU's draws."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from raysponse.backend.checkup.models import SHAPES, random_model, random_tokens
from raysponse.backend.cuda.kernels import kernels_for
from raysponse.backend.model.forward import Forward, Unsupported
from raysponse.backend.paged.forward import paged_forward
from raysponse.backend.sampling.sampler import sample
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job, Sampling
from raysponse.engine.interface import Span

_PROMPT_LENGTHS = (1, 15, 16, 100, 333)
_CHUNK = 77
_STEPS = 8


class Check(NamedTuple):
    name: str
    finding: str
    has_passed: bool

    @property
    def verdict(self) -> str:
        return f"{self.finding}: {'ok' if self.has_passed else 'FAILED'}"


@torch.inference_mode()
def check_logits(shape: str, device: torch.device) -> Check:
    """Our rounding error may be twice that of transformers in 16 bits, both measured against float32."""
    # Two layers, one with a window, leave room for a float32 copy to judge by.
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = random_model("qwen2", shape, device, **layers, use_sliding_window=True, sliding_window=48)
    exact = copy.deepcopy(model).float()
    try:
        forward = paged_forward(model, EngineOptions(cache_gib=0.25, max_sequences=8), kernels_for(device))
    except Unsupported as error:
        return Check("Logits", f"not on the paged path: {error}", has_passed=False)
    ours = []
    theirs = []
    for tokens, logits in _mixed_batches(forward, model.config.vocab_size):
        ids = torch.tensor([tokens], device=device)
        truth, own = (each(ids, logits_to_keep=1).logits[0, 0].float() for each in (exact, model))
        ours.append((logits - truth).norm() / truth.norm())
        theirs.append((own - truth).norm() / truth.norm())
    our_error = torch.stack(ours).max().item()
    their_error = torch.stack(theirs).max().item()
    finding = f"{our_error:.2%} from float32 (transformers {their_error:.2%})"
    return Check("Logits", finding, our_error <= 2 * their_error)


@torch.inference_mode()
def check_sampler(shape: str, device: torch.device) -> Check:
    settings = [Sampling(temperature=0), Sampling(), Sampling(top_p=0.9), Sampling(0.8, 40, 0.95, 0.05)] * 16
    jobs = [Job([0], 1, each, seed, frozenset({1}), ignore_eos=True) for seed, each in enumerate(settings)]
    spans = [Span(key, job, [0], 0, 1, []) for key, job in enumerate(jobs)]
    logits = 3 * torch.randn(len(spans), SHAPES[shape][0], generator=torch.Generator().manual_seed(0))
    return Check("Draws", "equal to the CPU's", sample(logits.to(device, copy=True), spans) == sample(logits, spans))


def _mixed_batches(forward: Forward, vocabulary_size: int) -> Iterator[tuple[list[int], torch.Tensor]]:
    """Prompts in chunks beside decodes, and from the sixth step decodes alone, which replay a padded graph."""
    jobs = [Job(random_tokens(length, vocabulary_size), _STEPS) for length in _PROMPT_LENGTHS]
    width = (max(_PROMPT_LENGTHS) + _STEPS) // forward.capacity.block_size + 1
    blocks = list(range(width * len(jobs)))  # The sequences' blocks interleave, as they do in a busy server.
    sequences = [list(job.prompt) for job in jobs]
    ends = [0] * len(jobs)
    for _ in range(_STEPS):
        spans = [
            Span(key, jobs[key], tokens, ends[key], min(ends[key] + _CHUNK, len(tokens)), blocks[key :: len(jobs)])
            for key, tokens in enumerate(sequences)
        ]
        spans = [replace(span, window_blocks=span.blocks) for span in spans]
        ends = [span.end for span in spans]
        drawing = [span.key for span in spans if span.samples]
        for key, logits in zip(drawing, forward.logits(spans), strict=True):
            yield list(sequences[key]), logits
            sequences[key].append(int(logits.argmax()))
