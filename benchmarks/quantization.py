"""Compare the predictions of int8 weights with those of bfloat16 weights, on text that comes with Python."""

import argparse
import inspect
import textwrap
from collections.abc import Iterator
from pydoc_data.topics import topics

import psutil
import torch
from step import DEFAULT_MODEL
from transformers import AutoConfig, AutoTokenizer

from raysponse.backend.cpu.forward import FusedForward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job
from raysponse.core.model_source import ModelSource
from raysponse.engine.interface import Span

PASSAGE_TOKENS = 512
TEXTS = {
    "prose": "\n".join(topics[name] for name in ("execmodel", "import", "objects", "exceptions", "types")),
    "code": inspect.getsource(textwrap) + inspect.getsource(argparse),
}


def predict(forward: FusedForward, tokens: list[int]) -> Iterator[torch.Tensor]:
    """Log probabilities after every token, a passage at a time."""
    for start in range(0, len(tokens), PASSAGE_TOKENS):
        passage = tokens[start : start + PASSAGE_TOKENS]
        span = Span(0, Job(passage, 1), passage, 0, len(passage), range(len(passage)), scored=len(passage) - 1)
        yield forward.logits([span]).log_softmax(-1)


def compare(reference: FusedForward, candidate: FusedForward, tokens: list[int]) -> tuple[float, float]:
    """The mean KL divergence in nats, and the share of positions with the same likeliest token."""
    divergence = 0.0
    agreement = 0.0
    for expected, actual in zip(predict(reference, tokens), predict(candidate, tokens), strict=True):
        divergence += (expected.exp() * (expected - actual)).sum().item()
        agreement += (expected.argmax(-1) == actual.argmax(-1)).sum().item()
    return divergence / len(tokens), agreement / len(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--default", action="store_true", help="judge the default weights instead of int8")
    args = parser.parse_args()

    source = ModelSource.fetch(args.model, weights=True)
    threads = psutil.cpu_count(logical=False)
    config = AutoConfig.from_pretrained(source.folder)
    tokenizer = AutoTokenizer.from_pretrained(source.folder)
    torch.set_num_threads(1)
    reference = FusedForward(source, config, EngineOptions(threads=threads, dtype="bfloat16"))
    candidate = FusedForward(source, config, EngineOptions(threads=threads, quantize=None if args.default else "int8"))
    print(f"{candidate.description} against {reference.description}")
    for name, text in TEXTS.items():
        tokens = tokenizer.encode(text, truncation=True, max_length=args.tokens)
        divergence, agreement = compare(reference, candidate, tokens)
        print(f"{name:>6} {len(tokens)} tokens, KL divergence {divergence:.2g}, top-1 agreement {agreement:.1%}")


if __name__ == "__main__":
    main()
