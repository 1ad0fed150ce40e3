"""What can be indexed, and how it is ranked, with the real embedder and reranker."""

import httpx
import openai
import pytest

from raysponse.service.retrieval import reader
from support.documents import SCAN, docx, pdf, store_with, upload, zipped
from support.encoders import RERANKER
from support.scripted import scripted_server
from support.wire import refusal

LINE = "The café opens at nine."
TOWN = {
    "bakery.txt": "The bakery sells rye bread on Tuesdays.",
    "ferry.txt": "The last boat to the island leaves at nine in the evening.",
    **{f"fault{code}.txt": f"The pump stopped with the fault E{code}." for code in (4416, 4417, 4418)},
}
ATTRIBUTES = {"bakery.txt": {"n": 1, "tag": "food"}, "ferry.txt": {"n": 2.5}, "fault4416.txt": {"n": True}}


@pytest.fixture(scope="module")
def town(scripted):
    store, ids = store_with(scripted.sdk, TOWN)
    for name, id in ids.items():
        scripted.sdk.vector_stores.files.update(id, vector_store_id=store, attributes=ATTRIBUTES.get(name))
    return lambda query, **fields: scripted.sdk.vector_stores.search(store, query=query, **fields).data


def test_every_form_of_a_document_gives_the_same_text(api):
    text = f"Notes\n\n{LINE}"
    documents = {
        "plain.txt": text,
        "windows.txt": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "notepad.txt": text.encode("utf-16"),
        "page.html": f"<style>p {{}}</style><script>go()</script><p>Notes</p><p>{LINE.replace('é', '&eacute;')}</p>",
        "misnamed.txt": pdf("Notes", "The cafe opens at nine."),
        "letter.docx": docx(f"Notes</w:t></w:r></w:p><w:p><w:r><w:t>{LINE}"),
    }
    store, ids = store_with(api.sdk, documents)
    hits = api.sdk.vector_stores.search(store, query="coffee").data
    wanted = dict.fromkeys(documents, text) | {"misnamed.txt": text.replace("é", "e")}
    assert {hit.filename: hit.content[0].text for hit in hits} == wanted
    assert [part.text for part in api.sdk.vector_stores.files.content(ids["notepad.txt"], vector_store_id=store)] == [
        text
    ]


def test_a_bad_file_fails_alone_and_says_why(api):
    cases = {
        "locked.pdf": (pdf("Secret", is_locked=True), "invalid_file", "encrypted"),
        "scan.pdf": (pdf(SCAN), "invalid_file", "OCR"),
        "cut.pdf": (pdf("Hello")[:60], "invalid_file", "damaged"),
        "blank.txt": (b" \r\n", "invalid_file", "no text"),
        "legacy.txt": (LINE.encode("cp1252"), "unsupported_file", "save it as UTF-8"),
        "photos.zip": (zipped({"a.png": "x"}), "unsupported_file", "archive"),
    }
    store, ids = store_with(api.sdk, {name: case[0] for name, case in cases.items()} | {"good.txt": LINE})
    for name, (_, code, cause) in cases.items():
        error = api.sdk.vector_stores.files.retrieve(ids[name], vector_store_id=store).last_error
        assert error.code == code and cause in error.message
    assert [hit.filename for hit in api.sdk.vector_stores.search(store, query="coffee").data] == ["good.txt"]


def test_parsing_is_capped_in_memory_and_in_time(api, monkeypatch):
    def failure(name, data):
        store, ids = store_with(api.sdk, {name: data})
        return api.sdk.vector_stores.files.retrieve(ids[name], vector_store_id=store).last_error.message

    monkeypatch.setattr(api.service.vector_stores._indexer._reader, "cpu_s", 1)
    assert failure("long.txt", "One more word. " * 1_000_000) == "Reading it takes more than 1 seconds."
    monkeypatch.setattr(reader, "MEMORY_BYTES", 64 << 20)
    assert "too much memory" in failure("large.txt", "word " * 8_000_000)


def test_no_chunk_is_longer_than_the_embedder_reads(api):
    store, ids = store_with(api.sdk, {"a.txt": "It rained all day. " * 150 + "The treasure lies under the oak."})
    sizes = api.sdk.vector_stores.files.retrieve(ids["a.txt"], vector_store_id=store).chunking_strategy.static
    assert (sizes.max_chunk_size_tokens, sizes.chunk_overlap_tokens) == (254, 127)
    assert api.sdk.vector_stores.search(store, query="hidden gold").data[0].content[0].text.endswith("the oak.")


def test_meaning_and_exact_words_both_count(town):
    def names(query, **ranking):
        return [hit.filename for hit in town(query, ranking_options=ranking)]

    assert names("Where can I buy a loaf?")[0] == "bakery.txt"
    assert [names(f"E{code}")[0] for code in (4416, 4417, 4418)] == [name for name in TOWN if "fault" in name]
    assert set(names(["a loaf", "the last ship"])[:2]) == {"bakery.txt", "ferry.txt"}
    assert names("rye bread", score_threshold=0.4) == ["bakery.txt"]
    assert names("loaf island", hybrid_search={"embedding_weight": 0, "text_weight": 1}, score_threshold=1) == [
        "ferry.txt"
    ]
    assert names("When does the last boat leave?", ranker=RERANKER, score_threshold=0.5) == ["ferry.txt"]
    scores = [hit.score for hit in town(TOWN["bakery.txt"])]
    assert scores == sorted(scores, reverse=True) and 0 <= scores[-1] < 0.9 < scores[0] <= 1


def test_words_that_differ_only_in_their_vowel_signs_are_told_apart(api):
    store, _ = store_with(api.sdk, {"heart.txt": "यह दिल।", "lentils.txt": "यह दाल।"})
    by_words = {"hybrid_search": {"embedding_weight": 0, "text_weight": 1}, "score_threshold": 0.1}
    hits = api.sdk.vector_stores.search(store, query="दाल", ranking_options=by_words).data
    assert [hit.filename for hit in hits] == ["lentils.txt"]


@pytest.mark.parametrize(
    ("filter", "names"),
    [
        (("eq", "n", 1.0), "bakery"),
        (("eq", "n", True), "fault4416"),
        (("gte", "n", 1), "bakery ferry"),
        (("lt", "tag", 5), ""),
        (("in", "n", [2.5, "1"]), "ferry"),
        (("nin", "n", [1, 2.5]), "fault4416 fault4417 fault4418"),
        (("and", ("ne", "tag", "food"), ("or", ("gt", "n", 2), ("eq", "tag", "food"))), "ferry"),
    ],
)
def test_filters(town, filter, names):
    def spelled(kind, *rest):
        if kind in ("and", "or"):
            return {"type": kind, "filters": [spelled(*inner) for inner in rest]}
        return {"type": kind, "key": rest[0], "value": rest[1]}

    assert sorted(hit.filename[:-4] for hit in town("pump", filters=spelled(*filter))) == names.split()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": " "}, "query"),
        ({"max_num_results": 51}, "max_num_results"),
        ({"filters": {"type": "in", "key": "a", "value": 1}}, "filters"),
        ({"filters": {"type": "or", "filters": [{"type": "like"}]}}, "filters.filters[0]"),
        ({"ranking_options": {"ranker": "best"}}, "ranking_options.ranker"),
    ],
)
def test_a_bad_search_names_its_field(api, fields, param):
    store = api.sdk.vector_stores.create().id
    assert refusal(api.http.post(f"/vector_stores/{store}/search", json={"query": "a"} | fields)) == (400, param)


def test_another_tenants_ids_do_not_exist(tmp_path):
    with scripted_server(tmp_path, keys=["ann=one", "bob=two"]) as api:
        ann, bob = api.sdk.with_options(api_key="one"), api.sdk.with_options(api_key="two")
        store, ids = store_with(ann, {"a.txt": LINE})
        file = ids["a.txt"]
        batch = ann.vector_stores.file_batches.create(store, file_ids=[file]).id
        own_store, own_file = bob.vector_stores.create().id, upload(bob, "b.txt", LINE)
        theirs = f"/vector_stores/{store}"
        calls = [
            *(("GET", path, None) for path in (f"/files/{file}", f"/files/{file}/content", theirs, f"{theirs}/files")),
            *(("GET", f"{theirs}/{end}", None) for end in (f"files/{file}", f"files/{file}/content")),
            *(("GET", f"{theirs}/file_batches/{batch}{end}", None) for end in ("", "/files")),
            ("GET", f"/vector_stores/{own_store}/file_batches/{batch}", None),
            *(("DELETE", path, None) for path in (f"/files/{file}", f"{theirs}/files/{file}", theirs)),
            ("POST", theirs, {"name": "Mine"}),
            ("POST", f"{theirs}/search", {"query": "coffee"}),
            ("POST", f"{theirs}/files", {"file_id": own_file}),
            ("POST", f"{theirs}/files/{file}", {"attributes": {}}),
            ("POST", f"{theirs}/file_batches", {"file_ids": [own_file]}),
            ("POST", f"{theirs}/file_batches/{batch}/cancel", {}),
            ("POST", "/vector_stores", {"file_ids": [file]}),
            ("POST", f"/vector_stores/{own_store}/files", {"file_id": file}),
            ("POST", "/responses", {"input": [{"type": "input_file", "file_id": file}]}),
            ("POST", "/responses", {"input": "Hi", "tools": [{"type": "file_search", "vector_store_ids": [store]}]}),
        ]
        as_bob = httpx.Client(base_url=api.http.base_url, headers={"authorization": "Bearer two"})
        statuses = {(method, path): as_bob.request(method, path, json=body).status_code for method, path, body in calls}
        assert statuses == dict.fromkeys(statuses, 404)
        assert ([one.id for one in bob.files.list()], [one.id for one in bob.vector_stores.list()]) == (
            [own_file],
            [own_store],
        )
        assert len(ann.vector_stores.search(store, query="coffee").data) == 1
        with pytest.raises(openai.NotFoundError):
            ann.files.retrieve(own_file)
