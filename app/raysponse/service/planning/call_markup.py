"""What an engine must know of a family's calls, to keep stop strings from cutting one."""

import re
from collections.abc import Mapping, Sequence

from raysponse.core.job import CallMarkup
from raysponse.formats.spelling.syntax import CallSyntax


def call_markup(syntax: CallSyntax, names: Sequence[str], marker_tokens: Mapping[str, int], prefill: str) -> CallMarkup:
    """For a reply that may call the tools of these names."""
    any_name = f"(?:{'|'.join(map(re.escape, names))})"
    if syntax.channels and not syntax.section:  # A header names the tool, and the message's body is the call.
        openers: tuple[str, ...] = (syntax.channels.recipient,)
        closers = syntax.channels.ends
        unmarked = rf"{re.escape(syntax.channels.address)}{any_name}\b"
    else:
        openers = syntax.openers
        closers = _outer_closers(syntax) if syntax.is_marked else ()
        unmarked = _unmarked_start(syntax, any_name) if syntax.has_bare_calls or not syntax.is_marked else ""
    last_opener = max(map(prefill.rfind, openers), default=-1)
    last_closer = max(map(prefill.rfind, closers), default=-1)
    return CallMarkup(
        openers=openers,
        closers=closers,
        marker_tokens={marker: marker_tokens[marker] for marker in (*openers, *closers) if marker in marker_tokens},
        unmarked=unmarked,
        is_open=last_opener > last_closer or bool(unmarked and not openers and re.search(unmarked, prefill, re.DOTALL)),
    )


def _outer_closers(syntax: CallSyntax) -> tuple[str, ...]:
    """None of them if the calls run to the reply's end."""
    if not syntax.section:
        return syntax.closers[:1]
    return tuple(markers.close for markers in (syntax.section, syntax.variant) if markers and markers.close)


def _unmarked_start(syntax: CallSyntax, any_name: str) -> str:
    """An answer that starts as JSON or as Python, up to a tool's name. Without that, the parser sees no call."""
    prefix = rf"(?:{re.escape(syntax.outer.open)})?\s*+(?:```\w*\s*)?"
    return rf'\A\s*+{prefix}(?:[\[{{].*"{any_name}"|\[?\s*+{any_name}\s*\()'
