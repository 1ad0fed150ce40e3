import json
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

from raysponse.deployments.cli import tenants
from raysponse.deployments.cli.main import app
from raysponse.service.tenants import sync
from support.scripted import scripted_server


class Operator:
    """The command line, on one store."""

    def __init__(self, url):
        self.url = url

    def run(self, *arguments, input=None):
        return CliRunner().invoke(app, [*arguments, "--store", self.url], input=input)

    def __call__(self, *arguments, input=None):
        result = self.run(*arguments, input=input)
        assert result.exit_code == 0, result.output
        return result.stdout.strip()

    def rows(self, *arguments):
        return [json.loads(line) for line in self(*arguments, "--json").splitlines()]

    def revoke(self, key):
        [id] = [row["id"] for row in self.rows("keys", "list") if row["key"].endswith(key[-4:])]
        self("keys", "revoke", id)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(sync, "PERIOD_S", 0.05)
    monkeypatch.setattr(tenants, "SPREAD_S", 0)


@pytest.fixture(scope="package")
def shared(new_store, tmp_path_factory):
    """An operator and two ingresses of one store. Each test has tenants of its own."""
    url = new_store()
    given = ["unnamed-key", "flagged=flag-key"]
    folder = tmp_path_factory.mktemp
    with scripted_server(folder("one"), url, given) as one, scripted_server(folder("other"), url, given) as other:
        yield Operator(url), one, other


@pytest.fixture
def alone(tmp_path):
    """Starts a server that is given no keys, on this test's own store."""
    url = f"sqlite:///{tmp_path}/store.db"

    @contextmanager
    def start():
        with scripted_server(tmp_path, url) as server:
            yield Operator(url), server

    return start
