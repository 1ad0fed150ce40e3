"""The description of the API says something about every route, and what it says is true."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from jsonschema import Draft202012Validator

from support.scripted import scripted_server

LINE = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": {"input": "Hi"}}


@pytest.fixture(scope="module")
def description(scripted):
    return scripted.http.get(scripted.http.base_url.join("/openapi.json")).json()


def operations_of(description):
    return [(method, path, one) for path, methods in description["paths"].items() for method, one in methods.items()]


def test_every_route_is_described(description):
    """A route that fails here needs its entry in raysponse/api/openapi/operations.py."""

    def is_described(method, path, operation):
        has_body = "requestBody" in operation or method != "post" or path.endswith("/cancel")
        has_parameters = all(one.get("description") for one in operation.get("parameters", []))
        return operation.get("description") and "default" in operation["responses"] and has_body and has_parameters

    assert [
        (method, path) for method, path, one in operations_of(description) if not is_described(method, path, one)
    ] == []
    references = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(description)))
    assert references <= description["components"]["schemas"].keys()
    listing = description["paths"]["/v1/files"]["get"]
    assert [one["name"] for one in listing["parameters"]] == ["after", "limit", "order", "purpose"]


def test_requests_that_come_together_build_the_description_once(tmp_path, monkeypatch):
    builds = []

    def describe_slowly(app):
        builds.append(app)
        time.sleep(0.2)
        return {"build": len(builds)}

    monkeypatch.setattr("raysponse.api.openapi.description.describe", describe_slowly)
    with scripted_server(tmp_path, encoders=[]) as server, ThreadPoolExecutor(4) as pool:
        replies = pool.map(server.http.get, [server.http.base_url.join("/openapi.json")] * 4)
        assert [reply.json() for reply in replies] == [{"build": 1, "servers": [{"url": "/"}]}] * 4


def example_of(operation, file):
    """The arguments of a request that sends it."""
    content = operation.get("requestBody", {}).get("content", {})
    if "multipart/form-data" in content:
        return {"files": {"file": ("a.txt", b"Text")}, "data": {"purpose": "user_data"}}
    if not content:
        return {}
    return {"content": json.dumps(content["application/json"]["example"]).replace("FILE_ID", file)}


def deletions_last(entry):
    """And a thing's parts before the thing."""
    method, path, _ = entry
    return (1, -len(path)) if method == "delete" else (0, 0)


def test_every_example_gets_a_200_that_fits_its_schema(description, tmp_path):
    with scripted_server(tmp_path) as server:
        sdk = server.sdk
        file = sdk.files.create(file=("a.jsonl", json.dumps(LINE).encode()), purpose="batch").id
        conversation = sdk.conversations.create(items=[{"role": "user", "content": "Hi"}]).id
        store = sdk.vector_stores.create().id
        ids = {  # By the segment before them in a path.
            "responses": server.create(background=True)["id"],
            "conversations": conversation,
            "items": sdk.conversations.items.list(conversation).data[0].id,
            "files": file,
            "vector_stores": store,
            "file_batches": sdk.vector_stores.file_batches.create_and_poll(store, file_ids=[file]).id,
            "models": "plain",
        }
        faults = {}
        for method, path, operation in sorted(operations_of(description), key=deletions_last):
            server.say("Hello.")
            if path.startswith("/v1/batches/"):
                server.say("It is slow enough to be cancelled.", pause_s=0.1)
                batch = sdk.batches.create(input_file_id=file, endpoint="/v1/responses", completion_window="24h")
                ids["batches"] = batch.id
            url = re.sub(r"(\w+)/\{\w+\}", lambda part: f"{part[1]}/{ids[part[1]]}", path)
            reply = server.http.request(method, server.http.base_url.join(url), **example_of(operation, file))
            promised = operation["responses"]["200"]["content"].get("application/json")
            if reply.status_code != 200:
                faults[method, path] = reply.text
            elif promised:
                validator = Draft202012Validator(promised["schema"] | {"components": description["components"]})
                for error in validator.iter_errors(reply.json()):
                    faults[method, path] = f"{error.json_path}: {error.message}"
    assert faults == {}
