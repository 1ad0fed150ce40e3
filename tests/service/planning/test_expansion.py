"""Small requests that stand for a great deal are refused before it is loaded or tokenized."""

import asyncio
import threading
import tracemalloc

import pytest

from raysponse.api.completions import choices
from raysponse.core.request.settings import Settings
from raysponse.core.request.turn import Turn
from raysponse.prompt.tokenizer import PromptTokenizer
from raysponse.service.planning.size import estimate_tokens
from raysponse.service.state import persistence
from store.databases import sql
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


@pytest.mark.parametrize("characters", [5000, 900_000])
def test_a_schema_that_alone_fills_the_context_is_named(api, characters):
    schema = {"description": MEGABYTE[:characters]}
    replies = [
        api.post(text={"format": {"type": "json_schema", "schema": schema}}),
        api.post("/chat/completions", messages=[{"role": "user", "content": "Hi"}], guided_json=schema),
        api.post(input=MEGABYTE[:characters], json_schema={"type": "object"}),
    ]
    assert list(map(refusal, replies)) == [(400, "text.format.schema"), (400, "guided_json"), (400, "input")]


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


def test_a_conversation_takes_and_gives_only_so_many_items(api, monkeypatch):
    note = {"role": "user", "content": "a"}
    conversation = api.sdk.conversations.create(items=[note] * 3).id
    path = f"/conversations/{conversation}/items"
    monkeypatch.setattr(persistence, "MAX_HISTORY_BYTES", 1000)
    assert refusal(api.http.post(path, json={"items": [note | {"content": "a" * 900}]})) == (400, "conversation")
    monkeypatch.setattr(persistence, "MAX_HISTORY_ITEMS", 4)
    assert [api.http.post(path, json={"items": [note]}).status_code for _ in range(2)] == [200, 400]
    api.create(conversation=conversation)
    assert refusal(api.post(conversation=conversation)) == (400, "conversation")


def test_a_tenant_loads_a_few_histories_at_a_time_and_decodes_them_off_the_loop(api, monkeypatch):
    async def counted(*arguments):
        loading.append(1)
        at_once.append(len(loading))
        await asyncio.sleep(0.02)
        loading.pop()
        return await history(*arguments)

    async def load_many():
        turn = Turn(None, [], Settings(), previous_response_id=id)
        await asyncio.gather(*(api.service.loader.item_store.history(turn) for _ in range(10)))

    id = api.create()["id"]
    loading = []
    at_once = []
    threads = set()
    history = persistence.responses.history
    monkeypatch.setattr(persistence.responses, "history", counted)
    monkeypatch.setattr(persistence, "from_stored", lambda _: threads.add(threading.current_thread().name[:7]))
    api.call(load_many())
    assert (max(at_once), threads) == (persistence.LOADS_PER_TENANT, {"planner"})


@pytest.mark.parametrize("is_compacted", [False, True])
def test_only_what_a_prompt_can_hold_of_a_history_is_copied(api, is_compacted):
    def stored_bytes(query):
        return sql(str(api.service.database.url), f"SELECT sum(length({query}")[0][0]

    fixed = [{"role": "system", "content": "Be brief."}, {"type": "additional_tools", "tools": [TIDE]}]
    talk = [{"role": role, "content": MEGABYTE[:1000]} for role in ("user", "assistant") * 200]
    if is_compacted:
        talk += api.create("/responses/compact", input=talk[:2])["output"]
    conversation = api.sdk.conversations.create(items=[*fixed, *talk]).id
    fields = {"truncation": "disabled" if is_compacted else "auto"}
    turn = api.create(conversation=conversation, **fields)["id"]
    api.say("x" * 200, pause_s=0.01)
    run = api.create(conversation=conversation, background=True, **fields)["id"]
    branch = api.create(previous_response_id=turn, background=True, **fields)["id"]
    assert stored_bytes(f"request)) FROM runs WHERE id = '{run}'") < 120_000
    assert stored_bytes(f"request)) FROM runs WHERE id = '{branch}'") < 5000
    assert stored_bytes(f"body)) FROM items WHERE owner_id = '{branch}'") < 90_000
    for id in (run, branch):
        api.sdk.responses.cancel(id)
    api.sdk.conversations.delete(conversation)
    prompt = api.create("/responses/explain", previous_response_id=branch, **fields)["prompt"]
    assert all(part in prompt for part in ("Be brief.", TIDE["description"], "Hello."))


def test_a_sample_depends_on_its_key_and_sparse_text_is_not_taken_for_short(api, monkeypatch):
    model = api.service.model(None)
    samples = []
    monkeypatch.setattr(model.prompter, "tokenize", lambda text, _: samples.append(text) or [0])
    estimates = [estimate_tokens(MEGABYTE, model, *key) for key in ([], [], [b""])]
    assert samples[0] == samples[1] != samples[2] and estimates == [len(MEGABYTE) // 16] * 3


def test_choices_count_their_grammars_together(api, monkeypatch):
    body = {"prompt": "Hi", "grammar": 'root ::= "Hello."'}
    api.http.post("/completions", json=body).raise_for_status()
    monkeypatch.setattr(choices, "MAX_CHOICES_BYTES", 2 * len(api.runner.job.constraints.grammar))
    assert api.http.post("/completions", json=body | {"n": 2}).status_code == 200
    assert refusal(api.http.post("/completions", json=body | {"n": 3})) == (400, "n")
