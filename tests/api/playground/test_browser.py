"""The playground and the API's page, in Chromium."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from random import Random

import pytest
from PIL import Image
from playwright.sync_api import expect

from raysponse.service.models.served_model import ServedModel
from raysponse.service.models.status import ASLEEP, READY, ModelStatus
from support.browser import CHROMIUM, chromium, watched_page
from support.checkpoints import MARKERS, MEDIA, SENSING, byte_tokenizer, write_checkpoint
from support.encoders import EMBEDDER
from support.media_files import saved, square
from support.runner import Turns
from support.scripted import scripted_server

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
MARKUP = "<img src=x onerror=alert(1)> it's"
LONG = "Once upon a time" + " and so on" * 300

expect.set_options(timeout=20_000)  # Other tests may have both cores.


def origin(server):
    return str(server.http.base_url.join("/"))


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("Needs Chromium.")
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, api):
    with watched_page(browser, origin(api)) as page:
        page.goto(origin(api))
        expect(page.locator("#model option")).to_have_text(["capable", "plain"])  # No embedder and no reranker.
        yield page


def add_seer(server, folder, monkeypatch):
    """A model that takes images. It returns the jobs that it gets."""
    jobs = []

    def generate(job):
        jobs.append(job)
        return server.engine.generate(replace(job, prompt=[1], media=()))

    source = write_checkpoint(
        folder / "seer", SENSING, tokenizer=byte_tokenizer(markers=MARKERS + MEDIA), vision_config={}
    )
    monkeypatch.setitem(server.service.models, "seer", ServedModel("seer", source, generate))
    return jobs


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def chat(page, text):
    """Asks, and waits for the end of the reply."""
    count = page.locator(".speed").count()
    ask(page, text)
    expect(page.locator(".speed")).to_have_count(count + 1)


def attach(page, name, data, mime):
    page.locator("#files").set_input_files({"name": name, "mimeType": mime, "buffer": data})


def test_chats_and_their_settings_survive_a_reload_and_back(api, page):
    api.say(f"{MARKUP} **bold**\n```python\nimport this\n```")
    page.get_by_label("Model").select_option("plain")
    page.get_by_label("Instructions").fill("Be brief.")
    page.get_by_label("More fields").fill('{"colour": "red"}')
    page.get_by_label("Message").fill("First")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    press(page, "New chat")
    expect(page.locator("article")).to_have_count(0)
    page.get_by_label("Instructions").fill("Be kind.")
    chat(page, "Second")
    expect(page.locator("#chats a")).to_have_text(["Second", "First"])

    page.go_back()
    page.reload()
    expect(page.locator(".bubble")).to_have_text("First")
    expect(page.locator(".message p")).to_have_text(f"{MARKUP} bold")
    expect(page.locator(".message pre .kn")).to_have_text("import")
    expect(page.locator(".ignored")).to_have_text("Ignored by the server: colour")
    expect(page.get_by_label("Instructions")).to_have_value("Be brief.")
    expect(page.get_by_label("Model")).to_have_value("plain")

    page.on("dialog", lambda question: question.accept())
    press(page, "Delete First")
    expect(page.locator("#chats a")).to_have_text(["Second"])
    expect(page.locator("article")).to_have_count(0)


def test_stopped_and_broken_replies_are_marked_and_the_model_knows_them(api, page):
    api.say(LONG, pause_s=0.02)
    ask(page, "Tell a story")
    expect(page.locator(".message")).to_contain_text("Once upon a time")
    press(page, "Stop")
    expect(page.locator(".ending")).to_contain_text("stopped")
    shown = page.locator(".message").inner_text().strip()

    def cut(route):
        route.fulfill(body=route.fetch().text().partition("event: response.output_text.done")[0])

    api.say("Half of it")
    page.route("**/v1/responses", cut, times=1)
    chat(page, "Another")
    expect(page.locator(".ending")).to_contain_text(["stopped", "connection broke"])
    chat(page, "What did you say?")
    assert shown in api.prompt and "assistant\nHalf of it<|im_end|>" in api.prompt


def test_a_call_that_is_answered_while_the_network_is_down_can_be_sent_again(api, page):
    api.say(f"<think>I need the tool.</think>{CALL}")
    page.get_by_label("Tools").fill('{"type": "function", "name": "mine"}')
    press(page, "Example tool")
    assert [tool["name"] for tool in json.loads(page.get_by_label("Tools").input_value())] == ["mine", "weather"]
    chat(page, "Is it cold in Oslo?")
    expect(page.locator(".reasoning div")).to_have_text("I need the tool.")
    expect(page.locator(".call code")).to_have_text('{"city": "Oslo"}')

    page.context.set_offline(True)
    page.get_by_label("Result of weather").fill("Minus five")
    press(page, "Answer")
    expect(page.locator(".reply .error")).to_contain_text("The server can't be reached.")
    expect(page.locator(".outcome")).to_contain_text("Not delivered")

    page.context.set_offline(False)
    api.say("It is.")
    press(page, "Retry")
    expect(page.locator(".message")).to_have_text("It is.")
    expect(page.locator(".outcome")).to_have_text("→ Minus five")
    assert "Minus five" in api.prompt and "I need the tool." in api.prompt
    press(page, "Explain prompt")
    expect(page.locator("#shown")).to_have_text(api.prompt)


def test_a_chat_goes_on_after_an_image_and_after_a_refusal(api, page, tmp_path, monkeypatch):
    jobs = add_seer(api, tmp_path, monkeypatch)
    attach(page, "red.png", square(), "image/png")
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 8)
    ask(page, "What is this?")
    expect(page.get_by_role("alert")).to_contain_text("capable takes no images. Remove red.png")
    page.get_by_label("Model").select_option("plain")  # Any choice loads the list again.
    page.get_by_label("Model").select_option("seer")
    chat(page, "What is this?")
    assert [medium.data for medium in jobs[-1].media] == [square()]

    page.get_by_label("Model").select_option("plain")
    chat(page, "word " * 1000)
    expect(page.locator(".reply .error")).to_contain_text("longer than the model can read")
    chat(page, "And now?")
    expect(page.locator(".ignored").last).to_have_text("This model got only the name of red.png.")
    assert "[image red.png" in api.prompt and "And now?" in api.prompt and "word word" not in api.prompt
    press(page, "Edit")
    expect(page.get_by_label("Message")).to_have_value("And now?")
    expect(page.locator(".bubble")).to_have_count(2)


def test_with_keys_both_snippets_run_with_a_photo_and_show_a_call(browser, tmp_path, monkeypatch):
    photo = saved(Image.frombytes("RGB", (300, 300), Random(0).randbytes(270_000)))  # Too long for an argument.
    text = f'{MARKUP} "$HOME" \\n\nEND\n😀'
    with scripted_server(tmp_path, keys=["open-sesame"]) as locked, watched_page(browser, origin(locked)) as page:
        jobs = add_seer(locked, tmp_path, monkeypatch)
        locked.say(CALL)
        page.goto(origin(locked))
        page.get_by_label("API key").fill("open-sesame")
        press(page, "Use key")
        page.get_by_label("Model").select_option("seer")
        press(page, "Example tool")
        page.get_by_label("More fields").fill('{"top_k": 5, "parallel_tool_calls": false}')
        page.get_by_label("Message").fill(text)
        attach(page, "photo.png", photo, "image/png")
        expect(page.locator("#attachments img")).to_be_visible()

        for name, runner, shown in [
            ("As curl", "sh", "Oslo"),
            ("As Python", sys.executable, 'weather({"city": "Oslo"})'),
        ]:
            press(page, name)
            expect(page.locator("#shown")).to_contain_text("Set the environment variable OPENAI_API_KEY")
            with page.expect_download() as download:
                press(page, "Download")
            program = download.value.path()
            press(page, "Close")
            environment = os.environ | {"OPENAI_API_KEY": "open-sesame"}
            assert shown in subprocess.check_output([runner, program], env=environment, text=True)
            assert "open-sesame" not in program.read_text()
            job = jobs.pop()
            assert job.media[0].data == photo and text in locked.runner.tokenizer.decode(job.prompt)


def test_a_sleeping_model_shows_its_start(api, page, monkeypatch):
    model = api.service.models["plain"]
    monkeypatch.setattr(model, "status", ASLEEP)
    page.get_by_label("Model").select_option("plain")
    expect(page.get_by_role("status")).to_contain_text("This model is asleep.")
    model.status = ModelStatus("starting", "fetching its files", 0.25)
    press(page, "Wake it now")
    expect(page.get_by_role("status")).to_contain_text("Starting the model: fetching its files, 25%.")
    expect(page.get_by_role("progressbar")).to_have_js_property("value", 0.25)
    model.status = READY
    expect(page.get_by_role("status")).to_be_hidden()


def test_the_apis_page_needs_no_other_host_and_its_first_example_gets_a_200(api, page):
    page.get_by_role("link", name="API reference").click()
    page.locator(".opblock-summary-control").first.click()
    press(page, "Execute")
    expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    expect(page.locator(".live-responses-table")).to_contain_text('"Hello."')


def test_a_document_is_searched_and_cited_and_leaves_the_server_with_its_chat(browser, tmp_path):
    passage = "The harbour gate opens with the code 4817."
    search = '<tool_call>\n{"name": "file_search", "arguments": {"query": "gate code"}}\n</tool_call>'
    with scripted_server(tmp_path, runner=Turns()) as server, watched_page(browser, origin(server)) as page:
        server.sdk.embeddings.create(model=EMBEDDER, input="Hi")  # Loading it may outlast the page's timeouts.
        server.say(search, "😀 **The code is 4817.** Goodbye!")
        page.goto(origin(server))
        expect(page.locator("#model option")).to_have_count(2)
        attach(page, "harbour.txt", passage.encode(), "text/plain")
        expect(page.locator("#documents")).to_contain_text("Searched in this chat")
        chat(page, "How do I open the gate?")
        page.reload()
        expect(page.locator(".step")).to_have_text("Searched the documents for “gate code”")
        expect(page.locator(".message p")).to_have_text("😀 The code is 4817.1 Goodbye!")
        page.locator(".sources").get_by_text("harbour.txt").click()
        expect(page.locator(".sources blockquote")).to_have_text(passage)

        page.on("dialog", lambda question: question.accept())
        press(page, "Delete How do I open the gate?")
        expect(page.locator("#chats a")).to_have_count(0)
        assert [*server.sdk.files.list(), *server.sdk.vector_stores.list()] == []
