from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from raysponse.service.runs import runs
from store.databases import row_counts, sql
from support.scripted import wait_until
from support.wire import final_of, outline, read_events, refusal

LONG = "x" * 2000


def events_of(api, id, **query):
    return list(read_events(api.http.get(f"/responses/{id}", params={"stream": True, **query})))


def keyed(api, key="key", **fields):
    return api.http.post("/responses", json={"input": "Hi", **fields}, headers={"Idempotency-Key": key})


def test_a_run_is_polled_and_continued_elsewhere(one, other):
    one.say(LONG, pause_s=0.01)
    started = one.sdk.responses.create(input="Hi", background=True)
    assert started.status == "queued"
    assert refusal(other.post(previous_response_id=started.id)) == (400, "previous_response_id")
    one.say("x")
    wait_until(lambda: other.sdk.responses.retrieve(started.id).status == "completed")
    text = other.sdk.responses.cancel(started.id).output_text
    other.create(previous_response_id=started.id)
    assert text and f"assistant\n{text}<|im_end|>" in other.prompt


def test_a_dropped_stream_resumes_elsewhere(one, other):
    one.say("x" * 30, pause_s=0.01)
    with one.http.stream("POST", "/responses", json={"input": "Hi", "background": True, "stream": True}) as reply:
        seen = list(islice(read_events(reply), 5))
    id = seen[0]["response"]["id"]
    rest = [event.to_dict() for event in other.sdk.responses.retrieve(id, stream=True, starting_after=4)]
    assert final_of(seen + rest) == other.http.get(f"/responses/{id}").json()
    assert events_of(other, id) == seen + rest and events_of(other, id, starting_after=999) == []


def test_a_run_is_cancelled_elsewhere(one, other):
    one.say(LONG, pause_s=0.01)
    id = one.create(background=True)["id"]
    assert [api.sdk.responses.cancel(id).status for api in (other, one)] == ["cancelled"] * 2
    assert final_of(events_of(other, id))["status"] == "cancelled"
    assert refusal(other.http.post(f"/responses/{other.create()['id']}/cancel")) == (400, "response_id")


def test_deleting_a_run_tells_its_followers_and_leaves_nothing(one, other, url):
    one.say(LONG, pause_s=0.01)
    with one.http.stream("POST", "/responses", json={"input": "Hi", "background": True, "stream": True}) as reply:
        events = read_events(reply)
        other.sdk.responses.delete(next(events)["response"]["id"])
        assert [event["type"] for event in events][-2:] == ["error", "response.failed"]
    assert row_counts(url) == {}


def test_a_run_that_cannot_be_saved_fails_with_the_reason(one, other):
    conversation = one.sdk.conversations.create().id
    one.say(LONG, pause_s=0.01)
    id = one.create(background=True, conversation=conversation)["id"]
    other.sdk.conversations.delete(conversation)
    one.say("x")
    assert "no conversation" in events_of(other, id)[-1]["response"]["error"]["message"]


def test_a_run_whose_owner_is_lost_goes_on_under_its_ids_and_keeps_its_conversation(one, other, url, monkeypatch):
    monkeypatch.setattr(runs, "GRACE_S", 0)
    conversation = one.sdk.conversations.create().id
    text = "abcdefghij" * 8
    for api in (one, other):
        api.say(text, pause_s=0.01)
    body = {"input": "First", "background": True, "stream": True, "conversation": conversation}
    with one.http.stream("POST", "/responses", json=body) as reply:
        events = read_events(reply)
        seen = list(islice(events, 7))
        sql(url, "UPDATE runs SET epoch = epoch + 1, alive_until = 1", "UPDATE conversations SET held_until = 0")
        other.create(input="Second", conversation=conversation, max_output_tokens=1)
        seen += events
    assert outline(final_of(seen)) == [("message", text)]
    assert events_of(other, seen[0]["response"]["id"]) == seen
    assert sql(url, "SELECT epoch, request FROM runs") == [(3, None)]
    items = other.sdk.conversations.items.list(conversation, order="asc")
    assert [item.content[0].text for item in items] == ["First", text, "Second", "a"]


def test_a_lost_run_of_an_older_format_fails(one, other, url, monkeypatch):
    monkeypatch.setattr(runs, "GRACE_S", 0)
    one.say(LONG, pause_s=0.01)
    id = one.create(background=True)["id"]
    sql(url, "UPDATE runs SET alive_until = 1, epoch = NULL, request = NULL, app_name = NULL")
    failed = events_of(other, id)[-1]["response"]
    assert (failed["status"], failed) == ("failed", other.http.get(f"/responses/{id}").json())


def test_retries_get_the_first_response(one, other, url):
    conversation = one.sdk.conversations.create().id
    for key, fields in (("plain", {}), ("k" * 4000, {"conversation": conversation})):
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(keyed, api, key, **fields) for api in (one, other) * 2]
        replies = [call.result().json() for call in calls] + [keyed(other, key, **fields).json()]
        assert replies == [replies[0]] * 5 and replies[0]["status"] == "completed"
        assert refusal(keyed(other, key, input="Another")) == (422, "Idempotency-Key")
    assert row_counts(url)["responses"] == 2 and len(one.sdk.conversations.items.list(conversation).data) == 2


def test_an_unstored_stream_is_kept_only_for_a_retry_encrypted_and_can_be_deleted(one, other, url):
    first, again = (list(read_events(keyed(api, stream=True, store=False))) for api in (one, other))
    assert first == again
    assert other.http.get(f"/responses/{final_of(first)['id']}?stream=true").status_code == 404
    assert "Hello" not in str(sql(url, "SELECT * FROM events"))
    assert other.http.delete(f"/responses/{final_of(first)['id']}").status_code == 200
    assert row_counts(url) == {}


def test_a_failure_may_be_retried(one, other):
    one.say("Hello.", fail_at=2)
    assert keyed(one).status_code == 500
    assert keyed(other).json()["status"] == "completed"
