"""A replica's device follows from what Ray reserved, whatever torch sees. The doctor counts its host's memory."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from typer.testing import CliRunner

from raysponse.core.engine_options import EngineOptions
from raysponse.deployments.cli.main import app
from raysponse.deployments.config.devices import within_reservation
from raysponse.deployments.config.placement import Placement
from support.checkpoints import CAPABLE, write_checkpoint


@pytest.mark.parametrize(
    ("device", "planned", "reserved", "expected"),
    [
        ("auto", 0, {"CPU": 1}, ("cpu", 1, 1)),
        ("auto", 0.5, {"GPU": 0.5}, ("cuda", 0.5, 1 / 16)),
        ("auto", 1, {}, ("cpu", 1, 1)),
        ("auto", 0, {"GPU": 0.25}, ("cuda", 0.25, 1 / 32)),
        ("auto", 4, {}, ("cuda", 1, 1 / 2)),  # Its workers hold the GPUs.
        ("cpu", 1, {"GPU": 1}, ("cpu", 1, 1 / 8)),
        ("cuda", 0, {}, ("cuda", 1, 1)),
    ],
)
def test_the_device_and_its_shares(device, planned, reserved, expected, monkeypatch):
    context = SimpleNamespace(get_assigned_resources=lambda: reserved, get_node_id=lambda: "own")
    monkeypatch.setattr("ray.get_runtime_context", lambda: context)
    monkeypatch.setattr("ray.nodes", lambda: [{"NodeID": name, "Resources": {"GPU": 8}} for name in ("own", "other")])
    options = within_reservation(EngineOptions(device), Placement(planned, 0, 1, 1, is_group=planned > 1))
    assert (options.device, options.gpu_share, options.host_share) == expected


@pytest.mark.parametrize(("host_gib", "code", "verdict"), [(16, 0, "fits"), (6, 1, "DOES NOT FIT")])
def test_beside_a_gpu_the_doctor_counts_the_hosts_memory(host_gib, code, verdict, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, CAPABLE)
    transformers.LlamaConfig(vocab_size=131072, num_hidden_layers=1, architectures=["AnyForCausalLM"]).save_pretrained(
        tmp_path
    )
    monkeypatch.setattr("raysponse.backend.forecast.choose_device", lambda options: torch.device("cuda"))
    monkeypatch.setattr("raysponse.backend.forecast.choose_dtype", lambda *_: torch.bfloat16)
    monkeypatch.setattr("raysponse.backend.forecast.free_memory", lambda device: 80 << 30)
    monkeypatch.setattr("raysponse.deployments.cli.doctor.free_host_memory", lambda: host_gib << 30)
    result = CliRunner().invoke(app, ["doctor", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == code
    assert f"Host memory {verdict}: it needs 8.0 GiB while it loads" in " ".join(result.output.split())
