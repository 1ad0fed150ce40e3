"""Real embedders and rerankers through the API, against sentence-transformers' own values."""

import json

import numpy as np
import pytest
import torch

from raysponse.core.errors import ReplicaLost
from raysponse.core.source.model_source import ModelSource
from support.encoders import EMBEDDER, RERANKER, in_process
from support.scripted import scripted_server

TEXTS = ["Tide.", "The last boat to the island leaves at nine in the evening.", "Ebbe und Flut 🌊", "a b " * 20, "Hi"]
LONG = "The harbour gate opens at dawn. " * 90


def reference(kind, model):
    import sentence_transformers  # It takes seconds, which only these tests should pay.

    folder = ModelSource.fetch(str(model), weights=True).folder
    return getattr(sentence_transformers, kind)(str(folder), device="cpu")


@pytest.fixture(scope="module")
def peer():
    return reference("SentenceTransformer", EMBEDDER)


def embed(api, texts, model=EMBEDDER, **fields):
    """As the SDK does by default, in base64."""
    reply = api.sdk.embeddings.create(model=model, input=texts, extra_body=fields)
    return np.array([entry.embedding for entry in reply.data])


def near(values):
    return pytest.approx(np.asarray(values), abs=1e-4)


def test_vectors_are_the_models_own_in_every_form(api, peer):
    wanted = peer.encode(TEXTS)
    ids = peer.tokenizer(TEXTS)["input_ids"]
    assert embed(api, TEXTS) == near(wanted)
    assert embed(api, ids) == near(wanted)
    assert embed(api, ids[1]) == near(wanted[1:2])
    assert embed(api, TEXTS, dimensions=64) == near(peer.encode(TEXTS, truncate_dim=64, normalize_embeddings=True))
    assert embed(api, LONG, truncate=True) == near(peer.encode([LONG]))

    reply = api.http.post("/embeddings", json={"input": TEXTS[0], "mood": "calm"})
    assert reply.headers["x-raysponse-ignored"] == "mood"
    assert reply.json() == {
        "object": "list",
        "model": EMBEDDER,
        "data": [{"object": "embedding", "index": 0, "embedding": near(wanted[0])}],
        "usage": {"prompt_tokens": len(ids[0]), "total_tokens": len(ids[0])},
    }


def test_a_typed_special_token_stays_text(api):
    assert embed(api, "a [SEP] b") == near(embed(api, "a [ sep ] b"))


def test_pooling_and_prompts_come_from_the_checkpoint(tmp_path):
    original = ModelSource.fetch(EMBEDDER, weights=True).folder
    folder = tmp_path / "variant"
    (folder / "1_Pooling").mkdir(parents=True)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    changed = {
        "modules.json": json.loads((original / "modules.json").read_text())[:2],
        "1_Pooling/config.json": {"embedding_dimension": 384, "pooling_mode": modes, "include_prompt": False},
        "config_sentence_transformers.json": {"prompts": {"query": "query: ", "document": "a passage: "}},
    }
    for name, content in changed.items():
        (folder / name).write_text(json.dumps(content))
    for file in original.glob("*.*"):
        if file.name not in changed:
            (folder / file.name).symlink_to(file)
    peer = reference("SentenceTransformer", folder)
    with scripted_server(tmp_path, encoders=[in_process(folder, "embed", "variant")]) as api:
        assert embed(api, TEXTS, "variant") == near(peer.encode(TEXTS))
        assert embed(api, TEXTS, "variant", input_type="query") == near(peer.encode_query(TEXTS))
        assert embed(api, TEXTS, "variant", input_type="document") == near(peer.encode_document(TEXTS))
        assert "no reranking model" in api.http.post("/rerank", json={"query": "a", "documents": ["b"]}).text


def test_documents_are_ranked_by_the_models_own_scores(api):
    query = "When does the last boat leave?"
    documents = [*TEXTS, LONG]
    pairs = [(query, document) for document in documents]
    logits = reference("CrossEncoder", RERANKER).predict(pairs, activation_fn=torch.nn.Identity())
    wanted = [
        {"index": index, "relevance_score": pytest.approx(1 / (1 + np.exp(-logits[index])), rel=1e-3)}
        for index in np.argsort(-logits)
    ]
    body = {"query": query, "documents": documents, "truncate": True, "return_documents": False}
    assert api.http.post("/rerank", json=body).json()["results"] == wanted
    body = {"model": RERANKER, "query": query, "documents": [{"text": text} for text in TEXTS], "top_n": 1}
    assert api.http.post("/rerank", json=body).json()["results"] == [wanted[0] | {"document": {"text": TEXTS[1]}}]


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("/embeddings", {"input": []}, 400, "input"),
        ("/embeddings", {"input": ["a", ""]}, 400, "input[1]"),
        ("/embeddings", {"input": ["a"] * 2049}, 400, "input"),
        ("/embeddings", {"input": ["a", LONG]}, 400, "input[1]"),
        ("/embeddings", {"input": [[9906, 1917]]}, 400, "input[0]"),  # As LangChain sends, from another tokenizer.
        ("/embeddings", {"input": [[101, 99_999, 102]]}, 400, "input[0]"),
        ("/embeddings", {"input": "a", "dimensions": 385}, 400, "dimensions"),
        ("/embeddings", {"input": "a", "normalize": False}, 400, "normalize"),
        ("/embeddings", {"input": "a", "model": RERANKER}, 404, "model"),
        ("/rerank", {"query": "a", "documents": ["b", LONG]}, 400, "documents[1]"),
        ("/rerank", {"query": "a", "documents": ["b"], "model": "capable"}, 404, "model"),
        ("/responses", {"input": "a", "model": EMBEDDER}, 400, "model"),
    ],
)
def test_a_refusal_names_its_field(api, path, body, status, param):
    reply = api.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)


def test_encoders_are_listed_last_and_answer_to_aliases(api, monkeypatch):
    monkeypatch.setattr(api.service.encoders.served[EMBEDDER], "aliases", ["text-embedding-*"])
    assert api.sdk.embeddings.create(model="text-embedding-3-small", input="a").model == EMBEDDER
    cards = api.http.get("/models").json()["data"]
    assert [(card["id"], card["task"]) for card in cards[2:]] == [(EMBEDDER, "embed"), (RERANKER, "rerank")]
    assert api.sdk.models.retrieve(EMBEDDER).max_model_len == 256


def test_a_job_outlives_its_replica(api, monkeypatch):
    wanted = embed(api, TEXTS)
    client = api.service.encoders.served[EMBEDDER].client
    working = client._encode

    async def dying(job):
        monkeypatch.setattr(client, "_encode", working)
        raise ReplicaLost
        yield

    monkeypatch.setattr(client, "_encode", dying)
    assert embed(api, TEXTS) == near(wanted)
