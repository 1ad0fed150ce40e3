"""What a running batch costs live requests, on a server that is otherwise idle.

    python benchmarks/batches.py http://127.0.0.1:8000 MODEL

Live requests are timed in turns alone and beside a batch, which is then cancelled.
"""

import asyncio
import json
import random
import statistics
import sys
import time
from collections import defaultdict

import aiohttp
from client import Client, Json, session, user

ROUNDS = 2
REQUESTS = 4  # Of each length, in each half of a round.
LIVE_WORDS = (20, 300)
LIVE_TOKENS = 8
LINES = 1000
LINE_WORDS = 50
LINE_TOKENS = 32
WORDS = "the a river city old new red walk sees under with market light stone winter boat".split()  # noqa: SIM905

rng = random.Random(0)


def prompt(words: int) -> str:
    """No two share a prefix."""
    return f"{time.time_ns()} " + " ".join(rng.choices(WORDS, k=words))


async def call(client: Client, method: str, path: str, **request: object) -> Json:
    async with client.http.request(method, f"{client.url}/v1{path}", **request) as reply:  # type: ignore[arg-type]
        reply.raise_for_status()
        body: Json = await reply.json()
        return body


async def start_batch(client: Client) -> str:
    body = {"model": client.model, "max_output_tokens": LINE_TOKENS, "ignore_eos": True}
    lines = [{"custom_id": str(number), "body": body | {"input": prompt(LINE_WORDS)}} for number in range(LINES)]
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", "\n".join(map(json.dumps, lines)), filename="lines.jsonl")
    file = await call(client, "POST", "/files", data=form)
    batch = await call(client, "POST", "/batches", json={"input_file_id": file["id"], "endpoint": "/v1/responses"})
    while not batch["request_counts"]["completed"]:  # By then some lines decode, and others are being read.
        if batch["status"] not in ("validating", "in_progress"):
            raise SystemExit(f"The batch answered no line: {batch}")
        await asyncio.sleep(0.2)
        batch = await call(client, "GET", f"/batches/{batch['id']}")
    return str(batch["id"])


async def cancel_batch(client: Client, id: str) -> Json:
    batch = await call(client, "POST", f"/batches/{id}/cancel")
    while batch["status"] != "cancelled":
        await asyncio.sleep(0.2)
        batch = await call(client, "GET", f"/batches/{id}")
    await asyncio.sleep(1)
    return batch


async def measure(client: Client, first_s: dict[int, list[float]]) -> None:
    for _ in range(REQUESTS):
        for words in LIVE_WORDS:
            await asyncio.sleep(rng.uniform(0.1, 0.4))  # To arrive at any point of a step.
            reply = await client.ask([user(prompt(words))], LIVE_TOKENS, ignore_eos=True)
            first_s[words].append(reply.first_text_s)


async def main(url: str, model: str) -> None:
    alone: dict[int, list[float]] = defaultdict(list)
    beside: dict[int, list[float]] = defaultdict(list)
    answered = 0
    async with session() as http:
        client = Client(http, url, model)
        await client.ask([user(prompt(max(LIVE_WORDS)))], LIVE_TOKENS)
        for _ in range(ROUNDS):
            await measure(client, alone)
            id = await start_batch(client)
            await measure(client, beside)
            answered += (await cancel_batch(client, id))["request_counts"]["completed"]
    for words in LIVE_WORDS:
        alone_s, beside_s = statistics.median(alone[words]), statistics.median(beside[words])
        print(
            f"{words} words: median first token {alone_s * 1000:.0f} ms alone, {beside_s * 1000:.0f} beside a batch: "
            f"{beside_s / alone_s:.2f}x. Slowest {max(alone[words]) * 1000:.0f} and {max(beside[words]) * 1000:.0f} ms"
        )
    print(f"The batches answered {answered} lines meanwhile.")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
