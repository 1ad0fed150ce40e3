"""The cluster of "Your own machines" in docs/cluster.md, started by that page's own commands."""

import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import yaml
from tenacity import retry, retry_if_exception_message, stop_after_attempt

from cluster.hosts import ADDRESSES, Host
from support.checkpoints import CAPABLE, write_checkpoint
from support.scripted import wait_until

ROOT = Path(__file__).parents[2]
MODEL = "model-main"
STAGES = ("ingress", "parser", MODEL)
WORKERS = ("one", "other")
SETTLE_S = 360
SLOW_START = "(?s).*timed out during startup"  # Ray gives a node's agents 15 s, which busy cores can miss.


def commands(heading):
    """The first shell block under a heading."""
    page = (ROOT / "docs/cluster.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


def reciting_config(folder):
    """configs/gpu.yaml, with the reciter as its one model, and no more replicas than two workers hold."""
    model = write_checkpoint(folder, CAPABLE).folder
    (model / "model.safetensors").touch()
    config = yaml.safe_load((ROOT / "configs/gpu.yaml").read_text())
    (application,) = config["applications"]
    application["import_path"] = "support.reciting_app:build"
    args = application["args"]
    args["models"] = [args["models"][0] | {"model": str(model), "name": "main"}]
    for stage in (args["ingress"], args["parser"], *args["models"]):
        stage["autoscaling"]["max_replicas"] = len(WORKERS)
    (ingress,) = [deployment for deployment in application["deployments"] if deployment["name"] == "ingress"]
    ingress["user_config"] = {"defaults": {"main": {"max_output_tokens": 2000}}}
    return config


class Cluster:
    def __init__(self, folder, variables):
        self._folder = folder
        self.hosts = {}
        self.config = reciting_config(folder / "model")
        skeleton = folder / "skeleton"
        (skeleton / "configs").mkdir(parents=True)
        (skeleton / "ray_bootstrap_config.yaml").write_text("{}\n")  # Else a head asks cloud metadata addresses.
        script = commands("Secrets for machines") + "echo $KEY; source ~/raysponse-secrets/env; echo $RAY_AUTH_TOKEN"
        shell = {"PATH": os.environ["PATH"], "HOME": str(skeleton), **variables}
        self.key, self._token = subprocess.check_output(["bash", "-euc", script], env=shell, text=True).split()
        self._variables = variables | {
            "HEAD_IP": ADDRESSES["head"],
            "KEY": self.key,
            "PYTHONPATH": str(ROOT / "tests"),
            "HF_HUB_OFFLINE": "1",
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "30",  # The hosts share this machine's cores, and start slowly.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
        }

    @retry(retry=retry_if_exception_message(match=SLOW_START), stop=stop_after_attempt(3), reraise=True)
    def start(self, name):
        """Boot a machine, or boot it again with nothing of its past."""
        if name in self.hosts:
            self.hosts[name].kill()
        hardware = {} if name == "head" else {"CPU": 1, "GPU": 1}  # Ray takes our word for it.
        variables = self._variables | {"RAY_OVERRIDE_RESOURCES": json.dumps(hardware)}
        self.hosts[name] = Host(name, self._folder, variables)
        self.follow(name, "On the head" if name == "head" else "On each worker")

    def follow(self, name, heading):
        return self.hosts[name].run(commands("On every machine") + commands(heading))

    def deploy(self):
        (self.hosts["head"].disk / "configs/gpu.yaml").write_text(yaml.safe_dump(self.config))
        self.follow("head", "Deploy")

    def application(self):
        """From the dashboard, which listens on the head's loopback. Empty while that has no answer."""
        url = "http://127.0.0.1:8265/api/serve/applications/"
        answer = self.hosts["head"].run(f"curl -s -m 20 -H 'Authorization: Bearer {self._token}' {url} || true")
        with suppress(ValueError, KeyError):
            return json.loads(answer)["applications"]["raysponse"]
        return {"status": "UNKNOWN", "deployments": {}}

    def wait_until_whole(self, gone=()):
        """Until each worker runs one replica of each stage, and none is among `gone`. Returns ids by deployment."""
        seen = {}

        def is_whole():
            application = self.application()
            assert application["status"] != "DEPLOY_FAILED", application["message"]
            seen.update({name: one["replicas"] for name, one in application["deployments"].items()})
            replicas = [replica for name in application["deployments"] for replica in seen[name]]
            return (
                application["status"] == "RUNNING"
                and all(one["state"] == "RUNNING" and one["replica_id"] not in gone for one in replicas)
                and all(_addresses(seen[name]) == [ADDRESSES[one] for one in WORKERS] for name in STAGES)
                and all(map(_answers, WORKERS))
            )

        wait_until(is_whole, SETTLE_S, pause_s=2)
        return {name: {one["replica_id"] for one in replicas} for name, replicas in seen.items()}

    def replicas_on(self, name):
        replicas = [one for each in self.application()["deployments"].values() for one in each["replicas"]]
        return {one["replica_id"] for one in replicas if one.get("node_ip") == ADDRESSES[name]}

    def stop(self):
        for host in self.hosts.values():
            host.kill()


def _addresses(replicas):
    return sorted(replica["node_ip"] for replica in replicas)


def _answers(name):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{ADDRESSES[name]}:8000/health", trust_env=False).is_success
