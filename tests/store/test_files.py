"""Files on both databases. `one` and `other` are two ingresses of one store."""

import random

import openai
import pytest

from raysponse.store.retrieval import files
from store.databases import sql


def upload(api, data=b"Hello.", name="a.txt", purpose="user_data", **fields):
    return api.sdk.files.create(file=(name, data), purpose=purpose, **fields)


@pytest.mark.parametrize("size", [0, 5, (2 << 20) + 1])
def test_a_file_is_read_whole_at_another_ingress_until_it_is_deleted(one, other, url, size):
    data = random.Random(size).randbytes(size)
    file = upload(one, data, "Übersicht 1.bin")
    assert (file.bytes, file.filename, file.status, file.expires_at) == (size, "Übersicht 1.bin", "processed", None)
    assert other.sdk.files.retrieve(file.id) == file
    assert other.sdk.files.content(file.id).read() == data
    assert other.sdk.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        one.sdk.files.content(file.id)
    assert sql(url, "SELECT id FROM files UNION SELECT file_id FROM file_blocks") == []


def test_a_list_is_in_order_also_for_one_who_deletes_on_the_way(one):
    ids = [upload(one, purpose=purpose).id for purpose in ("batch", "vision", "batch", "batch", "batch")]
    assert [file.id for file in one.sdk.files.list(order="asc", limit=2)] == ids
    assert [file.id for file in one.sdk.files.list(purpose="vision")] == ids[1:2]
    assert [one.sdk.files.delete(file.id).id for file in one.sdk.files.list(limit=2)] == ids[::-1]


def test_an_expired_file_is_gone_and_then_purged(one, url):
    file = upload(one, expires_after={"anchor": "created_at", "seconds": 3600})
    assert file.expires_at == file.created_at + 3600
    sql(url, "UPDATE files SET expires_at = 5")
    assert one.http.get(f"/files/{file.id}").status_code == 404
    one.call(one.service.files.purge_expired())
    assert sql(url, "SELECT id FROM files UNION SELECT file_id FROM file_blocks") == []


def test_a_staged_file_appears_when_it_is_published(one):
    async def blocks():
        for block in (b"one\r\n\ntw", b"o" * (2 << 20), b"\nlast"):
            yield block

    file = one.call(one.service.files.stage("", "out.jsonl", "batch_output", blocks()))
    assert one.sdk.files.list().data == []
    one.call(one.service.database.write(files.publish, file))
    assert [listed.id for listed in one.sdk.files.list()] == [file.id]
    assert one.sdk.files.content(file.id).read() == b"one\r\n\ntw" + b"o" * (2 << 20) + b"\nlast"
    one.sdk.files.delete(file.id)
