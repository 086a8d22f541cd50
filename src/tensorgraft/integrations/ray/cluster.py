"""The cluster is the user's to start: Ray, left to start itself, listens and probes beyond this machine."""

import ray

from tensorgraft.errors import DeviceError


def resources() -> dict[str, float]:
    """How many of "CPU" and "GPU" the cluster has now."""
    if not ray.is_initialized():
        raise DeviceError("Ray is not running, and tensorgraft does not start it. Call ray.init first.")
    found: dict[str, float] = ray.cluster_resources()
    return {"CPU": 0, "GPU": 0} | found
