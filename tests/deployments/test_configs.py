"""The shipped examples, as far as they can be checked without a cloud."""

import json
from importlib.resources import files

import jsonschema
import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from raysponse.deployments.config.placement import place
from raysponse.deployments.config.schema import AppConfig, UserConfig

CONFIGS = files("raysponse.configs")


def documents(name):
    return list(yaml.safe_load_all(CONFIGS.joinpath(name).read_text()))


@pytest.mark.parametrize(
    "document", [*documents("gpu.yaml"), yaml.safe_load(documents("kuberay.yaml")[0]["spec"]["serveConfigV2"])]
)
def test_a_serve_config_is_valid_for_ray_and_for_us(document):
    (application,) = ServeDeploySchema(**document).applications
    config = AppConfig(**application.args)
    config.check()
    for deployment in application.deployments:
        assert len(UserConfig(**deployment.user_config).defaults_for(config)) == len(config.models)
    assert all(model.ray_actor_options["num_gpus"] for model in config.models)  # Else no GPU node would be added.


def test_the_example_for_vllm_is_valid_and_takes_eight_gpus():
    (application,) = ServeDeploySchema(**documents("vllm.yaml")[0]).applications
    config = AppConfig(**application.args)
    config.check()
    assert [place(model, config).gpus for model in config.models] == [8]


def test_the_launchers_config_meets_rays_schema():
    schema = json.loads(files("ray").joinpath("autoscaler/ray-schema.json").read_text())
    assert list(jsonschema.Draft7Validator(schema).iter_errors(*documents("launcher.yaml"))) == []


def test_kuberay_is_told_the_ray_that_we_install():
    stated = documents("kuberay.yaml")[0]["spec"]["rayClusterConfig"]["rayVersion"]
    assert stated.split(".")[:2] == ray.__version__.split(".")[:2]
