import os
import uuid

import pytest

from store.databases import INITDB, TABLES, postgres_cluster, sql
from support.scripted import scripted_server

RETRIEVAL_TABLES = ("files", "file_blocks", "vector_stores", "vector_store_batches", "vector_store_files", "chunks")


@pytest.fixture(scope="session")
def postgres():
    if not INITDB:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("PostgreSQL is not installed.")
    with postgres_cluster() as cluster:
        yield cluster.url


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_store(request, tmp_path_factory):
    if request.param == "sqlite":
        return lambda: f"sqlite:///{tmp_path_factory.mktemp('store')}/new/store.db"
    cluster = request.getfixturevalue("postgres")

    def create():
        name = f"store_{uuid.uuid4().hex}"
        sql(f"{cluster}/postgres", f"CREATE DATABASE {name}")
        return f"{cluster}/{name}"

    return create


@pytest.fixture(scope="session")
def replicas(new_store, tmp_path_factory):
    url = new_store()
    folder = tmp_path_factory.mktemp
    with scripted_server(folder("one"), url) as one, scripted_server(folder("other"), url) as other:
        yield url, one, other


@pytest.fixture
def url(replicas):
    """The store that `one` and `other` share, emptied."""
    sql(replicas[0], *(f"DELETE FROM {table}" for table in (*TABLES, *RETRIEVAL_TABLES, "apps", "encryption_keys")))
    return replicas[0]


@pytest.fixture
def one(replicas, url):
    replicas[1].say("Hello.")
    return replicas[1]


@pytest.fixture
def other(replicas, url):
    replicas[2].say("Hello.")
    return replicas[2]
