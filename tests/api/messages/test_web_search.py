"""Anthropic's web search tool, against a stand-in for SearXNG."""

import anthropic
import pytest

from support.search_engine import search_engine

SEARCH = {"type": "web_search_20250305", "name": "web_search", "blocked_domains": ["ads.example"]}
REQUEST = {"model": "capable", "max_tokens": 500, "messages": [{"role": "user", "content": "Tide?"}], "tools": [SEARCH]}
FOUND = [{"type": "web_search_result", "url": "https://port.example/", "title": "Tides", "encrypted_content": ""}]
FAILED = {"type": "web_search_tool_result_error", "error_code": "unavailable"}


@pytest.mark.parametrize(("status", "content"), [(200, FOUND), (403, FAILED)])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_search_is_shown_as_its_call_and_its_results(api, claude, is_streamed, status, content):
    api.say('<tool_call>\n{"name": "web_search", "arguments": {"query": "tide"}}\n</tool_call>')
    request = REQUEST | {"tool_choice": {"type": "tool", "name": "web_search"}}
    with search_engine(api, status, on_search=lambda: api.say("At noon.")):
        if is_streamed:
            with claude.messages.stream(**request) as stream:
                message = stream.get_final_message()
        else:
            message = claude.messages.create(**request)
    call, result, answer = message.content
    assert (call.type, call.name, call.input) == ("server_tool_use", "web_search", {"query": "tide"})
    assert result.to_dict() == {"type": "web_search_tool_result", "tool_use_id": call.id, "content": content}
    assert (answer.text, message.stop_reason) == ("At noon.", "end_turn")


def test_a_server_without_an_engine_says_what_it_needs(claude):
    with pytest.raises(anthropic.BadRequestError, match="searxng_url"):
        claude.messages.create(**REQUEST)
