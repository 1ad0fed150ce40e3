import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from raysponse.service.state import conversation_lease as hold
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
    wait_until(lambda: sql(url, "SELECT held_until FROM conversations") == [(0,)], timeout_s=hold.LEASE_S / 2)
    other.create(conversation={"id": id}, store=False)
    assert texts(one, id) == ["Hi", "Hello."]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_hold_given_up_at_once_is_free(one, url, is_cancelled):
    id = one.sdk.conversations.create().id

    async def twice(database):
        first, second = hold.ConversationLease(database, "", id), hold.ConversationLease(database, "", id)
        if is_cancelled:
            taking = asyncio.create_task(first.take())
            await asyncio.sleep(0)
            taking.cancel()
        else:
            await first.take()
            first.release()
        await asyncio.sleep(0.1)
        await asyncio.wait_for(second.take(), hold.LEASE_S / 2)

    using(url, twice)
    assert sql(url, "SELECT count(*) FROM conversations WHERE held_until > 0") == [(1,)]


def test_a_turn_whose_hold_ran_out_is_not_saved(one, other, url):
    id = one.sdk.conversations.create().id
    one.say("x" * 2000, pause_s=0.01)
    stream = one.sdk.responses.create(input="Stalled", conversation=id, stream=True)
    sql(url, "UPDATE conversations SET held_until = 1")
    other.create(conversation=id)
    one.say("x")
    assert "took the conversation over" in list(stream)[-1].response.error.message
    assert texts(one, id) == ["Hi", "Hello."]


def test_a_chain_that_leaves_a_conversation_outlives_it(one, other):
    id = one.sdk.conversations.create(items=[note("Before")]).id
    turn = one.create(conversation=id)
    one.sdk.conversations.items.create(id, items=[note("After")])
    branch = other.create(previous_response_id=turn["id"])
    one.sdk.conversations.delete(id)
    other.create(previous_response_id=branch["id"])
    assert "Before" in other.prompt and "After" not in other.prompt and other.prompt.count("Hello.") == 2
