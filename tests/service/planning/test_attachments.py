"""Media through the API, up to the job that a replica gets."""

import base64
import sqlite3
import threading
from contextlib import aclosing, closing
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from raysponse.core.errors import ReplicaLost
from raysponse.core.job import Accepted, Chunk
from raysponse.media.limits import MediaLimits
from raysponse.service.models.served_model import ServedModel
from raysponse.service.planning.attachments import Attachments
from support.checkpoints import MARKERS, MEDIA, SENSING, byte_tokenizer, write_checkpoint
from support.documents import SCAN, pdf, presentation, upload, workbook
from support.media_files import data_url, film, square, tone
from support.scripted import scripted_server

RED, BLUE, SEEN = square("red"), square("blue"), "<see><image></see>"
TOKENIZER, EXPANSION = byte_tokenizer(markers=MARKERS + MEDIA), 100
ALL_ROLES = SENSING.replace("m.role != 'user' %}", "p.type == 'video' %}<video>")  # And videos too.


class Replica:
    """The scripted engine has no encoder, so this reports the length that one would give, and can die once."""

    def __init__(self, engine):
        self.engine, self.jobs, self.dies = engine, [], False

    async def generate(self, job):
        self.jobs.append(job)
        yield Accepted(prompt_tokens=len(job.prompt) + EXPANSION * len(job.media))
        async with aclosing(self.engine.generate(replace(job, prompt=[1], media=()))) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, Accepted):
                    continue
                if self.dies and isinstance(chunk, Chunk) and chunk.pieces:
                    self.dies = False
                    yield Chunk(chunk.pieces[:1])
                    raise ReplicaLost
                yield chunk

    @property
    def prompt(self):
        return TOKENIZER.decode(self.jobs[-1].prompt, skip_special_tokens=False)

    @property
    def media(self):
        job = self.jobs[-1]
        return [(one.kind, one.data, TOKENIZER.id_to_token(job.prompt[one.position])) for one in job.media]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    with scripted_server(folder) as running:
        running.replica, running.folder = Replica(running.engine), folder
        for name, template, towers in [
            ("seer", SENSING, {"vision_config": {}}),
            ("omni", ALL_ROLES, {"vision_config": {}, "audio_config": {}}),
        ]:
            checkpoint = write_checkpoint(folder / name, template, tokenizer=TOKENIZER, **towers)
            running.service.models[name] = ServedModel(name, checkpoint, running.replica.generate, max_media=4)
        yield running


@pytest.fixture
def limit(server, monkeypatch):
    return lambda **limits: monkeypatch.setattr(
        server.service.loader, "attachments", Attachments(MediaLimits(**limits), server.service.files)
    )


def image(data=RED):
    return {"type": "input_image", "image_url": data if isinstance(data, str) else data_url(data)}


def user(*parts):
    parts = [{"type": "input_text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": parts}


def ask(server, *parts, model="seer", **fields):
    return server.sdk.responses.create(model=model, input=[user(*parts)], **fields)


def refusal(server, *parts, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(server, *parts, **fields)
    return caught.value.param, caught.value.code, caught.value.body["message"].partition("refused. ")[2]


def turns(*pairs):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in pairs) + "<|im_start|>assistant"


def test_an_image_is_one_token_and_a_typed_placeholder_is_text(server):
    response = ask(server, "Is", image(), "an <image>?")
    job = server.replica.jobs[-1]
    assert server.replica.prompt == turns(("user", f"Is{SEEN}an <image>?"))
    assert server.replica.media == [("image", RED, "<image>")]
    assert job.prompt.count(TOKENIZER.token_to_id("<image>")) == 1
    assert (response.usage.input_tokens, job.media[0].param) == (len(job.prompt) + EXPANSION, "input[0].content[1]")


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
def test_every_spelling(server, kind):
    data = {"image": RED, "audio": tone(), "video": film()}[kind]
    bare = base64.urlsafe_b64encode(data).decode().rstrip("=")
    for part in [
        {"type": f"input_{kind}", f"{kind}_url": data_url(data)},
        {"type": f"input_{kind}", f"input_{kind}": {"data": bare, "format": "any"}},
        {"type": f"{kind}_url", f"{kind}_url": {"url": data_url(data)}},
        {"type": kind, kind: bare},
        {"type": "file", "file": {"file_data": data_url(data, f"{kind}/any")}},
    ]:
        server.sdk.responses.create(model="omni", input=[part])
        server.sdk.chat.completions.create(model="omni", messages=[user(part)])
        assert server.replica.media == [(kind, data, f"<{kind}>")]
        assert [job.media[0].param for job in server.replica.jobs[-2:]] == ["input[0]", "messages[0].content[0]"]


def test_a_video_takes_what_the_model_has(server):
    part = {"type": "input_video", "video_url": data_url(data := film(sound="aac"))}
    ask(server, part)
    assert server.replica.media == [("video", data, "<image>")]
    ask(server, part, model="omni")
    assert server.replica.media == [("video", data, "<video>"), ("audio", data, "<audio>")]


@pytest.mark.parametrize(
    ("model", "end"),
    [("omni", [("tool", SEEN), ("tool", SEEN)]), ("seer", [("tool", "[image]")] * 2 + [("user", SEEN * 2)])],
)
def test_media_in_results_are_seen_in_the_order_of_the_calls(server, model, end):
    calls = [{"type": "function_call", "call_id": id, "name": "look", "arguments": "{}"} for id in "ab"]
    results = [
        {"type": "function_call_output", "call_id": id, "output": [image(data)]}
        for id, data in (("b", BLUE), ("a", RED))
    ]
    server.sdk.responses.create(model=model, input=[user("Look"), *calls, *results])
    assert server.replica.prompt.endswith(turns(*end))
    assert [data for _, data, _ in server.replica.media] == [RED, BLUE]


def test_a_system_message_hands_its_image_to_the_user(server):
    server.sdk.responses.create(model="seer", input=[user("Logo: ", image()) | {"role": "system"}, user("Hi")])
    assert server.replica.prompt == turns(("system", "Logo: [image]"), ("user", SEEN), ("user", "Hi"))


def test_a_text_file_is_text_for_any_model(server):
    part = {"type": "input_file", "filename": "a.txt", "file_data": data_url("Café".encode(), "text/plain")}
    ask(server, part, "Read it.", model="plain")
    assert server.prompt == turns(("user", "[file a.txt]\nCafé\nRead it."))


@pytest.mark.parametrize(
    ("model", "part", "code", "reason"),
    [
        ("plain", image(), "unsupported_value", "This model takes only text."),
        ("seer", {"type": "audio", "audio": ""}, "unsupported_value", "This model takes only text, image, video."),
        ("seer", image(b"hello"), "invalid_value", "It is not a whole image"),
        ("seer", image(RED[:-30]), "invalid_value", "It is not a whole image"),
        ("seer", image("photos/a.png"), "invalid_value", "File paths are never read"),
        ("seer", image("file:///a.png"), "invalid_value", "File paths are never read"),
        ("seer", {"type": "input_file", "file_data": data_url(b"%PDF-1.4", "a/b")}, "invalid_value", "is damaged"),
        ("omni", {"type": "audio", "audio": data_url(film())}, "invalid_value", "It holds no sound."),
        ("omni", {"type": "video", "video": data_url(tone())}, "invalid_value", "It has no video stream"),
        ("omni", image(square(side=41)[:60]), "limit_exceeded", "41 by 41 pixels"),
        ("omni", {"type": "video", "video": data_url(film(side=48, frames=2))}, "limit_exceeded", "48 by 48 pixels"),
        ("omni", {"type": "video", "video": data_url(film(side=800, frames=1))}, "invalid_value", "1600 pixels"),
        ("omni", {"type": "audio", "audio": data_url(tone(seconds=4))}, "limit_exceeded", "limit of 3 seconds"),
    ],
)
def test_a_refusal_names_the_part(server, limit, model, part, code, reason):
    limit(max_pixels=1600, max_seconds=3)
    *named, message = refusal(server, "See", part, model=model)
    assert named == ["input[0].content[1]", code] and reason in message


def test_an_uploaded_file_is_read_as_its_bytes_would_be(server):
    photo, note = upload(server.sdk, "red.png", RED), upload(server.sdk, "a.txt", "A\r\nB".encode("utf-16"))
    parts = [{"type": "input_image", "file_id": photo}, {"type": "input_file", "file_id": note}]
    first = ask(server, *parts)
    assert server.replica.prompt == turns(("user", f"{SEEN}[file a.txt]\nA\nB"))
    server.sdk.files.delete(photo)
    ask(server, "Again.", previous_response_id=first.id)
    assert server.replica.media == [("image", RED, "<image>")]
    for id in (photo, "file-of-another-provider"):
        with pytest.raises(openai.NotFoundError) as caught:
            ask(server, "See", {"type": "input_image", "file_id": id})
        assert caught.value.param == "input[0].content[1]"


def test_a_pdf_is_its_text_and_for_a_model_that_sees_its_pictures(server):
    part = {"type": "input_file", "filename": "a.pdf", "file_data": data_url(pdf("Hi.", SCAN), "application/pdf")}
    ask(server, part)
    pages = "[file a.pdf]\n[page 1]\nHi.\n\n[page 2, {}]"
    assert server.replica.prompt == turns(("user", pages.format("shown as an image") + 2 * SEEN))
    ask(server, part, model="plain")
    assert server.prompt == turns(("user", pages.format("which has no text that can be read")))


def test_slides_and_sheets_are_text(server):
    rows = [["Port", "Tide"], ["Kelvara", 4.5]]
    documents = (presentation("Tides", rows, notes="Go slowly."), workbook("May", rows))
    ask(server, *({"type": "input_file", "file_data": data_url(data, "a/b")} for data in documents), model="plain")
    table = "Port | Tide\nKelvara | 4.5"
    assert server.prompt == turns(("user", f"[slide 1]\nTides\n{table}\nGo slowly.\n[sheet May]\n{table}"))


def test_the_count_is_limited_in_a_request_and_in_a_chain(server, limit):
    limit(max_count=4)
    assert refusal(server, *[image()] * 5)[:2] == ("input[0].content[4]", "limit_exceeded")
    assert refusal(server, image(), previous_response_id=ask(server, *[image()] * 4).id)[1] == "limit_exceeded"


def test_a_chain_sees_its_media_and_stores_them_once(server):
    last = first = ask(server, image(green := square("green")))
    for _ in range(2):
        last = ask(server, "And?", previous_response_id=last.id)
    assert server.replica.media == [("image", green, "<image>")]
    listed = server.http.get(f"/responses/{first.id}/input_items").json()["data"]
    assert listed[0]["content"] == [image(green) | {"detail": "auto"}]
    with closing(sqlite3.connect(server.folder / "store.db")) as store:
        assert "".join(store.iterdump()).count(data_url(green)) == 1
    assert refusal(server, "And?", model="plain", previous_response_id=last.id)[1] == "unsupported_value"


def test_a_conversation_checks_and_keeps_media(server):
    with pytest.raises(openai.BadRequestError, match=r"items\[0\].content\[0\]"):
        server.sdk.conversations.create(items=[user(image(b"hello"))])
    ask(server, image(BLUE), conversation=server.sdk.conversations.create(items=[user(image())]).id)
    assert [data for _, data, _ in server.replica.media] == [RED, BLUE]


def test_truncation_reckons_with_media(server):
    pictures = [square(side=side) for side in range(1, 7)]
    server.sdk.responses.create(model="seer", input=[user(image(one)) for one in pictures], truncation="auto")
    assert [data for _, data, _ in server.replica.media] == pictures[-2:]


def test_compaction_keeps_only_the_media_that_await_an_answer(server):
    history = [user(image()), {"role": "assistant", "content": "Red."}, user(image(BLUE))]
    compacted = server.create("/responses/compact", model="seer", input=history)["output"]
    for items in (compacted, [*history, compacted[-1]]):
        server.sdk.responses.create(model="seer", input=items)
        assert server.replica.media == [("image", BLUE, "<image>")]
        assert server.replica.prompt.count("[image]") == 1


def test_failover_sends_the_media_again_and_keeps_the_usage(server):
    server.replica.dies = True
    response = ask(server, image())
    before, after = server.replica.jobs[-2:]
    assert (response.output_text, after.media, len(after.resumed)) == ("Hello.", before.media, 1)
    assert response.usage.input_tokens == len(after.prompt) + EXPANSION


def test_a_large_file_is_not_mistaken_for_long_text(server):
    assert ask(server, image(RED + bytes(1 << 20))).status == "completed"


def test_a_replica_counts_the_tokens_of_media_ahead(server):
    counted = server.sdk.responses.input_tokens.count(model="seer", input=[user(image())])
    assert counted.input_tokens == ask(server, image()).usage.input_tokens > EXPANSION
    reply = server.http.post("/tokenize", json={"model": "seer", "messages": [user(image())]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages[0].content[0]")


def test_the_catalog_says_which_models_see(server):
    catalog = {one["slug"]: one["input_modalities"] for one in server.http.get("/models").json()["models"]}
    assert (catalog["plain"], catalog["seer"]) == (["text"], ["text", "image"])


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/slow":
            self.server.ended.wait(30)
            return
        target = self.path.partition("?")[2]
        self.send_response(302 if target else 200)
        self.send_header(*(("Location", target) if target else ("Content-Type", "image/png")))
        self.end_headers()
        self.wfile.write(RED + bytes(4096 * (self.path == "/large")))

    def log_message(self, *_):
        pass


@pytest.fixture
def sites():
    both = [ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for site in both:
        site.asked, site.ended, site.host = [], threading.Event(), f"127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
    yield both
    for site in both:
        site.ended.set()
        site.shutdown()
        site.server_close()


def test_a_listed_host_is_asked_once(server, limit, sites):
    limit(hosts=(sites[0].host,))
    first = ask(server, *[image(f"http://{sites[0].host}/moved?/red")] * 2)
    ask(server, "And?", previous_response_id=first.id)
    assert (server.replica.media, sites[0].asked) == ([("image", RED, "<image>")] * 2, ["/moved?/red", "/red"])


def test_other_hosts_and_large_or_slow_files_are_refused(server, limit, sites):
    listed, other = sites
    assert "doesn't list" in refusal(server, image(f"http://{other.host}/red"))[2]
    limit(hosts=(listed.host,), fetch_mib=0.002)
    for url in (f"http://{listed.host}@{other.host}/red", f"http://{listed.host}/moved?http://{other.host}/red"):
        assert "doesn't list" in refusal(server, image(url))[2]
    assert refusal(server, image(f"http://{listed.host}/large"))[1] == "limit_exceeded"
    limit(hosts=(listed.host,), fetch_s=0.05)
    assert "didn't arrive" in refusal(server, image(f"http://{listed.host}/slow"))[2]
    assert other.asked == []
