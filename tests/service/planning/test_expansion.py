"""Small requests that stand for a great deal are refused before it is loaded or tokenized."""

import tracemalloc

import pytest

from raysponse.prompt.tokenizer import PromptTokenizer
from raysponse.service.state import persistence
from support.wire import TIDE, refusal

MEGABYTE = "The tide turns at noon. " * 43_690


@pytest.fixture
def tokenized(api, monkeypatch):
    """The lengths of the texts that the model's tokenizer is given."""
    lengths = []
    encode = PromptTokenizer.encode
    monkeypatch.setattr(
        PromptTokenizer,
        "encode",
        lambda self, text, *rest, **named: lengths.append(len(text)) or encode(self, text, *rest, **named),
    )
    return lengths


def test_references_count_as_what_they_stand_for(api):
    conversation = api.sdk.conversations.create(items=[{"role": "user", "content": MEGABYTE}]).id
    (item,) = api.sdk.conversations.items.list(conversation).data
    references = [{"type": "item_reference", "id": item.id}] * 600
    tracemalloc.start()
    replies = [api.post(input=references), api.http.post("/conversations", json={"items": references})]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(*refusal(reply), reply.json()["error"]["code"]) for reply in replies] == [
        (400, "input", "limit_exceeded")
    ] * 2
    assert peak < 20 << 20


@pytest.mark.parametrize(
    "fields",
    [
        {"system_prompt": MEGABYTE * 3},
        {"prefill_assistant": MEGABYTE * 3},
        {"tools": [TIDE | {"description": MEGABYTE * 3}]},
        {"instructions": MEGABYTE * 3, "truncation": "auto"},
        {"text": {"format": {"type": "json_schema", "schema": {"description": MEGABYTE[:900_000]}}}},
        {"input": [{"role": "user", "content": "Hi"}, {"type": "reasoning", "content": MEGABYTE * 3}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_text_far_past_the_context_is_not_tokenized(api, tokenized, fields):
    error = api.post(**fields).json()["error"]
    assert (error["code"], error["message"][:51]) == (
        "context_length_exceeded",
        "This model's maximum context length is 4096 tokens.",
    )
    assert max(tokenized) < 70_000


def test_a_long_stored_history_is_refused_or_truncated_without_tokenizing_it(api, tokenized):
    items = [{"role": role, "content": MEGABYTE} for role in ("user", "assistant") * 5]
    conversation = api.sdk.conversations.create(items=items).id
    assert api.post(conversation=conversation).json()["error"]["code"] == "context_length_exceeded"
    api.create(conversation=conversation, input="Last.", truncation="auto")
    assert api.prompt == "<|im_start|>user\nLast.<|im_end|>\n<|im_start|>assistant\n"
    assert max(tokenized) < 70_000


def test_a_history_past_its_limit_is_not_loaded(api, monkeypatch):
    conversation = api.sdk.conversations.create(items=[{"role": "user", "content": "x" * 900}]).id
    in_conversation = api.create(conversation=conversation)["id"]
    chain = api.create(input="x" * 500, previous_response_id=api.create(input="x" * 500)["id"])["id"]
    monkeypatch.setattr(persistence, "MAX_HISTORY_BYTES", 1000)
    assert refusal(api.post(conversation=conversation)) == (400, "conversation")
    for id in (in_conversation, chain):
        assert refusal(api.post(previous_response_id=id)) == (400, "previous_response_id")
