"""Times saving a reply and loading a 200-turn chain, among 10,000 stored responses and among 100,000.

python benchmarks/store.py [URL of an empty store, which is left filled]
"""

import asyncio
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from sqlalchemy import insert
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.core.ids import new_id
from raysponse.core.request.items import Message, Text
from raysponse.core.request.settings import Settings
from raysponse.core.request.turn import LoadedTurn, Turn
from raysponse.core.tasks import FairPool
from raysponse.core.wire import JsonDict
from raysponse.service.state.persistence import ItemStore, TurnWriter
from raysponse.store import schema
from raysponse.store.database import Database
from raysponse.store.migrate import migrate
from raysponse.store.url import parse_url

SIZES, FILL_BATCH = (10_000, 100_000), 5_000
TURNS, LOADS = 200, 50
TEXT = "The tide turns at noon. " * 20
TURN = Turn(None, [Message(role="user", content=[Text(text=TEXT)])], Settings(), store=True)


def answer() -> JsonDict:
    content = [{"type": "output_text", "text": TEXT, "annotations": []}]
    return {"id": new_id("msg"), "type": "message", "role": "assistant", "status": "completed", "content": content}


def response() -> JsonDict:
    head = {"id": new_id("resp"), "created_at": int(time.time()), "status": "completed"}
    return head | {"instructions": TEXT * 2, "output": [answer()]}


async def fill(db: AsyncConnection) -> None:
    bodies: list[JsonDict] = [response() | {"output": []} for _ in range(FILL_BATCH)]
    rows = [{"id": body["id"], "tenant": "", "created_at": body["created_at"], "body": body} for body in bodies]
    await db.execute(insert(schema.responses), rows)
    items = [
        {"owner_id": body["id"], "position": position, "tenant": "", "item_id": item["id"], "part": part, "body": item}
        for body in bodies
        for position, (part, item) in enumerate({"input": answer(), "output": answer()}.items())
    ]
    await db.execute(insert(schema.items), items)


async def timed(work: Callable[[], Awaitable[None]], times: int) -> str:
    milliseconds = []
    for _ in range(times):
        began = time.perf_counter()
        await work()
        milliseconds.append((time.perf_counter() - began) * 1000)
    return f"{statistics.median(milliseconds):14.2f}{statistics.quantiles(milliseconds, n=20)[-1]:8.2f}"


async def measure(database: Database) -> str:
    turn = TURN
    items = ItemStore(database, FairPool("load", 1, 1))

    async def save() -> None:
        nonlocal turn
        reply = response()
        await database.write(TurnWriter(LoadedTurn(turn, turn.items, seed=0)).finish, reply, None, is_created=False)
        turn = replace(turn, previous_response_id=reply["id"])

    async def load() -> None:
        history, _ = await items.history(turn)
        assert len(history) == 2 * TURNS

    return await timed(save, TURNS) + await timed(load, LOADS)


async def main(url: str) -> None:
    await migrate(database := Database(parse_url(url)))
    gc.freeze()  # As an ingress replica does.
    print("responses   save, ms: p50     p95 load, ms: p50     p95")
    for size in range(FILL_BATCH, max(SIZES) + 1, FILL_BATCH):
        await database.write(fill)
        if size in SIZES:
            if not database.is_sqlite:  # Autovacuum does this in a store that fills at a server's pace.
                await database.write(AsyncConnection.exec_driver_sql, "ANALYZE")
            print(f"{size:<11,}{await measure(database)}", flush=True)
    await database.engine.dispose()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/store.db"))
