"""Sixteen streams under a JSON schema, beside sixteen without one, on a running server."""

import argparse
import asyncio
import statistics
import time

from client import Client, Json, session, user

ANIMAL = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "legs": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "legs", "story"],
    "additionalProperties": False,
}
# Too many for the token limit, so that both kinds of stream run to it.
SCHEMA = {"type": "array", "items": ANIMAL, "minItems": 50}


async def tokens_per_s(client: Client, **fields: Json | bool) -> float:
    started = time.perf_counter()
    replies = await asyncio.gather(*[client.ask([user("List animals as JSON.")], 96, **fields) for _ in range(16)])
    return sum(reply.output_tokens for reply in replies) / (time.perf_counter() - started)


async def main(url: str, model: str) -> None:
    async with session() as http:
        client = Client(http, url, model)
        await client.ask([user("List animals as JSON.")], 4, json_schema=SCHEMA)
        free_rounds = []
        bound_rounds = []
        for _ in range(3):
            free_rounds.append(await tokens_per_s(client, ignore_eos=True))
            bound_rounds.append(await tokens_per_s(client, json_schema=SCHEMA))
    free = statistics.median(free_rounds)
    bound = statistics.median(bound_rounds)
    print(f"free {free:.0f} tokens/s, under a schema {bound:.0f} tokens/s: {bound / free:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    asyncio.run(main(**vars(parser.parse_args())))
