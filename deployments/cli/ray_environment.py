"""The environment for a Ray of our own on this machine, which calls out to nothing. Apply it before importing Ray."""

import os
import site
from pathlib import Path

import platformdirs
from huggingface_hub import constants as hub

from ..config.environment import DATA_FOLDER_VARIABLE, data_folder

# For Serve's controller and proxies. Without our launcher, a config's `controller_options` must carry them.
SERVE_TUNING = {
    "RAY_worker_niceness": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(256 << 20),
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",  # A proxy would hand each chunk between two threads.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # Busy cores are not a slow network.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",  # An idle cluster then takes a third less CPU.
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
}


def local_ray_environment(home: Path | None = None) -> dict[str, str]:
    home = home or platformdirs.user_state_path("raysponse")
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Only this file in its home stops Ray's head from asking the cloud metadata addresses who it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    overridable = {
        "RAY_AUTH_SKIP_METRICS": "1",  # Else Prometheus would need the token, which also runs code.
        **SERVE_TUNING,
        "PYTHONWARNINGS": "ignore:This API is deprecated",  # Ray warns of its own calls.
        "REPORTER_UPDATE_INTERVAL_MS": "15000",  # The dashboard's survey of every process.
    }
    return {
        **{name: os.environ.get(name, value) for name, value in overridable.items()},
        "HOME": str(home),
        "HF_HOME": hub.HF_HOME,  # These would move with HOME.
        DATA_FOLDER_VARIABLE: str(data_folder()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Else Ray opens a socket to the internet to learn its address.
    }
