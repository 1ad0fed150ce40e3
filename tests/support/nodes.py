"""A Ray cluster of several nodes on loopback. Its driver has a process of its own, for the sake of its environment."""

import asyncio
import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil

from raysponse.deployments.cli.ray_environment import local_ray_environment
from support.checkpoints import CAPABLE, write_checkpoint
from support.cluster import PATIENCE_S, free_port
from support.scripted import wait_until
from support.wire import read_events

# Ray takes our word for the GPU.
WORKER = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 80 << 20}


class Driver:
    def __init__(self, folder, port, tracing, head_variables, worker_count):
        os.environ["RAYSPONSE_DATA_DIR"] = str(folder)
        os.environ.update(local_ray_environment(folder / "home"))
        os.environ.update(
            PYTHONPATH=os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
            RAY_TMPDIR=str(folder),
            RAY_ENABLE_AUTO_CONNECT="0",
            RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S="1",
            RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S="1",
            RAY_metrics_report_interval_ms="2000",
            RAY_SERVE_STATUS_GAUGE_REPORT_INTERVAL_S="1",  # So that each report holds the health gauges.
        )
        import ray
        from ray.cluster_utils import Cluster
        from ray.serve._private.api import serve_start
        from ray.serve.schema import TracingConfig

        head = WORKER | {
            "num_cpus": 0,
            "num_gpus": 0,
            "no_monitor": True,
            "include_log_monitor": False,
            "include_dashboard": False,
        }  # As KubeRay's.
        with patch.dict(os.environ, head_variables):
            self.cluster = Cluster(initialize_head=True, head_node_args=head)
        self.workers = []
        for _ in range(worker_count):
            self.add_worker({})
        ray.init(self.cluster.address, namespace="serve", log_to_driver=False)
        self.client = serve_start(
            http_options={"host": "127.0.0.1", "port": port},
            proxy_location="HeadOnly",
            global_tracing_config=TracingConfig(enabled=tracing, sampling_ratio=1),
        )

    def add_worker(self, variables):
        with patch.dict(os.environ, variables):
            self.workers.append(self.cluster.add_node(**WORKER, labels={"role": "worker"}))

    def deploy(self, args, deployments):
        self.deploy_all([{"args": args, "deployments": deployments}])

    def deploy_all(self, applications):
        from ray.serve.schema import ServeDeploySchema

        ours = [{"import_path": "support.reciting_app:build"} | application for application in applications]
        self.client.deploy_apps(ServeDeploySchema(applications=ours))

    def application(self, name="default"):
        return self.client.get_serve_details()["applications"][name]

    def call(self, function, *arguments):
        """In a process that is connected to the cluster."""
        return function(*arguments)

    def ask_each(self, deployment, method):
        from ray import serve

        async def ask():
            return await serve.get_deployment_handle(deployment, "default").broadcast(method).results_async()

        return asyncio.run(ask())

    def metrics_urls(self):
        import ray

        return [f"http://127.0.0.1:{node['MetricsExportPort']}/metrics" for node in ray.nodes() if node["Alive"]]

    def kill_node(self, node_id):
        self.cluster.remove_node(next(one for one in self.workers if one.node_id == node_id), allow_graceful=False)


def _start(*arguments):
    global driver
    driver = Driver(*arguments)
    return os.getpid()


def _call(method, *arguments):
    return getattr(driver, method)(*arguments)


class Nodes:
    def __init__(self, folder, pool, port):
        self.folder = folder
        self.model = write_checkpoint(folder / "model", CAPABLE).folder
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=PATIENCE_S, limits=httpx.Limits())
        (self.model / "model.safetensors").touch()
        self._pool = pool

    def __getattr__(self, method):
        return partial(lambda *arguments: self._pool.submit(_call, method, *arguments).result())

    def replicas(self, deployment, states=("RUNNING",)):
        """Those in one of these states whose process lives."""
        return _replicas(self.application(), deployment, states)

    def pids(self, deployment):
        """Of those that serve. A replica has applied a new `user_config` before Serve stops calling it UPDATING."""
        return {replica["pid"] for replica in self.replicas(deployment, ("RUNNING", "UPDATING"))}

    def wait_for(self, counts):
        def has_counts():
            application = self.application()
            return all(len(_replicas(application, name, ["RUNNING"])) == count for name, count in counts.items())

        wait_until(has_counts, PATIENCE_S, 0.25)

    def is_serving(self):
        with suppress(httpx.TransportError):
            return self.http.get("/models").is_success

    def last_to_prefill(self):
        return int(max(self.model.glob("*.busy"), key=lambda file: file.stat().st_mtime_ns).stem)

    def events(self, **fields):
        with self.http.stream("POST", "/responses", json={"stream": True, "seed": 1, **fields}) as reply:
            yield from read_events(reply)


def _replicas(application, deployment, states):
    replicas = application["deployments"].get(deployment, {}).get("replicas", [])
    return [one for one in replicas if one["state"] in states and lives(one["pid"])]


def lives(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@contextmanager
def ray_nodes(worker_count, head_variables=(), tracing=False):
    folder = Path(tempfile.mkdtemp(prefix="r"))  # Ray's sockets need a short path.
    port = free_port()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        process = psutil.Process(pool.submit(os.getpid).result())
        try:
            pool.submit(_start, folder, port, tracing, head_variables, worker_count).result()
            yield Nodes(folder, pool, port)
        finally:
            for one in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    one.kill()
            shutil.rmtree(folder, ignore_errors=True)
