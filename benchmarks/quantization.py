"""Compare the predictions of quantized weights with those of the model's own, on text that comes with Python."""

import argparse
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pydoc_data.topics import topics

import psutil
import torch
from step import DEFAULT_MODEL

from raysponse.backend.load import load_forward
from raysponse.backend.model.forward import Forward
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Job
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.interface import Span

PASSAGE_TOKENS = 512
TEXTS = {
    "prose": "\n".join(topics[name] for name in ("execmodel", "import", "objects", "exceptions", "types")),
    "code": inspect.getsource(textwrap) + inspect.getsource(argparse),
}


def predict(forward: Forward, tokens: list[int]) -> Iterator[torch.Tensor]:
    """Log probabilities after every token, a passage at a time."""
    for start in range(0, len(tokens), PASSAGE_TOKENS):
        passage = tokens[start : start + PASSAGE_TOKENS]
        span = Span(0, Job(passage, 1), passage, 0, len(passage), range(len(passage)), scored=len(passage) - 1)
        yield forward.logits([span]).log_softmax(-1)


def compare(reference: list[torch.Tensor], candidate: Iterator[torch.Tensor]) -> tuple[float, float]:
    """The mean KL divergence in nats, and the share of positions with the same likeliest token."""
    divergence = 0.0
    agreement = 0.0
    for expected, actual in zip(reference, candidate, strict=True):
        divergence += (expected.exp() * (expected - actual)).sum().item()
        agreement += (expected.argmax(-1) == actual.argmax(-1)).sum().item()
    count = sum(map(len, reference))
    return divergence / count, agreement / count


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("candidates", nargs="+", help="int8, int4, default, or a quantized copy of the model")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    args = parser.parse_args()

    source = ModelSource.fetch(args.model, weights=True)
    options = EngineOptions(device="cpu", threads=psutil.cpu_count(logical=False), speculate=False)
    texts = {name: source.load_tokenizer().encode(text).ids[: args.tokens] for name, text in TEXTS.items()}
    reference = load_forward(source, replace(options, dtype="bfloat16")).forward
    expected = {name: list(predict(reference, tokens)) for name, tokens in texts.items()}
    for candidate in args.candidates:
        if candidate in ("int8", "int4", "default"):
            loaded = load_forward(source, replace(options, quantize=None if candidate == "default" else candidate))
        else:
            loaded = load_forward(ModelSource.fetch(candidate, weights=True), options)
        print(f"{candidate}, on {loaded.path}")
        for name, tokens in texts.items():
            divergence, agreement = compare(expected[name], predict(loaded.forward, tokens))
            print(f"{name:>6} {len(tokens)} tokens, KL divergence {divergence:.2g}, top-1 agreement {agreement:.1%}")


if __name__ == "__main__":
    main()
