import subprocess
from pathlib import Path

from raysponse.store import schema
from raysponse.store.tenants import holdings
from raysponse.store.url import parse_url
from store.databases import sql
from support.documents import store_with


def test_every_table_is_erased_with_its_tenant_or_is_known_to_hold_nothing_of_one():
    tables = set(schema.metadata.tables.values())
    with_tenant = {table for table in tables if "tenant" in table.c}
    assert with_tenant == set(holdings.ERASED) - holdings.PARTS.keys() | set(holdings.RECORDS)
    assert tables - with_tenant == holdings.PARTS.keys() | set(holdings.SHARED)
    assert {owner for _, owner in holdings.PARTS.values()} <= set(holdings.ERASED)
    assert {table for table in with_tenant if "id" in table.c} - set(holdings.RECORDS) == set(holdings.OBJECTS)


def fill(sdk, text):
    """Stores one of everything, and returns the ids by kind."""
    conversation = sdk.conversations.create(items=[{"role": "user", "content": text}], metadata={"note": text})
    first = sdk.responses.create(input=text, extra_headers={"Idempotency-Key": text})
    second = sdk.responses.create(input=text, previous_response_id=first.id)
    store, files = store_with(sdk, {f"{text}.txt": text}, name=text)
    return {
        "conversations": {conversation.id},
        "responses": {first.id, second.id},
        "runs": {first.id},
        "files": set(files.values()),
        "vector_stores": {store},
    }


def contents(url):
    return {table.name: set(sql(url, f"SELECT * FROM {table.name}")) for table in (*holdings.ERASED, *holdings.PARTS)}


def test_erasing_leaves_nothing_of_a_tenant_and_all_of_the_others(shared, monkeypatch):
    operator, one, _ = shared
    monkeypatch.setattr(holdings, "ROWS_AT_ONCE", 2)
    one.say("Hello.")
    staying, leaving = (one.sdk.with_options(api_key=operator("keys", "add", name)) for name in ("stays", "leaves"))
    fill(staying, "Kept-words")
    before = contents(operator.url)
    ids = fill(leaving, "Private-words")

    listed = operator.rows("tenants", "show", "leaves")
    assert {(row["kind"], row["id"]) for row in listed} == {(kind, id) for kind in ids for id in ids[kind]}
    [summary] = [row for row in operator.rows("tenants", "list") if row["tenant"] == "leaves"]
    assert {kind: summary[kind] for kind in ids} == {kind: len(ids[kind]) for kind in ids}
    assert operator.run("tenants", "erase", "leaves", input="n\n").exit_code == 1
    assert operator.rows("tenants", "show", "leaves") == listed

    operator("tenants", "erase", "leaves", input="y\n")
    assert contents(operator.url) == before
    assert (leaving.files.list().data, operator.rows("tenants", "show", "leaves")) == ([], [])
    if operator.url.startswith("sqlite"):
        folder = Path(parse_url(operator.url).database).parent
        assert {path.name for path in folder.glob("*-files/*")} == {row[0] for row in before["files"]}
        on_disk = subprocess.run(["grep", "-rahoE", "(Kept|Private)-words", folder], capture_output=True, check=True)
        assert set(on_disk.stdout.split()) == {b"Kept-words"}  # Opening the file here would drop the server's locks.
