"""Times searches of a vector store of 100,000 chunks, through the API, with the query's embedding included.

The chunks are written straight to the store: random vectors, and 180 words each, drawn as in a natural language.

python benchmarks/search.py [URL of an empty store, which is left filled]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sqlalchemy import insert, update
from sqlalchemy.ext.asyncio import AsyncConnection

from raysponse.service.retrieval.index import terms_of
from raysponse.store import schema

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.documents import store_with
from support.scripted import scripted_server

FILES, CHUNKS_PER_FILE, WORDS_PER_CHUNK, DIMENSIONS = 1000, 100, 180, 384
SEARCHES = 100
RANDOM = np.random.default_rng(0)
VOCABULARY = np.array([f"w{number}" for number in range(50_000)])
TERMS = terms_of(" ".join(VOCABULARY))
CASES = {
    "plain": {},
    "filtered to half": {"filters": {"type": "lt", "key": "number", "value": FILES // 2}},
    "rank fusion, 50 results": {
        "max_num_results": 50,
        "ranking_options": {"hybrid_search": {"embedding_weight": 1, "text_weight": 1}},
    },
}


def draw_words(*shape: int) -> np.ndarray:
    """By Zipf's law."""
    return (len(VOCABULARY) ** RANDOM.random(shape)).astype(int) - 1


async def add_file(db: AsyncConnection, store_id: str, number: int) -> None:
    id = f"{number:06}"
    file = {"id": id, "tenant": "", "location": "folder", "created_at": 0, "filename": f"{id}.txt", "bytes": 1}
    entry = {"id": id, "store_id": store_id, "file_id": id, "created_at": 0, "attributes": {"number": number}}
    done = {"status": "completed", "usage_bytes": 0, "chunk_count": CHUNKS_PER_FILE, "epoch": 1}
    vectors = RANDOM.standard_normal((CHUNKS_PER_FILE, DIMENSIONS), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    chunks = [
        {
            "entry_id": id,
            "position": position,
            "vector": vectors[position].tobytes(),
            "terms": TERMS[words].tobytes(),
            "text": " ".join(VOCABULARY[words].tolist()),
        }
        for position, words in enumerate(draw_words(CHUNKS_PER_FILE, WORDS_PER_CHUNK))
    ]
    await db.execute(insert(schema.files).values(file))
    await db.execute(insert(schema.vector_store_files).values(entry | done))
    await db.execute(insert(schema.chunks), chunks)
    await db.execute(update(schema.vector_stores).values(version=schema.vector_stores.c.version + 1))


def main(folder: Path, url: str | None) -> None:
    with scripted_server(folder, url) as api:
        store_id, _ = store_with(api.sdk, {"first.txt": "This file gives the store its embedder."})
        for number in range(FILES):
            api.call(api.service.database.write(add_file, store_id, number))

        def search_ms(fields: dict[str, object]) -> float:
            body = {"query": " ".join(VOCABULARY[draw_words(10)]), **fields}
            began = time.perf_counter()
            reply = api.http.post(f"/vector_stores/{store_id}/search", json=body)
            elapsed_s = time.perf_counter() - began
            assert len(reply.json()["data"]) == fields.get("max_num_results", 10)
            return 1000 * elapsed_s

        print(f"the first, which loads the store: {search_ms({}):.0f} ms")
        for name, fields in CASES.items():
            times = sorted(search_ms(fields) for _ in range(SEARCHES))
            print(f"{name}: median {statistics.median(times):.0f} ms, p95 {times[SEARCHES * 95 // 100]:.0f} ms")
        api.call(api.service.database.write(add_file, store_id, FILES))
        print(f"the first after a file is added: {search_ms({}):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1] if len(sys.argv) > 1 else None)
