"""A start that can't work says why in one sentence, before Ray is started."""

import os
import shutil
import socket
import sqlite3
import subprocess
from contextlib import chdir, closing
from pathlib import Path
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from backend.cpu.fused_models import configure, random_model
from backend.tiny_models import needs_kernels
from raysponse.core.errors import StartupError
from raysponse.core.source.model_source import ModelSource
from raysponse.deployments import graph
from raysponse.deployments.cli import preflight
from raysponse.deployments.cli.main import app
from raysponse.deployments.cli.serve_file import load, our_args
from raysponse.deployments.config.installation import Installation
from raysponse.deployments.config.schema import AppConfig, ModelConfig
from raysponse.store.schema import FORMAT_TABLE
from support.cluster import PATIENCE_S, RAYSPONSE, environment, free_port, write_config


def complaint(folder, *arguments, port=None):
    with (
        chdir(folder),
        patch.dict(os.environ, environment(folder)),
        patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        result = CliRunner().invoke(
            app, ["serve", *arguments, "--port", str(port or free_port())], catch_exceptions=False
        )
    assert result.exit_code == 1
    return result.stderr.splitlines()[-1]


def complaint_of_process(folder, *arguments):
    """For flags with secrets, which the command hides by replacing its process."""
    command = [RAYSPONSE, "serve", *arguments, "--port", str(free_port())]
    offline = environment(folder) | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=folder, env=offline, capture_output=True, text=True, timeout=PATIENCE_S)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_wrong_model_name(tmp_path):
    assert complaint(tmp_path, "nobody/nothing").startswith("Error: nobody/nothing is neither a folder nor")


def test_a_taken_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in complaint(tmp_path, "any/model", port=taken.getsockname()[1])


@needs_kernels
def test_too_little_memory_is_judged_by_what_the_weights_will_take(tmp_path, monkeypatch):
    config = configure(hidden_size=256, intermediate_size=256, num_attention_heads=8)
    random_model(config).save_pretrained(tmp_path)  # In float32.
    files = ModelSource(tmp_path)
    free = preflight.host_bytes((1, files.weight_bytes // 5))
    monkeypatch.setattr(preflight, "free_host_memory", lambda: free)
    preflight.check_memory([(ModelConfig(model="m", device="cpu", quantize="int4"), files)])
    with pytest.raises(StartupError, match=r"GiB of memory, and 2\.0 is free; they would fit with --quantize int4\.$"):
        preflight.check_memory([(ModelConfig(model="m", device="cpu", quantize="int8"), files)])


@pytest.mark.parametrize(
    ("model", "place"),
    [({"thread": 2}, "models[0].thread"), ({"autoscaling": {"min_replica": 2}}, "models[0].autoscaling.min_replica")],
)
def test_a_misspelt_key(tmp_path, model, place):
    assert f"wrong at {place}:" in complaint(
        tmp_path, "--config", write_config(tmp_path, models=[{"model": "any", **model}])
    )


def test_the_shipped_config_keeps_the_small_model_warm_and_lets_the_others_sleep():
    (args,) = our_args(load(Path(__file__).parents[2] / "serve_config.yaml"))
    assert [(model.deployment_name, model.warm_replicas) for model in AppConfig(**args).models] == [
        ("model-granite-4.0-350m", 1),
        ("model-SmolLM2-360M-Instruct", 0),
        ("model-SmolLM3-3B", 0),
        ("model-all-MiniLM-L6-v2", 0),
    ]


def test_an_unknown_parser_lists_the_known_ones(tmp_path):
    config = write_config(tmp_path, models=[{"model": "any", "tool_parser": "hermit"}])
    assert "hermes" in complaint(tmp_path, "--config", config)


def test_a_tenant_with_an_empty_key(tmp_path):
    assert "empty API key" in complaint_of_process(tmp_path, "any/model", "--api-key", "research=")


def test_an_open_address_without_a_key(tmp_path):
    assert "with no API key" in complaint(tmp_path, "any/model", "--host", "0.0.0.0")


@pytest.mark.parametrize(
    ("args", "variables"),
    [({"allow_no_api_key": True}, {}), ({}, {"RAYSPONSE_ALLOW_NO_API_KEY": "1"}), ({}, {"RAYSPONSE_API_KEY": "a=k"})],
)
def test_an_open_address_with_a_key_or_on_purpose(tmp_path, monkeypatch, args, variables):
    monkeypatch.setenv("RAYSPONSE_DATA_DIR", str(tmp_path))
    monkeypatch.setenv("RAYSPONSE_ALLOW_NO_API_KEY", "0")
    with pytest.raises(StartupError, match="with no API key"):
        Installation.of(AppConfig(models=[{"model": "any"}])).check_exposure("0.0.0.0")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    Installation.of(AppConfig(models=[{"model": "any"}], **args)).check_exposure("0.0.0.0")


def test_serves_own_commands_refuse_an_open_address_too(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSPONSE_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(graph, "listening_host", lambda: "::")
    with pytest.raises(StartupError, match="would listen on :: with no API key"):
        graph.build({"models": [{"model": "any"}]})


def test_a_lost_encryption_key_is_not_replaced_and_the_store_stays_as_the_earlier_release_left_it(tmp_path):
    store = shutil.copy(Path(__file__).parents[1] / "store/formats/1.db", tmp_path)
    assert "encryption key" in complaint_of_process(tmp_path, "any/model", "--store", f"sqlite:///{store}")
    assert list(tmp_path.rglob("encryption.key")) == []
    with closing(sqlite3.connect(store)) as db:
        assert db.execute(f"SELECT version_num FROM {FORMAT_TABLE}").fetchall() == [("1",)]


def test_an_open_address_and_a_key_that_would_be_lost_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSPONSE_DATA_DIR", str(tmp_path))

    def warnings(host, **args):
        installation = Installation.of(AppConfig(models=[{"model": "any"}], **args))
        return [" ".join(text.split()[:2]) for text in installation.warnings(host)]

    assert warnings("127.0.0.1") == warnings("::1", store="postgresql://db/x", encryption_key="k" * 16) == []
    assert warnings("0.0.0.0", allow_no_api_key=True) == ["The API"]
    assert warnings("127.0.0.1", store="postgresql://db/x") == ["Set RAYSPONSE_ENCRYPTION_KEY:"]
