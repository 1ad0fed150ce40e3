"""formats/N.db was written in format N, and N.json has what the server answered then. Neither is ever made again."""

import json
import shutil
from pathlib import Path

import pytest

from raysponse.service.runs import runs
from store.databases import sql
from support.reciter import Reciter
from support.scripted import scripted_server
from support.wire import final_of, outline, read_events

FORMATS = Path(__file__).with_name("formats")


def use_key(api, key):
    api.sdk.api_key = key
    api.http.headers["authorization"] = f"Bearer {key}"


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5])
def test_a_format_opens_whole(tmp_path, number, monkeypatch):
    monkeypatch.setattr(runs, "GRACE_S", 600)  # No unfinished run is to write meanwhile.
    then = json.loads((FORMATS / f"{number}.json").read_text())
    ids = then["ids"]
    replies = then["replies"]
    shutil.copy(FORMATS / f"{number}.db", tmp_path / "store.db")
    with scripted_server(tmp_path) as api:  # Its key, "a key for tests", sealed the encrypted item.
        if "keys" in then:
            use_key(api, then["keys"]["default"])

        def has_in_prompt(*texts, **fields):
            api.create(**fields)
            return all(text in api.prompt for text in texts)

        assert {path: api.http.get(path).json() for path in replies} == replies
        assert api.http.get(f"/responses/{ids['deleted']}").status_code == 404
        assert has_in_prompt("First.", "Second.", "Third.", previous_response_id=ids["third"])
        assert has_in_prompt("Before.", "Hello.", previous_response_id=ids["turn"])
        assert has_in_prompt("Before.", "Aside.", previous_response_id=ids["branch"])
        assert has_in_prompt("Before.", "Hello.", conversation=ids["conversation"])

        run = f"/responses/{ids['run']}"
        assert final_of(list(read_events(api.http.get(f"{run}?stream=true")))) == replies[run]
        retry = api.sdk.responses.create(input="Hi", background=True, extra_headers={"Idempotency-Key": "key"})
        assert retry.id == ids["run"]

        reasoning = replies[f"/responses/{ids['sealed']}"]["output"][0]
        sealed = {"type": "reasoning", "encrypted_content": reasoning["encrypted_content"]}
        assert has_in_prompt("Sealed.", input=[{"role": "user", "content": "Hi"}, sealed])


def test_an_unfinished_run_of_format_3_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "GRACE_S", 0)
    then = json.loads((FORMATS / "3.json").read_text())
    id = then["ids"]["unfinished"]
    url = f"sqlite:///{shutil.copy(FORMATS / '3.db', tmp_path / 'store.db')}"
    assert sql(url, f"SELECT count(journal) > 10 FROM events WHERE run_id = '{id}'") == [(True,)]
    sql(url, f"UPDATE runs SET alive_until = 1 WHERE id = '{id}'")  # Whatever this machine's clock says.
    with scripted_server(tmp_path, runner=Reciter()) as api:
        response = final_of(list(read_events(api.http.get(f"/responses/{id}?stream=true"))))
        assert (response["status"], outline(response)) == ("completed", list(map(tuple, then["resumed"])))
        assert api.http.get(f"/responses/{id}").json() == response
    assert sql(url, f"SELECT epoch FROM runs WHERE id = '{id}'") == [(2,)]


def test_the_keys_limits_and_usage_of_format_4_hold(tmp_path):
    then = json.loads((FORMATS / "4.json").read_text())
    shutil.copy(FORMATS / "4.db", tmp_path / "store.db")
    with scripted_server(tmp_path) as api:
        assert api.post().status_code == 401
        use_key(api, then["keys"]["revoked"])
        assert api.post().status_code == 401
        use_key(api, then["keys"]["team"])
        assert api.http.get("/usage").json()["data"] == then["team_usage"]
        headers = api.post().headers
        assert (headers["x-ratelimit-limit-requests"], headers["x-ratelimit-limit-tokens"]) == ("60", "100000")


def test_the_files_vector_store_and_batch_of_format_5_hold(tmp_path):
    then = json.loads((FORMATS / "5.json").read_text())
    ids = then["ids"]
    shutil.copy(FORMATS / "5.db", tmp_path / "store.db")
    shutil.copytree(FORMATS / "5.db-files", tmp_path / "store.db-files")
    with scripted_server(tmp_path) as api:

        def best(query, **fields):
            return api.sdk.vector_stores.search(ids["store"], query=query, **fields).data[0].filename

        assert {id: api.sdk.files.content(id).text for id in then["contents"]} == then["contents"]
        batch = api.sdk.batches.retrieve(ids["batch"])
        assert {batch.input_file_id, batch.output_file_id, batch.error_file_id} <= then["contents"].keys()
        by_words = {"hybrid_search": {"embedding_weight": 0, "text_weight": 1}, "score_threshold": 1}
        assert (best("a loaf"), best("E4817", ranking_options=by_words)) == ("bakery.txt", "harbour.txt")
        api.create(previous_response_id=ids["searched"])
        assert "the code E4817" in api.prompt
