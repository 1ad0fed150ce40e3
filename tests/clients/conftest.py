import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.cluster import served, write_config

ROOT = Path(__file__).parents[2]
INTERPRETERS = {".py": str(ROOT / ".venv-clients/bin/python"), ".mjs": "node", ".sh": "bash"}
SMALL_MODEL = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A server of a small model that really calls tools."""
    folder = tmp_path_factory.mktemp("small")
    config = write_config(folder, models=[{"model": SMALL_MODEL, "defaults": {"temperature": 0}}])
    with served(folder, "--config", config) as server:
        yield SimpleNamespace(url=server.url, model=SMALL_MODEL)


@pytest.fixture
def run_example():
    def run(name, **variables):
        example = ROOT / "examples" / name
        command = [INTERPRETERS[example.suffix], example]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
        print(done.stdout, done.stderr)
        assert done.returncode == 0
        return done.stdout.splitlines()

    return run
