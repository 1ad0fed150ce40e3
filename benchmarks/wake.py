"""The first token of a long prompt on a new replica: computed, and then read from a cache folder.

python benchmarks/wake.py [MODEL]
"""

import asyncio
import random
import sys
import tempfile
import time

from raysponse.backend.load import load_runner
from raysponse.core.engine_options import EngineOptions
from raysponse.core.job import Chunk, Job, Sampling
from raysponse.core.source.model_source import ModelSource
from raysponse.engine.engine import Engine
from raysponse.engine.tier_setup import open_tiers

PROMPT_TOKENS = 8000


async def first_token(source: ModelSource, options: EngineOptions) -> tuple[float, Chunk]:
    runner = load_runner(source, options)
    tokenizer = source.load_tokenizer()
    engine = Engine(runner, tokenizer, 1, tiers=await open_tiers(runner, tokenizer, options, source.fingerprint))
    prompt = random.Random(0).choices(range(100, 10_000), k=PROMPT_TOKENS)
    began = time.perf_counter()
    messages = [message async for message in engine.generate(Job(prompt, 1, Sampling(temperature=0), is_stored=True))]
    seconds = time.perf_counter() - began
    engine.close()
    assert isinstance(messages[-1], Chunk)
    return seconds, messages[-1]


def main(model: str = "ibm-granite/granite-4.0-350m") -> None:
    source = ModelSource.fetch(model, None, weights=True)
    with tempfile.TemporaryDirectory() as folder:
        options = EngineOptions(device="cpu", cache_folder=folder)
        computed_s, computed = asyncio.run(first_token(source, options))
        read_s, read = asyncio.run(first_token(source, options))
    assert computed.pieces == read.pieces
    print(f"computed in {computed_s:.2f} s")
    print(f"{read.cached_tokens} tokens read in {read_s:.2f} s: {computed_s / read_s:.0f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
