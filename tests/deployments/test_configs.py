"""The shipped examples, as far as they can be checked without a cloud."""

import gzip
import json
import os
import re
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config
from ray.serve.schema import ServeDeploySchema

from raysponse.deployments.cli.ray_environment import SERVE_TUNING
from raysponse.deployments.config.placement import place
from raysponse.deployments.config.schema import AppConfig, UserConfig

CONFIGS = files("raysponse.configs")


def documents(name):
    return list(yaml.safe_load_all(CONFIGS.joinpath(name).read_text()))


SERVICE = documents("kuberay.yaml")[0]
SERVE_CONFIGS = [*documents("gpu.yaml"), yaml.safe_load(SERVICE["spec"]["serveConfigV2"])]


@pytest.mark.parametrize("document", SERVE_CONFIGS)
def test_a_serve_config_is_valid_for_ray_and_for_us(document):
    (application,) = ServeDeploySchema(**document).applications
    config = AppConfig(**application.args)
    config.check()
    for deployment in application.deployments:
        if deployment.name == "ingress":
            assert len(UserConfig(**deployment.user_config).defaults_for(config)) == len(config.models)
    assert all(model.ray_actor_options["num_gpus"] for model in config.models)  # Else no GPU node would be added.


def test_the_example_for_vllm_is_valid_and_takes_eight_gpus():
    (application,) = ServeDeploySchema(**documents("vllm.yaml")[0]).applications
    config = AppConfig(**application.args)
    config.check()
    assert [place(model, config).gpus for model in config.models] == [8]


@pytest.mark.parametrize("document", [*SERVE_CONFIGS, *documents("vllm.yaml")])
def test_a_serve_config_carries_the_launchers_tuning(document):
    assert document["controller_options"]["runtime_env"]["env_vars"] == SERVE_TUNING


def test_the_launchers_config_meets_rays_schema_and_takes_none_of_its_default_commands():
    (stated,) = documents("launcher.yaml")
    schema = json.loads(files("ray").joinpath("autoscaler/ray-schema.json").read_text())
    assert list(jsonschema.Draft7Validator(schema).iter_errors(stated)) == []
    filled = prepare_config(stated)
    assert (filled["head_setup_commands"], filled["worker_setup_commands"]) == ([], [])
    assert all(node["node_config"]["ImageId"] for node in filled["available_node_types"].values())


def test_the_launchers_nodes_have_room_for_the_ingresses_of_its_serve_config():
    nodes = documents("launcher.yaml")[0]["available_node_types"].values()
    steady = sum(node["resources"].get("steady", 0) * node.get("max_workers", 1) for node in nodes)
    assert steady == SERVE_CONFIGS[0]["applications"][0]["args"]["ingress"]["autoscaling"]["max_replicas"]


def test_the_image_and_kuberay_have_the_ray_that_we_install():
    stated = SERVICE["spec"]["rayClusterConfig"]["rayVersion"]
    assert stated.split(".")[:2] == ray.__version__.split(".")[:2]
    assert f"FROM rayproject/ray:{stated}-" in CONFIGS.joinpath("Dockerfile").read_text()


def test_rays_autoscaler_sees_room_for_one_ingress_on_a_steady_pod_and_none_elsewhere():
    spec = SERVICE["spec"]["rayClusterConfig"]
    cluster = {"metadata": {"name": "raysponse", "namespace": "default"}, "spec": spec}
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert {name: group["resources"] for name, group in groups.items()} == {
        "headgroup": {"CPU": 0, "memory": 8 << 30},
        "steady": {"CPU": 4, "memory": 8 << 30, "steady": 1},
        "gpu": {"CPU": 4, "memory": 32 << 30, "GPU": 1},
    }


def test_the_docs_make_each_secret_that_kuberay_reads():
    page = (Path(__file__).parents[2] / "docs/cluster.md").read_text()
    commands = re.findall(r"create secret generic (\S+)(.*)", page.replace("\\\n", ""))
    made = {(name, key) for name, options in commands for key in re.findall(r"--from-literal=(\w+)", options)}
    read = re.findall(r"secretKeyRef: {name: (\S+), key: (\w+)}", CONFIGS.joinpath("kuberay.yaml").read_text())
    token = (SERVICE["spec"]["rayClusterConfig"]["authOptions"]["secretName"], "auth_token")  # KubeRay's own key.
    assert {*read, token} <= made


def closed(schema):
    """The schema, refusing the unknown fields that `kubectl apply` refuses."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(inner) for name, inner in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD doesn't name KubeRay's schema.")
def test_the_ray_service_meets_kuberays_schema():
    path = os.environ["KUBERAY_CRD"]
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        versions = yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]
    schemas = {f"ray.io/{version['name']}": version["schema"]["openAPIV3Schema"] for version in versions}
    validator = jsonschema.Draft7Validator(closed(schemas[SERVICE["apiVersion"]]))
    assert [f"{error.json_path}: {error.message}" for error in validator.iter_errors(SERVICE)] == []
    assert not validator.is_valid(SERVICE | {"spec": {"rayClusterConfig": {"authOption": {}}}})
