import json
import time
from collections import Counter
from contextlib import ExitStack, suppress

import openai
import pytest
from openai.types import Batch

from raysponse.core.errors import ApiError, overloaded
from raysponse.core.job import Job
from raysponse.engine.admission import Admission
from raysponse.service.batches import answers, input_file, owner
from raysponse.service.runs import runs
from raysponse.service.tenants import sync
from store.databases import sql
from support.encoders import EMBEDDER
from support.reciter import Reciter
from support.scripted import scripted_server, wait_until

ENDED = ("completed", "failed", "expired", "cancelled")
SLOW = "SAY " + "slow " * 600


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(sync, "PERIOD_S", 0.05)
    monkeypatch.setattr(owner, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(answers, "FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(runs, "GRACE_S", 0)
    monkeypatch.setattr(runs, "TAKEOVER_PERIOD_S", 0.05)


@pytest.fixture(scope="module")
def server(new_store, tmp_path_factory):
    url = new_store()
    with scripted_server(
        tmp_path_factory.mktemp("batches"), url, ["a=unused", "b=other"], Reciter(pause_s=0.002)
    ) as running:
        running.url = url
        yield running


def line(custom_id, url="/v1/responses", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "capable", **body}})


def start(server, lines, endpoint="/v1/responses", **fields):
    content = lines if isinstance(lines, bytes) else "".join(f"{text}\n" for text in lines).encode()
    file = server.sdk.files.create(file=("lines.jsonl", content), purpose="batch")
    return server.sdk.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def wait_for(server, batch, is_reached=lambda batch: batch.status in ENDED):
    wait_until(lambda: is_reached(server.sdk.batches.retrieve(batch.id)), pause_s=0.05)
    return Batch.model_validate(server.sdk.batches.with_raw_response.retrieve(batch.id).http_response.json())


def results(server, file_id):
    lines = [json.loads(text) for text in server.sdk.files.content(file_id).text.splitlines()] if file_id else []
    assert len({one["custom_id"] for one in lines}) == len(lines)
    return {one["custom_id"]: one for one in lines}


def said(server, batch):
    bodies = {id: one["response"]["body"] for id, one in results(server, batch.output_file_id).items()}
    return {id: body["output"][0]["content"][0]["text"] for id, body in bodies.items()}


def counts(batch):
    return batch.status, batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def test_each_line_gets_what_its_route_would_answer(server):
    lines = [
        line("stored", input="SAY one\u2028line", stream=True),
        line("unstored", input="SAY two", store=False, user_agent="x"),
        line("bad", input="Hi", temperature=-1),
        line("unknown", input="Hi", model="none"),
    ]
    expiry = {"anchor": "created_at", "seconds": 3600}
    made = start(server, lines, metadata={"a": "b"}, output_expires_after=expiry)
    batch = wait_for(server, made)
    assert (made.status, counts(batch), batch.metadata) == ("validating", ("completed", 4, 2, 2), {"a": "b"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert said(server, batch) == {"stored": "one\u2028line", "unstored": "two"}

    answered = {id: one["response"] for id, one in results(server, batch.output_file_id).items()}
    assert [one["headers"]["x-raysponse-ignored"] for one in answered.values()] == ["stream", "user_agent"]
    stored = answered["stored"]["body"]
    assert server.sdk.responses.with_raw_response.retrieve(stored["id"]).http_response.json() == stored
    assert batch.usage.total_tokens == sum(one["body"]["usage"]["total_tokens"] for one in answered.values())
    failed = {id: one["response"] for id, one in results(server, batch.error_file_id).items()}
    refusals = {id: (one["status_code"], one["body"]["error"]["param"]) for id, one in failed.items()}
    assert refusals == {"bad": (400, "temperature"), "unknown": (404, "model")}

    output = server.sdk.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    assert server.sdk.batches.list(limit=1).data[0].id == batch.id
    wait_until(lambda: sql(server.url, "SELECT count(*) FROM batch_lines") == [(0,)])
    with pytest.raises(openai.ConflictError):
        server.sdk.batches.cancel(batch.id)


def test_chat_and_text_completions_run_behind_live_requests_too(server):
    chat = line("a", "/v1/chat/completions", messages=[{"role": "user", "content": "SAY yes"}], stream=True)
    batch = wait_for(server, start(server, [chat], "/v1/chat/completions"))
    body = results(server, batch.output_file_id)["a"]["response"]["body"]
    assert (body["choices"][0]["message"]["content"], batch.model) == ("yes", "capable")
    assert batch.usage.total_tokens == body["usage"]["total_tokens"]

    batch = wait_for(
        server, start(server, [line("a", "/v1/completions", prompt="Hi", max_tokens=1)], "/v1/completions")
    )
    assert results(server, batch.output_file_id)["a"]["response"]["body"]["object"] == "text_completion"


def test_embeddings_are_those_of_their_route(server):
    inputs = {"one": "Tide.", "two": ["Ebb.", "Flood."], "bad": ""}
    lines = [line(id, "/v1/embeddings", model=EMBEDDER, input=texts) for id, texts in inputs.items()]
    batch = wait_for(server, start(server, lines, "/v1/embeddings"))
    assert (counts(batch), batch.usage.input_tokens) == (("completed", 3, 2, 1), 13)
    [answered] = results(server, batch.output_file_id)["one"]["response"]["body"]["data"]
    [live] = server.sdk.embeddings.create(model=EMBEDDER, input="Tide.").data
    assert answered["embedding"] == pytest.approx(live.embedding, abs=1e-5)


def test_a_busy_model_is_waited_for_and_every_job_is_marked(server, monkeypatch):
    jobs = []

    def generate(job):
        jobs.append(job)
        if len(jobs) <= 6:
            raise overloaded()
        return server.engine.generate(job)

    monkeypatch.setattr(server.service.model("capable"), "generate", generate)
    batch = wait_for(server, start(server, [line("a", input="SAY a"), line("b", input="SAY b", store=False)]))
    assert said(server, batch) == {"a": "a", "b": "b"}
    assert [job.is_batch for job in jobs] == [True] * 8


def test_another_tenant_sees_nothing(server):
    batch = wait_for(server, start(server, [line("a", input="SAY a")]))
    stranger = server.sdk.with_options(api_key="other")
    assert stranger.batches.list().data == []
    for attempt in (
        lambda: stranger.batches.retrieve(batch.id),
        lambda: stranger.batches.cancel(batch.id),
        lambda: stranger.files.content(batch.output_file_id),
        lambda: stranger.batches.create(
            input_file_id=batch.input_file_id, endpoint="/v1/responses", completion_window="24h"
        ),
    ):
        with pytest.raises(openai.NotFoundError):
            attempt()


def test_a_file_with_a_malformed_line_fails_before_any_is_answered(server):
    lines = [line("a"), "", line("a"), line("b", "/v1/embeddings"), "{", "[]", '{"custom_id": 1}', '{"custom_id": "c"}']
    batch = wait_for(server, start(server, lines))
    assert (counts(batch), batch.output_file_id) == (("failed", 0, 0, 0), None)
    assert [(error.line, error.code, error.param) for error in batch.errors.data] == [
        (3, "duplicate_custom_id", "custom_id"),
        (4, "mismatched_url", "url"),
        (5, "invalid_json_line", None),
        (6, "invalid_json_line", None),
        (7, "invalid_value", "custom_id"),
        (8, "invalid_value", "body"),
    ]


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_ends_early_keeps_its_answers_and_lists_the_rest(server, ending):
    lines = [line("quick", input="SAY a"), line("stored", input=SLOW), line("unstored", input=SLOW, store=False)]
    batch = wait_for(server, start(server, lines), lambda batch: batch.request_counts.completed == 1)
    if ending == "cancelled":
        assert server.sdk.batches.cancel(batch.id).status == "cancelling"
    else:
        sql(server.url, f"UPDATE batches SET expires_at = 1 WHERE id = '{batch.id}'")
    batch = wait_for(server, batch)
    assert (counts(batch), said(server, batch)) == ((ending, 3, 1, 2), {"quick": "a"})
    errors = {id: one["error"]["code"] for id, one in results(server, batch.error_file_id).items()}
    assert errors == dict.fromkeys(["stored", "unstored"], f"batch_{ending}")
    wait_until(lambda: not server.service.replies.open_replies, timeout_s=3)


def test_however_often_its_owner_is_lost_each_line_is_answered_and_stored_once(server):
    conversation = server.sdk.conversations.create()
    texts = {f"line {n}": f"{n}." + "x" * 30 * n for n in range(12)}
    lines = [line(id, input=f"SAY {text}", store=len(text) % 4 > 0) for id, text in texts.items()]
    lines.append(line("turn", input="SAY " + "y" * 200, conversation=conversation.id))
    [(stored_before,)] = sql(server.url, "SELECT count(*) FROM responses")
    batch = wait_for(server, start(server, lines), lambda batch: batch.status != "validating")
    server.sdk.files.delete(batch.input_file_id)
    for done in (1, 3, 6, 9):
        wait_for(server, batch, lambda batch, done=done: batch.request_counts.completed >= done)
        lapse = f"SET epoch = epoch + 1, alive_until = {time.time() - 1} WHERE alive_until > 0"
        sql(server.url, f"UPDATE batches {lapse}", f"UPDATE runs {lapse}")
    batch = wait_for(server, batch)
    assert (counts(batch), said(server, batch)) == (("completed", 13, 13, 0), texts | {"turn": "y" * 200})
    stored = 1 + sum(len(text) % 4 > 0 for text in texts.values())
    assert sql(server.url, "SELECT count(*) FROM responses") == [(stored_before + stored,)]
    assert len(server.sdk.conversations.items.list(conversation.id).data) == 2


def test_a_server_that_stops_leaves_its_batch_to_the_next(tmp_path):
    texts = {"quick": "a", "stored": "b" * 500, "unstored": "c" * 500}
    lines = [line(id, input=f"SAY {text}", store=id != "unstored") for id, text in texts.items()]
    with scripted_server(tmp_path, runner=Reciter(pause_s=0.02)) as first:
        batch = wait_for(first, start(first, lines), lambda batch: batch.request_counts.completed == 1)
    with scripted_server(tmp_path, runner=Reciter()) as second:
        batch = wait_for(second, batch)
        assert said(second, batch) == texts
        [usage] = second.http.get("/usage").json()["data"]
    assert usage["output_tokens"] - batch.usage.output_tokens in range(400)  # Only the unstored line began again.


def read(content, block_bytes):
    reader = input_file.InputReader("/v1/responses", json.loads)
    blocks = [content[start : start + block_bytes] for start in range(0, len(content), block_bytes)]
    lines = [one for block in blocks for one in reader.feed(block)] + reader.finish()
    return [(one.number, one.custom_id, json.loads(one.body)) for one in lines], reader.problems


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", f"utf-{kind}") for kind in ("8", "16-le", "16-be"))]
)
def test_lines_are_read_alike_however_they_were_saved_and_wherever_blocks_end(end, mark, encoding):
    first = '{"custom_id": "é\u2028", "method": "post", "url": "/responses", "body": {"input": "🌊"}}'
    content = (f"{mark}{first}{end}{end}{mark}" + '{"custom_id": "b", "body": {}}').encode(encoding)
    for block_bytes in (1, 2, 3, 50, 1000):
        assert read(content, block_bytes) == ([(1, "é\u2028", {"input": "🌊"}), (3, "b", {})], [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\r\n", "no requests"),
        ("\ud83c".encode("utf-16", "surrogatepass") + b"\n\0", "UTF-8"),
        ('{"custom_id": "é", "body": {}}'.encode("cp1252"), "UTF-8"),
        ("\n".join(map(line, "abcd")).encode(), "may have 2 requests"),
    ],
)
def test_a_file_that_can_not_be_read_says_why_once(content, cause, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_LINES", 2)
    [problem] = read(content, 1000)[1]
    assert cause in problem["message"]


def test_batch_jobs_take_no_place_from_live_ones():
    admission = Admission(4)
    admitted = Counter()
    with ExitStack() as held:
        for is_batch in [True] * 5 + [False] * 5:
            with suppress(ApiError):
                held.enter_context(admission.admit(Job(prompt=[1], max_tokens=1, is_batch=is_batch)))
                admitted[is_batch] += 1
    assert admitted == {True: 2, False: 4}
