"""Vector stores on both databases, with a real embedder. `one` and `other` are two ingresses of one store."""

import asyncio
import subprocess
from pathlib import Path

import openai
import pytest

from raysponse.service.models.embedder import Encoder
from raysponse.service.retrieval import index, indexer
from store.databases import sql
from support.documents import store_with, upload
from support.scripted import wait_until

FACTS = {
    "harbour.txt": "The harbour gate at Kelvara opens with the code 4817.",
    "bakery.txt": "The bakery sells rye bread on Tuesdays.",
    "ferry.md": "# Ferry\n\nThe last boat to the island leaves at nine in the evening.",
}
LONG = " ".join(f"Locker {number} holds the parcel P{number}X." for number in range(100))
SMALL_CHUNKS = {"type": "static", "static": {"max_chunk_size_tokens": 100, "chunk_overlap_tokens": 0}}


def found(api, store, query="Where can I buy a loaf?", **fields):
    return [hit.filename for hit in api.sdk.vector_stores.search(store, query=query, **fields).data]


@pytest.fixture
def held(monkeypatch):
    """Holds every indexer after its first batch of chunks, until the list is emptied."""
    holds = [True]
    embed = Encoder.embed

    async def embed_later(self, texts, tenant, role):
        while holds and role == "document" and not texts[0].startswith("Locker 0 "):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return await embed(self, texts, tenant, role)

    monkeypatch.setattr(indexer, "BATCH_CHUNKS", 4)
    monkeypatch.setattr(Encoder, "embed", embed_later)
    yield holds
    holds.clear()


def test_every_ingress_finds_what_a_store_holds_now(one, other, url, monkeypatch):
    monkeypatch.setattr(index, "SEGMENT_CHUNKS", 2)
    store, ids = store_with(one.sdk, FACTS, name="town")
    described = other.sdk.vector_stores.retrieve(store)
    assert (described.name, described.status, described.file_counts.completed) == ("town", "completed", 3)
    assert found(other, store)[0] == "bakery.txt"

    on_sale = {"type": "eq", "key": "sale", "value": True}
    assert found(other, store, filters=on_sale) == []
    one.sdk.vector_stores.files.update(ids["ferry.md"], vector_store_id=store, attributes={"sale": True})
    assert found(other, store, filters=on_sale, max_num_results=1) == ["ferry.md"]

    one.sdk.files.delete(ids["bakery.txt"])
    one.sdk.vector_stores.files.delete(ids["ferry.md"], vector_store_id=store)
    assert found(other, store) == ["harbour.txt"]
    assert sql(url, "SELECT text FROM chunks") == [(FACTS["harbour.txt"],)]
    one.sdk.vector_stores.files.create_and_poll(ids["ferry.md"], vector_store_id=store, poll_interval_ms=20)
    assert found(other, store, "When does the ship sail?") == ["ferry.md", "harbour.txt"]

    assert one.sdk.vector_stores.delete(store).deleted
    with pytest.raises(openai.NotFoundError):
        found(other, store)
    assert sql(url, "SELECT text FROM chunks") == []
    assert len(other.sdk.files.list().data) == 2


def test_a_deleted_file_leaves_nothing_on_the_disk(one, url):
    if not url.startswith("sqlite"):
        pytest.skip("PostgreSQL's files are its own.")

    def holders():
        files = [path for path in Path(url.removeprefix("sqlite:///")).parent.rglob("*") if path.is_file()]
        # From another process, since closing the store's file in this one would drop its locks.
        return subprocess.run(["grep", "-li", "quillfeather", *files], capture_output=True).stdout.split()

    _, ids = store_with(one.sdk, {"quillfeather.txt": "The password is Quillfeather. " + LONG})
    assert len(holders()) >= 2
    one.sdk.files.delete(ids["quillfeather.txt"])
    assert holders() == []


def test_another_ingress_indexes_a_file_whose_indexer_is_lost(one, other, url, held):
    store = one.sdk.vector_stores.create(file_ids=[upload(one.sdk, "a.txt", LONG)], chunking_strategy=SMALL_CHUNKS).id
    wait_until(lambda: sql(url, "SELECT count(*) FROM chunks") == [(4,)])
    assert (one.sdk.vector_stores.retrieve(store).status, found(one, store)) == ("in_progress", [])

    def is_taken_over():
        sql(url, "UPDATE vector_store_files SET due_at = 1 WHERE epoch = 1")  # Its owner may renew the lease.
        other.sdk.vector_stores.create()  # It wakes that ingress's indexers.
        return sql(url, "SELECT epoch FROM vector_store_files") == [(2,)]

    wait_until(is_taken_over, pause_s=0.2)
    held.clear()
    wait_until(lambda: one.sdk.vector_stores.retrieve(store).status == "completed")
    assert " ".join(text for (text,) in sql(url, "SELECT text FROM chunks ORDER BY position")) == LONG
    best = one.sdk.vector_stores.search(store, query="P73X").data[0]
    assert "P73X" in best.content[0].text


def test_a_cancelled_batch_leaves_no_chunks(one, url, held):
    store = one.sdk.vector_stores.create().id
    batches = one.sdk.vector_stores.file_batches
    batch = batches.create(store, file_ids=[upload(one.sdk, "a.txt", LONG)], chunking_strategy=SMALL_CHUNKS)
    wait_until(lambda: sql(url, "SELECT count(*) FROM chunks") == [(4,)])
    cancelled = batches.cancel(batch.id, vector_store_id=store)
    assert (cancelled.status, cancelled.file_counts.cancelled, cancelled.file_counts.total) == ("cancelled", 1, 1)
    held.clear()
    one.call(one.service.vector_stores.tidy())
    assert [file.status for file in batches.list_files(batch.id, vector_store_id=store)] == ["cancelled"]
    assert sql(url, "SELECT count(*) FROM chunks") == [(0,)]


def test_lists_page_in_both_directions_and_past_what_was_deleted(one):
    stores = one.sdk.vector_stores
    store, ids = store_with(one.sdk, FACTS)
    later = [stores.create().id for _ in range(3)]
    assert [one.id for one in stores.list(limit=2, order="asc")] == [store, *later]
    assert [one.id for one in stores.list(limit=2, before=store).data] == later[1::-1]
    assert stores.files.list(store, filter="failed").data == []
    removed = [stores.files.delete(file.id, vector_store_id=store).id for file in stores.files.list(store, limit=2)]
    assert removed == [*ids.values()][::-1]


def test_an_update_changes_only_what_it_names_and_an_idle_store_expires(one, url):
    week = {"anchor": "last_active_at", "days": 7}
    store, _ = store_with(one.sdk, FACTS, name="town", metadata={"a": "b"}, expires_after=week)
    changed = one.sdk.vector_stores.update(store, metadata=None)
    assert (changed.name, changed.metadata, changed.expires_at) == ("town", {}, changed.last_active_at + 7 * 86_400)
    sql(url, "UPDATE vector_stores SET last_active_at = 5")
    with pytest.raises(openai.BadRequestError, match="has expired"):
        found(one, store)
    one.call(one.service.vector_stores.tidy())
    assert one.sdk.vector_stores.retrieve(store).status == "expired"
    assert sql(url, "SELECT count(*) FROM chunks") == [(0,)]


def test_a_store_is_never_searched_with_another_embedder(one, url):
    store, _ = store_with(one.sdk, FACTS)
    sql(url, "UPDATE vector_stores SET fingerprint = 'earlier'")
    with pytest.raises(openai.BadRequestError, match="not the one that made"):
        found(one, store)
    id = upload(one.sdk, "a.txt", "More.")
    added = one.sdk.vector_stores.files.create_and_poll(id, vector_store_id=store, poll_interval_ms=20)
    assert (added.status, added.last_error.code) == ("failed", "server_error")


def test_a_store_without_vectors_is_bound_to_no_weights(one, url):
    store_with(one.sdk, {"blank.txt": " "})
    assert sql(url, "SELECT fingerprint FROM vector_stores") == [(None,)]


def test_a_file_that_is_chunked_again_keeps_its_attributes(one):
    store, ids = store_with(one.sdk, {"bakery.txt": FACTS["bakery.txt"]})
    file = one.sdk.vector_stores.files.create_and_poll(
        ids["bakery.txt"], vector_store_id=store, chunking_strategy=SMALL_CHUNKS, poll_interval_ms=20
    )
    assert (file.chunking_strategy.model_dump(), file.attributes) == (SMALL_CHUNKS, {"topic": "bakery"})
    assert found(one, store, filters={"type": "ne", "key": "topic", "value": "bakery"}) == []
