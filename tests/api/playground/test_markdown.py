"""The server's part of the playground: Markdown, and the page's files."""

import signal

import psutil
import pytest

LINK = 'target="_blank" rel="noopener noreferrer"'


def render(api, text):
    return api.http.post(api.http.base_url.join("/playground/markdown"), json={"text": text})


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**a** <img src=x onerror=b()>", "<p><strong>a</strong> &lt;img src=x onerror=b()&gt;</p>\n"),
        ("<script>a()</script>", "<p>&lt;script&gt;a()&lt;/script&gt;</p>\n"),
        ("[a](javascript:b())", "<p>[a](javascript:b())</p>\n"),
        ("[a](ssh://b.test) ![c](/v1/files)", "<p>[a](ssh://b.test) ![c](/v1/files)</p>\n"),
        ("[a]\n\n[a]: https://b.test", "<p>[a]</p>\n<p>[a]: https://b.test</p>\n"),
        ("[a](https://b.test)", f'<p><a href="https://b.test" {LINK}>a</a></p>\n'),
        ("![<a>](https://b.test/?c)", f'<p><a href="https://b.test/?c" {LINK}>&lt;a&gt;</a></p>\n'),
        ("|a|\n|-:|", '<table>\n<thead>\n<tr>\n<th class="right">a</th>\n</tr>\n</thead>\n</table>\n'),
        ("```py\npass\n```", '<pre><code class="language-py"><span class="k">pass</span>\n</code></pre>\n'),
        ('```"><b\n<i>', '<pre><code class="language-&quot;&gt;&lt;b">&lt;i&gt;</code></pre>\n'),
        ("é😀", "<p>é😀</p>\n"),
    ],
)
def test_markdown_becomes_html_that_runs_and_fetches_nothing(api, text, html):
    assert render(api, text).json() == {"html": html}


def test_a_text_that_is_too_long_is_refused(api):
    assert render(api, "a" * 200_001).json()["error"]["param"] == "text"


def test_rendering_goes_on_after_its_process_has_run_out_of_time(api):
    render(api, "a")
    (child,) = [child for child in psutil.Process().children() if "playground.markdown" in " ".join(child.cmdline())]
    child.send_signal(signal.SIGALRM)
    child.wait()
    assert render(api, "b").json() == {"html": "<p>b</p>\n"}


def test_only_the_pages_files_are_served_and_a_current_copy_is_not_sent_again(api):
    def get(path, **headers):
        return api.http.get(api.http.base_url.join(path), headers=headers)

    assert "script-src 'self';" in get("/").headers["content-security-policy"]
    assert get("/").headers["x-dns-prefetch-control"] == "off"
    assert get("/static/main.js", **{"if-none-match": get("/static/main.js").headers["etag"]}).status_code == 304
    assert [get(f"/static/{name}").status_code for name in ("routes.py", "..%2Froutes.py", "%00")] == [404] * 3
