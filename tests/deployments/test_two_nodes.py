"""Two apps that share a store, built on a worker, while only the head node has the secrets."""

import pytest

from raysponse.core.errors import StartupError
from raysponse.deployments.config.installation import Installation
from raysponse.deployments.config.nodes import check_agreement
from raysponse.deployments.config.schema import AppConfig
from support.nodes import ray_nodes
from support.scripted import wait_until

KEY = {"authorization": "Bearer the-heads-key"}
ON_WORKER = [{"name": "parser", "ray_actor_options": {"num_cpus": 0, "label_selector": {"role": "worker"}}}]


def application(nodes, name, **args):
    models = [{"model": str(nodes.model), "name": "main", "device": "cpu"}]
    return {"name": name, "route_prefix": f"/{name}", "args": {"models": models, **args}, "deployments": ON_WORKER}


def url(nodes, path):
    return nodes.http.base_url.copy_with(path=path)


def status_once_settled(nodes, name):
    wait_until(lambda: nodes.application(name)["status"] in ("RUNNING", "DEPLOY_FAILED"), 180, 0.25)
    return nodes.application(name)


@pytest.fixture(scope="module")
def heads_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("head")


@pytest.fixture(scope="module")
def nodes(heads_folder):
    variables = {"RAYSPONSE_API_KEY": "team=the-heads-key", "RAYSPONSE_DATA_DIR": str(heads_folder)}
    with ray_nodes(worker_count=1, head_variables=variables) as nodes:
        nodes.deploy_all([application(nodes, "brief", retention_days=1e-5), application(nodes, "lasting")])
        for name in ("brief", "lasting"):
            settled = status_once_settled(nodes, name)
            assert settled["status"] == "RUNNING", settled["message"]
        yield nodes


def test_the_heads_secrets_hold_wherever_the_build_runs(nodes, heads_folder):
    models = url(nodes, "/lasting/v1/models")
    assert [nodes.http.get(models, headers=headers).status_code for headers in ({}, KEY)] == [401, 200]
    assert nodes.http.get(url(nodes, "/lasting/health")).status_code == 200
    for name in ("store.db", "encryption.key"):
        assert ((heads_folder / name).exists(), (nodes.folder / name).exists()) == (True, False)


def test_one_apps_retention_spares_the_others_responses(nodes):
    def create(name):
        return nodes.http.post(url(nodes, f"/{name}/v1/responses"), json={"input": "SAY Hi"}, headers=KEY).json()["id"]

    def status(id):
        return nodes.http.get(url(nodes, f"/lasting/v1/responses/{id}"), headers=KEY).status_code

    older = create("lasting")
    newer = create("brief")
    wait_until(lambda: status(newer) == 404, 60, 0.25)
    assert status(older) == 200


def test_a_worker_that_disagrees_with_the_head_stops_the_start(nodes):
    nodes.add_worker({"RAYSPONSE_API_KEY": "team=another-key"})
    with pytest.raises(StartupError, match="RAYSPONSE_API_KEY differs between the head node and the node"):
        nodes.call(Installation.of, AppConfig(models=[{"model": "any"}]))
    with pytest.raises(StartupError, match="but not on a head without keys"):
        nodes.call(check_agreement, {}, "a head without keys")
