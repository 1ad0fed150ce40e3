import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from raysponse.service.state.retention import DAY_S, Sweeper
from raysponse.store import items
from raysponse.store.apps import Audience
from store.databases import row_counts, sql, using
from support.scripted import scripted_server, wait_until
from support.wire import TIDE, final_of, refusal


def chain(api, length):
    ids = [None]
    for number in range(length):
        ids.append(api.create(input=f"note {number}.", previous_response_id=ids[-1])["id"])
    return ids[1:]


def prompt(api, **fields):
    return api.create("/responses/explain", **fields)["prompt"]


def test_a_response_is_everywhere_when_its_stream_ends_and_nowhere_once_deleted(one, other, url):
    final = final_of(one.stream())
    assert other.http.get(f"/responses/{final['id']}").json() == final
    assert other.sdk.responses.retrieve(final["id"]).output_text == "Hello."
    other.sdk.responses.delete(final["id"])
    for id in (final["id"], one.create(store=False)["id"]):
        for method, path in (("GET", ""), ("DELETE", ""), ("GET", "/input_items"), ("POST", "/cancel")):
            assert one.http.request(method, f"/responses/{id}{path}").status_code == 404
        assert one.post(previous_response_id=id).json()["error"]["code"] == "previous_response_not_found"
    assert row_counts(url) == {}


def test_continuing_equals_replaying(one, other):
    one.say('<think>Hm.</think>Wait.<tool_call>\n{"name": "tide", "arguments": {"port": "Oban"}}\n</tool_call>')
    first = one.create(tools=[TIDE], instructions="Only once.")
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Noon"}
    replay = [{"role": "user", "content": "Hi"}, *first["output"], result]
    assert prompt(other, input=[result], previous_response_id=first["id"]) == prompt(other, input=replay)
    count = other.sdk.responses.input_tokens.count(input=[result], previous_response_id=first["id"])
    replayed = other.create(input=replay)
    assert count.input_tokens == replayed["usage"]["input_tokens"]
    listed = one.http.get(f"/responses/{replayed['id']}/input_items?order=asc").json()["data"]
    assert [item.type for item in TypeAdapter(list[ResponseItem]).validate_python(listed)][1:] == [
        item["type"] for item in replay[1:]
    ]


def test_input_items_are_paged_even_where_their_ids_repeat(one, other):
    notes = [f"note {number}" for number in range(5)]
    id = one.create(input=[{"role": "user", "content": note, "id": "same"} for note in notes])["id"]
    page = other.sdk.responses.input_items.list(id, limit=2, order="asc")
    assert (len(page.data), page.has_more, [item.content[0].text for item in page]) == (2, True, notes)
    assert [item.content[0].text for item in other.sdk.responses.input_items.list(id, limit=2)] == notes[::-1]
    for name, value in (("limit", 0), ("limit", 101), ("order", "up"), ("after", "msg_none")):
        assert refusal(other.http.get(f"/responses/{id}/input_items", params={name: value})) == (400, name)


def test_a_chain_is_linear_survives_deletions_and_is_freed_with_its_last(one, other, url):
    ids = chain(one, 6)
    assert row_counts(url) == {"responses": 6, "items": 12}
    whole = prompt(other, previous_response_id=ids[-1])
    for id in (ids[2], ids[0], ids[4], ids[1], ids[3]):
        other.sdk.responses.delete(id)
    assert prompt(other, previous_response_id=ids[-1]) == whole and whole.count("note") == 6
    other.sdk.responses.delete(ids[-1])
    assert row_counts(url) == {}


def test_deleting_a_whole_chain_at_once_leaves_nothing(one, other, url):
    ids = chain(one, 16)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda api, id: api.sdk.responses.delete(id), [one, other] * 8, ids))
    assert row_counts(url) == {}


def test_a_parent_deleted_during_the_reply_is_not_missed(one, other):
    (parent,) = chain(one, 1)
    one.say("Hello.", pause_s=0.03)
    stream = one.sdk.responses.create(input="Go on.", previous_response_id=parent, stream=True)
    other.sdk.responses.delete(parent)
    assert "note 0." in prompt(other, previous_response_id=list(stream)[-1].response.id)


def test_item_reference(one, other):
    first = one.create()
    reference = {"type": "item_reference", "id": first["output"][0]["id"]}
    assert prompt(other, input=[reference]) == prompt(other, input=first["output"])
    one.create(previous_response_id=first["id"])
    one.sdk.responses.delete(first["id"])
    assert refusal(other.post(input=[reference])) == (404, "input")


def test_one_copy_of_a_referenced_item_is_loaded_and_it_is_the_original(one, url):
    (original,) = one.create()["output"]
    for _ in range(3):
        one.create(input=[original | {"content": "Altered."}, {"role": "user", "content": "Hi"}])
    (found,) = using(url, lambda database: database.read(items.find, "", [original["id"]]))
    assert json.loads(found) == original


def test_a_page_ends_at_its_bytes_and_is_never_empty(one, monkeypatch):
    monkeypatch.setattr(items, "MAX_PAGE_BYTES", 2500)
    notes = ["a" * 1000, "b" * 1000, "c" * 3000, "d"]
    id = one.create(input=[{"role": "user", "content": note} for note in notes], truncation="auto")["id"]
    pages = one.sdk.responses.input_items.list(id, order="asc").iter_pages()
    assert [[item.content[0].text for item in page.data] for page in pages] == [notes[:2], notes[2:3], notes[3:]]


def test_more_references_than_one_query_takes(one):
    assert refusal(one.post(input=[{"id": str(number)} for number in range(19_000)])) == (404, "input")


@pytest.mark.parametrize("odd", ["a\0b", "'; DROP TABLE items; --%_", "⛵" * 500], ids=["nul", "sql", "long"])
def test_odd_ids_and_text_are_kept_as_they_are(one, other, odd):
    made = one.create(input=[{"role": "user", "content": odd[:40], "id": odd}], metadata={odd: odd})
    assert other.http.get(f"/responses/{made['id']}").json()["metadata"] == {odd: odd}
    assert [item.id for item in other.sdk.responses.input_items.list(made["id"])] == [odd]
    assert other.sdk.responses.input_items.list(made["id"], after=odd).data == []
    assert odd[:40] in prompt(other, input=[{"type": "item_reference", "id": odd}])
    assert refusal(other.post(previous_response_id=odd)) == (400, "previous_response_id")
    assert other.post(conversation=odd).status_code == other.http.get("/responses/a%00b").status_code == 404


def test_a_failing_store_tells_the_client_and_keeps_no_half(one, url, caplog):
    sql(url, "ALTER TABLE items RENAME TO away")
    try:
        plain, events = one.post(input="A secret."), one.stream(input="A secret.")
        assert one.post(background=True).status_code == 503
        assert one.create(store=False)["status"] == "completed"
    finally:
        sql(url, "ALTER TABLE away RENAME TO items")
    assert plain.status_code == 503 and "store failed" in plain.json()["error"]["message"]
    assert final_of(events)["status"] == "failed" and "response.completed" not in [event["type"] for event in events]
    assert row_counts(url) == {} and "A secret." not in caplog.text
    assert one.create()["status"] == "completed"


def test_retention(one, url):
    old, young = chain(one, 2)
    one.sdk.conversations.create(items=[{"role": "user", "content": "Hi"}])
    run = one.create(background=True)["id"]
    wait_until(lambda: one.sdk.responses.retrieve(run).status == "completed")
    then = int(time.time()) - 3 * DAY_S
    sql(url, f"UPDATE responses SET created_at = {then} WHERE id != '{young}'", f"UPDATE runs SET created_at = {then}")
    sql(url, f"UPDATE conversations SET updated_at = {then}")
    for days in (None, 4):
        using(url, lambda database, days=days: Sweeper(database, Audience([], []), days, "app").sweep())
        assert row_counts(url) == {"responses": 3, "conversations": 1, "items": 7}
    using(url, lambda database: Sweeper(database, Audience([], []), 2, "app").sweep())
    assert row_counts(url) == {"responses": 2, "items": 4}
    assert one.http.get(f"/responses/{old}").status_code == 404
    assert "note 0." in prompt(one, previous_response_id=young)


def test_another_tenant_finds_nothing_and_changes_nothing(new_store, tmp_path):
    url = new_store()
    with scripted_server(tmp_path, url, keys=["owner=one", "stranger=two"]) as api:
        owner = api.sdk.with_options(api_key="one")
        conversation = owner.conversations.create().id
        made = owner.responses.create(input="Hi", conversation=conversation, extra_headers={"Idempotency-Key": "key"})
        item = made.output[0].id
        reference = {"type": "item_reference", "id": item}
        before = row_counts(url)

        api.http.headers["authorization"] = "Bearer two"
        for method, path, body in (
            ("GET", f"/responses/{made.id}", None),
            ("GET", f"/responses/{made.id}?stream=true", None),
            ("GET", f"/responses/{made.id}/input_items", None),
            ("POST", f"/responses/{made.id}/cancel", None),
            ("DELETE", f"/responses/{made.id}", None),
            ("POST", "/responses", {"input": [reference]}),
            ("POST", "/responses", {"input": "Hi", "conversation": conversation}),
            ("POST", "/conversations", {"items": [reference]}),
            ("GET", f"/conversations/{conversation}", None),
            ("POST", f"/conversations/{conversation}", {"metadata": {"by": "stranger"}}),
            ("POST", f"/conversations/{conversation}/items", {"items": [{"role": "user", "content": "Hi"}]}),
            ("GET", f"/conversations/{conversation}/items", None),
            ("GET", f"/conversations/{conversation}/items/{item}", None),
            ("DELETE", f"/conversations/{conversation}/items/{item}", None),
            ("DELETE", f"/conversations/{conversation}", None),
        ):
            assert (path, api.http.request(method, path, json=body).status_code) == (path, 404)
        assert refusal(api.post(previous_response_id=made.id)) == (400, "previous_response_id")
        assert row_counts(url) == before
        assert owner.conversations.retrieve(conversation).metadata == {}

        with_same_key = api.http.post("/responses", json={"input": "Other"}, headers={"Idempotency-Key": "key"})
        assert with_same_key.json()["id"] != made.id
