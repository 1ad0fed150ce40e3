"""A reply's Markdown as HTML that is safe to show. HTML in the text stays text, and nothing in it is fetched."""

import json
import signal
import sys
from collections.abc import Sequence

import pygments
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

MAX_RENDER_S = 5
LINK_SCHEMES = ("http://", "https://", "mailto:")  # Others can start programs on the reader's machine.
LINK_ATTRIBUTES = 'target="_blank" rel="noopener noreferrer"'


class SafeHtml(RendererHTML):
    """Each method renders the tokens of its name."""

    def link_open(self, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType) -> str:
        return f"<a{self.renderAttrs(tokens[index])} {LINK_ATTRIBUTES}>"

    def image(self, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType) -> str:
        """A link, since fetching an image would tell its host whatever the model put into the URL."""
        url = escapeHtml(str(tokens[index].attrs["src"]))
        return f'<a href="{url}" {LINK_ATTRIBUTES}>{escapeHtml(tokens[index].content) or url}</a>'

    def th_open(self, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType) -> str:
        """A cell's alignment is a class, since the page's policy forbids style attributes."""
        side = str(tokens[index].attrs.get("style", "")).removeprefix("text-align:")
        return f'<{tokens[index].tag} class="{side or "left"}">'

    td_open = th_open


class SafeMarkdown(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True, "highlight": _highlight}, renderer_cls=SafeHtml)
        self.disable("reference")  # Each use repeats the URL, so a short text could become gigabytes.

    def validateLink(self, url: str) -> bool:
        """A link that fails this stays text."""
        return url.lower().startswith(LINK_SCHEMES)


def _highlight(code: str, language: str, _attributes: str) -> str:
    """Empty for a language that isn't known. Its code is then only escaped."""
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return ""
    return str(pygments.highlight(code, lexer, HtmlFormatter(nowrap=True)))


def serve() -> None:
    """Answers each line of stdin with one of stdout. Both are JSON strings."""
    parser = SafeMarkdown()
    for line in sys.stdin:
        signal.alarm(MAX_RENDER_S)  # It ends the process.
        html = parser.render(json.loads(line))
        signal.alarm(0)
        print(json.dumps(html), flush=True)
