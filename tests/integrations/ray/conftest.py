import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def cluster():
    """A Ray of our own that speaks only on loopback. Its two GPUs are only numbers to its scheduler."""
    import ray
    from ray._private import ray_constants, services, utils
    from ray._private.accelerators import tpu

    # The folder's name is short, as it holds Unix sockets.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        patch.setenv("HOME", folder)  # where Ray keeps settings and tokens
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Without clusters, a node's address is loopback. With them, Ray asks for a route to public DNS.
        patch.setenv(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "0")
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
        # Even with the dashboard and usage statistics off, this server asks three clouds' metadata services.
        patch.setattr(services, "start_api_server", lambda *_, **__: ("", None))
        patch.setattr(tpu, "_get_tpu_metadata", lambda key: None)
        # The dashboard's agent then opens no port and exports nothing.
        patch.setattr(utils, "get_dashboard_dependency_error", ImportError)
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=2,
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=200 << 20,
            _temp_dir=os.fspath(Path(folder, "ray")),
            _system_config={"enable_metrics_collection": False},
        )
        try:
            yield
        finally:
            ray.shutdown()
