import pytest

from raysponse.store.encryption import Cipher
from support.wire import final_of, outline

REPLY, INLINE = "<think>Hm.</think>Yes.", "<think>\nHm.\n</think>\n\nYes."


@pytest.mark.parametrize(
    ("name", "items"),
    [
        ("auto", [("reasoning", "Hm."), ("message", "Yes.")]),
        ("hidden", [("message", "Yes.")]),
        ("none", [("message", INLINE)]),
        ("deepseek-legacy", [("reasoning", "Hm."), ("message", INLINE)]),
    ],
)
def test_reasoning_format(api, name, items):
    api.say(REPLY, pause_s=0.02)
    response = final_of(api.stream(reasoning_format=name))
    assert (outline(response), response["usage"]["output_tokens_details"]["reasoning_tokens"]) == (items, 5)


def test_raw_output_and_prefill(api):
    api.say(f" {REPLY} ")
    assert outline(api.create(skip_chat_parsing=True)) == [("message", f" {REPLY} ")]
    api.say(" is 4.")
    assert outline(api.create(prefill_assistant="It")) == [("message", "It is 4.")]


def test_a_summary_has_its_own_events(api):
    api.say(REPLY)
    events = api.stream(reasoning={"summary": "auto"})
    assert final_of(events)["output"][0]["summary"] == [{"type": "summary_text", "text": "Hm."}]
    assert "".join(one["delta"] for one in events if one["type"] == "response.reasoning_summary_text.delta") == "Hm."


def test_encrypted_reasoning_comes_back_and_foreign_reasoning_is_no_error(api):
    def replayed(token):
        item = {"type": "reasoning", "encrypted_content": token, "summary": [{"type": "summary_text", "text": "Gist."}]}
        api.create(input=[{"role": "user", "content": "Hi"}, item])
        return "Hm." in api.prompt, "Gist." in api.prompt

    api.say(REPLY)
    token = api.create(include=["reasoning.encrypted_content"])["output"][0]["encrypted_content"]
    assert [replayed(one) for one in (token, token[:-8], "opaque é")] == [(True, False), (False, True), (False, True)]


def test_a_sealed_item_is_bound_to_its_tenant_and_outlives_a_key_change():
    token = Cipher(["old"]).seal("Hm.", "reasoning", "a")
    assert [Cipher(["new", "old"]).open(token, "reasoning", tenant) for tenant in "ab"] == ["Hm.", None]


def test_a_silent_stream_shows_signs_of_life(api, monkeypatch):
    monkeypatch.setattr(api.service.replies, "silence_s", 0.02)
    api.say("Yes", pause_s=0.2)
    events = api.stream()
    assert outline(final_of(events)) == [("message", "Yes")]
    assert sum(event["type"] == "response.in_progress" for event in events) > 2


def test_explain_names_each_settings_source(api):
    explained = api.create("/responses/explain", temperature=0.3, service_tier="flex")
    assert explained["prompt"] == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert (explained["input_tokens"], explained["ignored"]) == (21, ["service_tier"])
    assert [explained["settings"][name] for name in ("temperature", "top_k")] == [
        {"value": 0.3, "source": "request"},
        {"value": 40, "source": "fallback"},
    ]
