"""Embeddings beside sentence-transformers, on the same cores, for texts of mixed length.

    python benchmarks/embeddings.py [--url http://127.0.0.1:8000/v1]

Both get the same texts in turns, and the best round of each counts. With a URL, ours is that server, through OpenAI's
SDK. Without, it is the service and the batcher in this process. `bulk` is one call for all texts. `clients` is 16
callers with one text a call, which sentence-transformers can only take one at a time.
"""

import argparse
import asyncio
import random
import time
from pathlib import Path

import numpy as np
import openai
from sentence_transformers import SentenceTransformer

from raysponse.backend.encoder.runner import TorchEncoder
from raysponse.core.engine_options import EngineOptions
from raysponse.core.source.model_source import ModelSource
from raysponse.core.tasks import FairPool
from raysponse.engine.batcher import Batcher
from raysponse.service.models.embedder import Encoders, ServedEncoder

CLIENTS = 16


def mixed_texts(count):
    """Passages of the docs: as many of 4 to 25 words, like queries, as of 25 to 150, like chunks."""
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    words = [word for page in pages for word in page.read_text().split() if word.isalpha()]
    dice = random.Random(0)
    starts = [dice.randrange(len(words) - 150) for _ in range(count)]
    return [" ".join(words[start : start + round(4 * 37.5 ** dice.random())]) for start in starts]


async def in_process(model):
    batcher = Batcher(TorchEncoder(ModelSource.fetch(model, weights=True), "embed", EngineOptions(device="cpu")))
    served = ServedEncoder(model, "embed", batcher.encode)
    encoder = await Encoders([served], FairPool("texts", 4, 3), lambda *used: None, print).embedder()
    return lambda texts: encoder.embed(texts, "", "document")


def over_http(model, url):
    client = openai.AsyncOpenAI(base_url=url, api_key="unused")

    async def embed(texts):
        reply = await client.embeddings.create(model=model, input=texts, extra_body={"truncate": True})
        return np.array([entry.embedding for entry in reply.data])

    return embed


async def as_clients(embed, texts):
    slots = asyncio.Semaphore(CLIENTS)

    async def one(text):
        async with slots:
            return await embed([text])

    return np.concatenate(await asyncio.gather(*map(one, texts)))


async def main(options):
    texts = mixed_texts(options.texts)
    peer = SentenceTransformer(options.model, device="cpu")
    embed = over_http(options.model, options.url) if options.url else await in_process(options.model)
    few = texts[: len(texts) // 4]
    cases = {
        "bulk": (texts, lambda: embed(texts), lambda: peer.encode(texts)),
        "clients": (few, lambda: as_clients(embed, few), lambda: [peer.encode(text) for text in few]),
    }
    for name, (given, ours, theirs) in cases.items():
        rounds = []
        for _ in range(options.rounds):
            began = time.perf_counter()
            got = await ours()
            between = time.perf_counter()
            wanted = theirs()
            rounds.append((between - began, time.perf_counter() - between))
        our_s, their_s = np.min(rounds, axis=0)
        print(
            f"{name}: {len(given) / our_s:.0f} texts/s, sentence-transformers {len(given) / their_s:.0f}: "
            f"{their_s / our_s:.2f}x. The largest difference is {np.abs(got - np.array(wanted)).max():.0e}."
        )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--url")
parser.add_argument("--texts", type=int, default=512)
parser.add_argument("--rounds", type=int, default=2)
asyncio.run(main(parser.parse_args()))
