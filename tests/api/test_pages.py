"""The playground in headless Chromium, and the description of the API."""

import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support.scripted import scripted_server

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=alert(1)> it's **bold**"


def origin(server):
    return str(server.http.base_url.join("/"))


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("Needs Chromium.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser, api):
    page, urls = browser.new_page(), []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(origin(api))
    expect(page.locator("#model option")).to_have_text(["capable", "plain"])
    yield page
    page.close()
    assert [url for url in urls if not url.startswith((origin(api), "data:"))] == []


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_with_reasoning_and_a_tool(api, page):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    api.say(f"<think>I need the tool.</think>{call}")
    page.get_by_text("Example tool").click()
    ask(page, "Is it cold in Oslo?")
    expect(page.locator(".reasoning div")).to_have_text("I need the tool.")
    expect(page.locator(".call code")).to_have_text('{"city": "Oslo"}')
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    api.say(MARKUP)
    page.get_by_label("Result of weather").fill("Minus five")
    page.get_by_text("Answer").click()
    expect(page.locator(".message")).to_have_text(MARKUP)
    assert page.locator("#log img").count() == 0 and "Minus five" in api.prompt
    page.get_by_text("Explain prompt").click()
    expect(page.locator("#shown")).to_contain_text(api.prompt)


@pytest.mark.parametrize(("button", "runner"), [("As curl", ["sh", "-c"]), ("As Python", [sys.executable, "-c"])])
def test_a_copied_request_runs(api, page, button, runner):
    page.get_by_label("Message").fill(f'{MARKUP} "$HOME" \\n')
    page.get_by_text(button).click()
    done = subprocess.run([*runner, page.locator("#shown").inner_text()], capture_output=True, text=True, check=True)
    assert "Hello." in done.stdout and f'{MARKUP} "$HOME" \\n' in api.prompt


def test_an_image_is_sent_and_a_refused_message_is_kept(page, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    page.locator("#image").set_input_files(tmp_path / "a.png")
    expect(page.get_by_text("Remove image")).to_be_visible()
    ask(page, "What is this?")
    expect(page.locator(".error")).to_contain_text("image")
    expect(page.get_by_label("Message")).to_have_value("What is this?")


def test_a_server_with_keys_asks_for_one(browser, tmp_path):
    with scripted_server(tmp_path, keys=["open-sesame"]) as locked, browser.new_page() as page:
        page.goto(origin(locked))
        page.get_by_label("API key").fill("open-sesame")
        ask(page, "Hi")
        expect(page.locator(".message")).to_have_text("Hello.")


def test_the_description_has_every_body_and_no_loose_reference(api):
    assert "/openapi.json" in httpx.get(f"{origin(api)}docs").text
    description = httpx.get(f"{origin(api)}openapi.json").json()
    schemas = description["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(description))) <= schemas.keys()
    assert {"input", "tools", "temperature"} <= schemas["ResponsesBody"]["properties"].keys()
    bodiless = [
        path for path, one in description["paths"].items() if "requestBody" not in one.get("post", {"requestBody": 0})
    ]
    assert bodiless == ["/v1/responses/{id}/cancel"]
