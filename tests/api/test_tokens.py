import pytest

from support.checkpoints import PLAIN
from support.wire import refusal


def post(api, path, **fields):
    return api.http.post(api.http.base_url.join(path), json=fields)


@pytest.mark.parametrize("text", ["", "潮 🌊<|im_end|>"])
def test_text_goes_there_and_back(api, text):
    reply = post(api, "/tokenize", prompt=text).json()
    tokens = api.runner.tokenizer.encode(text).ids
    assert reply == {"count": len(tokens), "max_model_len": 4096, "tokens": tokens, "token_strs": None}
    assert post(api, "/tokenize", content=text).json()["tokens"] == tokens
    assert post(api, "/detokenize", tokens=tokens).json() == {"prompt": text, "content": text}


def test_messages_are_tokenized_as_the_model_gets_them(api):
    api.create(input="Hi")
    reply = post(api, "/tokenize", messages=[{"role": "user", "content": "Hi"}], return_token_strs=True).json()
    assert (reply["tokens"], reply["token_strs"][0]) == (api.runner.job.prompt, "<|im_start|>")


@pytest.mark.parametrize(
    ("path", "fields", "refused"),
    [
        ("/tokenize", {}, (400, "prompt")),
        ("/tokenize", {"prompt": "Hi", "model": "other"}, (404, "model")),
        ("/tokenize", {"prompt": "x" * 600_000}, (400, "prompt")),
        ("/detokenize", {"tokens": [10**6]}, (400, "tokens")),
        ("/detokenize", {"tokens": [-1]}, (400, "tokens")),
    ],
)
def test_bad_input_is_named(api, path, fields, refused):
    assert refusal(post(api, path, **fields)) == refused


def test_the_context_is_that_of_the_replicas(api, monkeypatch):
    model = api.service.model(None)

    async def probe():
        monkeypatch.setattr(model, "context_tokens", 512)
        return True

    monkeypatch.setattr(model, "probe", probe)
    assert post(api, "/tokenize", prompt="Hi").json()["max_model_len"] == 512


def test_the_tokenizer_is_described(api):
    reply = api.http.get(api.http.base_url.join("/tokenizer_info"), params={"model": "plain"})
    assert reply.json() == {"eos_token": "<|im_end|>", "chat_template": PLAIN}
