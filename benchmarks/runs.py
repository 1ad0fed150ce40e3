"""What a key or `background` costs a request, and what followers cost other writers, around a model that is free.

python benchmarks/runs.py
"""

import asyncio
import secrets
import statistics
import time

import aiohttp
from client import Json, session
from paced_server import MODEL, paced_server

STREAMS = 64
FOLLOWERS = 400
ROUNDS = 5
WRITES = 100


async def post(http: aiohttp.ClientSession, url: str, body: Json, *, is_keyed: bool = False) -> bytes:
    headers = {"Idempotency-Key": secrets.token_hex(8)} if is_keyed else {}
    async with http.post(url, json=body, headers=headers) as reply:
        reply.raise_for_status()
        return await reply.read()


async def crowd_s(http: aiohttp.ClientSession, url: str, body: Json, is_keyed: bool) -> float:
    began = time.perf_counter()
    await asyncio.gather(*(post(http, url, body, is_keyed=is_keyed) for _ in range(STREAMS)))
    return time.perf_counter() - began


async def compare_kinds(http: aiohttp.ClientSession, url: str) -> None:
    for tokens in (16, 128):
        for stream in (False, True):
            body = {"input": "Hi", "max_output_tokens": tokens, "stream": stream}
            kinds = {"plain": (body, False), "keyed": (body, True)}
            if stream:
                kinds["background"] = body | {"background": True}, False
            seconds: dict[str, list[float]] = {name: [] for name in kinds}
            for _ in range(ROUNDS):
                for name, (own_body, is_keyed) in kinds.items():
                    seconds[name].append(await crowd_s(http, url, own_body, is_keyed))
            plain_s = statistics.median(seconds.pop("plain"))
            ratios = ", ".join(f"{name} {statistics.median(own) / plain_s:.2f}x" for name, own in seconds.items())
            print(f"{STREAMS} at once, {tokens} tokens, stream={stream}: plain {plain_s:.2f} s, {ratios}", flush=True)


async def write_ms(http: aiohttp.ClientSession, base: str) -> float:
    milliseconds = []
    for _ in range(WRITES):
        began = time.perf_counter()
        await post(http, f"{base}/conversations", {"items": [{"role": "user", "content": "Hi"}]})
        milliseconds.append((time.perf_counter() - began) * 1000)
        await asyncio.sleep(0.02)
    return statistics.median(milliseconds)


async def compare_writes(http: aiohttp.ClientSession, base: str) -> None:
    async with http.post(f"{base}/responses", json={"input": "Hi", "background": True}) as reply:
        id = (await reply.json())["id"]

    async def follow() -> None:
        async with http.get(f"{base}/responses/{id}?stream=true") as stream:
            async for _ in stream.content.iter_any():
                pass

    alone_ms = await write_ms(http, base)
    followers = [asyncio.create_task(follow()) for _ in range(FOLLOWERS)]
    await asyncio.sleep(5)
    beside_ms = await write_ms(http, base)
    await post(http, f"{base}/responses/{id}/cancel", {})
    await asyncio.gather(*followers)
    print(f"A write: {alone_ms:.1f} ms, and {beside_ms:.1f} ms beside {FOLLOWERS} followers of a run")


async def measure(url: str) -> None:
    async with session() as http:
        await compare_kinds(http, f"{url}/v1/responses")
        await compare_writes(http, f"{url}/v1")


if __name__ == "__main__":
    with paced_server([{"model": MODEL}]) as (url, _):
        asyncio.run(measure(url))
