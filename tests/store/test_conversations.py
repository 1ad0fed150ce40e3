import asyncio
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import openai
import pytest

from raysponse.service.state import conversation_lease
from raysponse.store.tenants import usage
from store.databases import row_counts, sql, using
from support.scripted import wait_until
from support.wire import refusal


def note(text, **fields):
    return {"role": "user", "content": text, **fields}


def texts(api, id, **query):
    return [item.content[0].text for item in api.sdk.conversations.items.list(id, **{"order": "asc", **query})]


def test_every_route(one, other, url):
    made = one.sdk.conversations.create(metadata={"boat": "Tern"}, items=[note("a", id="same")])
    id, conversations = made.id, other.sdk.conversations
    assert refusal(other.http.post(f"/conversations/{id}", json={})) == (400, "metadata")
    assert conversations.retrieve(id) == made
    assert conversations.update(id, metadata={"sails": "red"}).metadata == {"sails": "red"}
    added = conversations.items.create(id, items=[note("b", id="same"), note("c"), note("d")]).data
    assert conversations.items.retrieve(added[0].id, conversation_id=id) == added[0]
    assert conversations.items.delete(added[1].id, conversation_id=id).id == id
    assert one.http.get(f"/conversations/{id}/items/{added[1].id}").status_code == 404
    assert (texts(one, id, limit=1), texts(one, id, limit=2, order="desc")) == (list("abd"), list("dba"))
    assert refusal(one.http.post(f"/conversations/{id}/items", json={"items": [{"role": "user"}]}))[0] == 400
    assert conversations.delete(id).deleted and row_counts(url) == {}
    assert one.http.get(f"/conversations/{id}").status_code == one.post(conversation=id).status_code == 404


def test_turns_sent_at_once_each_see_all_before_them(one, other):
    id = one.sdk.conversations.create().id
    one.say("one", pause_s=0.01), other.say("two", pause_s=0.01)
    with ThreadPoolExecutor(4) as pool:
        turns = list(
            pool.map(lambda api, text: api.create(input=text, conversation=id), [one, other] * 2, ["one", "two"] * 2)
        )
    listed = texts(one, id)
    assert listed[::2] == listed[1::2] and len(listed) == 8
    assert len({turn["usage"]["input_tokens"] for turn in turns}) == 4


def test_turns_that_fail_or_are_dropped_add_nothing_and_let_go(one, other, url):
    id = one.sdk.conversations.create().id
    assert one.post(conversation=id, input="x" * 5000).status_code == 400
    one.say("Hello.", fail_at=2)
    assert one.post(conversation=id).status_code == 500
    one.say("x" * 500, pause_s=0.01)
    one.sdk.responses.create(input="Dropped", conversation=id, stream=True).close()
    wait_until(
        lambda: sql(url, "SELECT held_until FROM conversations") == [(0,)], timeout_s=conversation_lease.LEASE_S / 2
    )
    other.create(conversation={"id": id}, store=False)
    assert texts(one, id) == ["Hi", "Hello."]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_lease_given_up_at_once_is_free(one, url, is_cancelled):
    id = one.sdk.conversations.create().id

    async def hold(database, holder):
        async with conversation_lease.ConversationLeases(database).hold("", id, holder):
            pass

    async def twice(database):
        first = asyncio.create_task(hold(database, "first"))
        await asyncio.sleep(0.001)
        if is_cancelled:
            first.cancel()
        await asyncio.sleep(0.1)
        await asyncio.wait_for(hold(database, "second"), conversation_lease.LEASE_S / 2)
        await asyncio.sleep(0.1)

    using(url, twice)
    assert sql(url, "SELECT holder FROM conversations") == [("second",)]


def test_a_turn_whose_lease_ran_out_is_not_saved(one, other, url, monkeypatch):
    monkeypatch.setattr(conversation_lease, "GRACE_S", 0)
    id = one.sdk.conversations.create().id
    one.say("x" * 2000, pause_s=0.01)
    stream = one.sdk.responses.create(input="Stalled", conversation=id, stream=True)
    sql(url, "UPDATE conversations SET held_until = 1")
    other.create(conversation=id)
    one.say("x")
    with pytest.raises(openai.APIError, match="took the conversation over"):
        list(stream)
    assert texts(one, id) == ["Hi", "Hello."]


def test_waiting_turns_are_counted_and_write_nothing(one, url, monkeypatch):
    monkeypatch.setattr(conversation_lease, "MAX_WAITING_TURNS", 2)
    id = one.sdk.conversations.create().id
    sql(url, "UPDATE conversations SET held_until = 9e9")
    writes = []
    write = one.service.database.write
    monkeypatch.setattr(one.service.database, "write", lambda work, *rest: writes.append(work) or write(work, *rest))
    with ThreadPoolExecutor(3) as pool:
        turns = [pool.submit(one.post, conversation=id) for _ in range(3)]
        assert refusal(next(as_completed(turns)).result()) == (429, "conversation")
        time.sleep(3 * conversation_lease.CHECK_PERIOD_S)
        assert len([work for work in writes if work is not usage.add]) == 1  # Earlier tests' usage may come now.
        sql(url, "UPDATE conversations SET held_until = 0")
    assert sorted(turn.result().status_code for turn in turns) == [200, 200, 429]


def test_a_chain_that_leaves_a_conversation_outlives_it(one, other):
    id = one.sdk.conversations.create(items=[note("Before")]).id
    turn = one.create(conversation=id)
    one.sdk.conversations.items.create(id, items=[note("After")])
    branch = other.create(previous_response_id=turn["id"])
    one.sdk.conversations.delete(id)
    other.create(previous_response_id=branch["id"])
    assert "Before" in other.prompt and "After" not in other.prompt and other.prompt.count("Hello.") == 2
