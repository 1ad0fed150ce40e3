import pytest
from openai.types import Completion

from support.scoring import score_tokens
from support.wire import read_events, refusal

RAW = " <think>a</think> b\n"


def post(api, **fields):
    return api.http.post("/completions", json={"prompt": "One,", **fields})


def plain(api, **fields):
    reply = post(api, **fields)
    assert reply.status_code == 200, reply.text
    return Completion.model_validate(reply.json())


def test_nothing_is_templated_parsed_or_trimmed(api):
    api.say(RAW)
    (choice,) = plain(api).choices
    assert (api.prompt, choice.text, choice.finish_reason) == ("One,", RAW, "stop")


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says so of this route.
def test_a_stream_adds_up_and_ends_with_usage(api):
    api.say(RAW, pause_s=0.002)
    options = {"echo": True, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = api.sdk.completions.create(model="capable", prompt="One,", **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "One," + RAW
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage.prompt_tokens) == ("stop", [], 4)


def test_each_prompt_has_n_choices_and_counts_once(api):
    reply = plain(api, prompt=["a", api.runner.tokenizer.encode("bc").ids], n=2, echo=True, max_tokens=2)
    texts = ["aHe", "aHe", "bcHe", "bcHe"]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)
    assert {choice.finish_reason for choice in reply.choices} == {"length"}


def test_a_list_of_tokens_is_one_prompt(api):
    assert len(plain(api, prompt=api.runner.tokenizer.encode("Two,").ids).choices) == 1
    assert api.prompt == "Two,"


def test_logprobs_are_the_same_in_a_stream(api, monkeypatch):
    score_tokens(api.runner, monkeypatch)
    api.say("Hello.", pause_s=0.002)
    whole = plain(api, logprobs=0).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (list("Hello."), list(range(6)))
    assert whole.top_logprobs == [dict([pair]) for pair in zip(whole.tokens, whole.token_logprobs, strict=True)]
    pieces = [chunk["choices"][0]["logprobs"] for chunk in read_events(post(api, logprobs=0, stream=True))]
    for name, values in whole:
        assert [value for piece in pieces if piece for value in piece[name]] == values


def test_what_has_no_effect_is_reported(api):
    assert post(api, user="ann", suffix="", best_of=1).headers["x-raysponse-ignored"] == "user"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [10**9]}, "prompt"),
        ({"prompt": ["a", "u" * 5000]}, "prompt"),
        ({"prompt": ["a"] * 33, "n": 2}, "prompt"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": 21}, "logprobs"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"add_special_tokens": False}, "add_special_tokens"),
    ],
)
def test_bad_input_is_named(api, fields, param):
    assert refusal(post(api, **fields)) == (400, param)


def test_offsets_count_characters_and_not_their_bytes(api, monkeypatch):
    score_tokens(api.runner, monkeypatch)
    api.say("潮b")
    choice = api.sdk.completions.create(model="capable", prompt="é😀a", echo=True, logprobs=0).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("é😀a潮b", [0, 0, 1, 1, 1, 1, 2, 3, 3, 3, 4])


def test_stops_count_in_reasoning_that_is_not_parsed(api):
    api.say("abc</think>answer")
    closer = api.runner.tokenizer.token_to_id("</think>")
    for stops in ({"stop": "</think>"}, {"stop_token_ids": [closer]}):
        assert api.create("/completions", prompt="Q<think>", **stops)["choices"][0]["text"] == "abc"
    api.say("<think>a\nb</think>c")
    assert api.create(skip_chat_parsing=True, stop="\n")["output"][0]["content"][0]["text"] == "<think>a"
