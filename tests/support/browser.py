"""Headless Chromium, which can reach only this machine's loopback address."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@contextmanager
def watched_page(browser, origin, **options):
    """A page with empty storage. It must ask nothing of other hosts, throw nothing, and keep to its policy."""
    urls, problems = [], []
    with browser.new_context(**options) as context:
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda failure: problems.append(failure.error.stack))
        context.on("console", lambda line: "Content Security Policy" in line.text and problems.append(line.text))
        yield context.new_page()
    assert [url for url in urls if not url.removeprefix("blob:").startswith((origin, "data:"))] == []
    assert problems == []
