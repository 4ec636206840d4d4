"""An environment in which the peers contact nothing beyond this machine.

Ray 2.55.1 has two paths to cloud metadata addresses, and turning usage statistics off closes neither:

- `usage_lib.get_cluster_config_to_report` asks them unless `~/ray_bootstrap_config.yaml` exists.
- `accelerators/tpu.py` asks Google's when it counts a TPU, and it counts any `/dev/accel*` or `/dev/vfio/N`.

It also reports that statistics are off, except in a cluster started by `ray.init`, as Flower's is.
Another version may differ, so `require_offline` refuses it until someone has read its source.
"""

import os
from importlib.metadata import version
from pathlib import Path

CHECKED_RAY_VERSION = "2.55.1"

_BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
_SETTINGS = {
    "RAY_ADDRESS": "local",  # never join a cluster that is already running
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this makes Ray's node address loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "TPU_VISIBLE_CHIPS": "",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def offline_environment(home: Path) -> dict[str, str]:
    """Prepares the temporary folder `home`, and gives the variables to add to a peer's environment."""
    (home / _BOOTSTRAP_FILE).write_text("{}\n")
    return {**_SETTINGS, "HOME": str(home), "RAY_TMPDIR": str(home)}


def require_offline() -> None:
    """Stops the process before it starts Ray in any other environment."""
    prepared = all(os.environ.get(name) == value for name, value in _SETTINGS.items())
    if not prepared or not (Path.home() / _BOOTSTRAP_FILE).is_file():
        raise SystemExit("Start Flower through run.py, which keeps Ray from asking cloud metadata addresses.")
    if version("ray") != CHECKED_RAY_VERSION:
        raise SystemExit(
            f"Ray {version('ray')} is installed, but only {CHECKED_RAY_VERSION} is known to stay offline. "
            "Install requirements.txt into the peers' environment."
        )
