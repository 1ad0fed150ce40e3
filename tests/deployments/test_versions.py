"""Which deployments Serve would restart, judged by what its own build hands to its controller."""

from types import SimpleNamespace

import pytest
from ray.serve._private.build_app import build_app
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_app_code_version, get_deploy_args
from ray.serve._private.version import DeploymentVersion
from ray.serve.schema import ServeApplicationSchema

from raysponse.deployments import graph
from raysponse.deployments.cli.serve_file import IMPORT_PATH

A = {"model": "a", "defaults": {"temperature": 0.5, "top_p": 0.5}}
B = {"model": "b"}


def versions(**args):
    app_version = get_app_code_version(ServeApplicationSchema(import_path=IMPORT_PATH, args=args))
    found = {}
    for one in build_app(graph.build(args), name="app").deployments:
        sent = get_deploy_args(one.name, one._replica_config, False, False, one._deployment_config, app_version)
        info = deploy_args_to_deployment_info(**sent, app_name="app")
        found[one.name] = DeploymentVersion(info.version, info.deployment_config, info.replica_config.ray_actor_options)
    return found


@pytest.mark.parametrize(
    ("args", "restarted"),
    [
        ({"models": [A, B, {"model": "c"}]}, []),
        ({"models": [A]}, []),
        ({"models": [B, A | {"defaults": {"top_p": 0.5, "temperature": 0.5}}], "retention_days": 3}, []),
        ({"models": [A | {"autoscaling": {"min_replicas": 3}}, B]}, []),
        ({"models": [A, B | {"quantize": "int8"}]}, ["model-b"]),
        ({"models": [A | {"ray_actor_options": {"num_cpus": 2}}, B]}, ["model-a"]),
    ],
)
def test_a_model_restarts_only_for_its_own_entry(tmp_path, monkeypatch, args, restarted):
    monkeypatch.setenv("RAYSPONSE_DATA_DIR", str(tmp_path))
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: "01000000"))
    before = versions(models=[A, B])
    after = versions(**args)
    changed = [name for name in before if name in after and before[name].requires_actor_restart(after[name])]
    assert changed == [*restarted, "parser", "ingress"]
