"""Starts the real Triton Inference Server on loopback. `make triton-server` installs it."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from pathlib import Path

HOME = Path(os.environ.get("TRITON_SERVER_HOME", Path(sys.prefix, "triton-server")))
SERVER = HOME / "pytriton" / "tritonserver"
STUB = SERVER / "python_backend_stubs" / "{}.{}".format(*sys.version_info) / "triton_python_backend_stub"
HOST = "127.0.0.1"


@contextlib.contextmanager
def serving(repository: Path) -> Iterator[tuple[int, int]]:
    """The HTTP and gRPC ports of a server whose models have all loaded."""
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        http_port, grpc_port = first.getsockname()[1], second.getsockname()[1]
    with tempfile.TemporaryDirectory() as backends, tempfile.TemporaryFile("w+") as log:
        shutil.copy(STUB, shutil.copytree(SERVER / "backends" / "python", Path(backends, "python")))
        environment = _environment(Path(backends, "venv"))
        options = {
            "model-repository": repository,
            "backend-directory": backends,
            "http-address": HOST,
            "http-port": http_port,
            "grpc-address": HOST,
            "grpc-port": grpc_port,
            "log-info": "false",
            "allow-metrics": "false",
        }
        command = [SERVER / "bin" / "tritonserver", *(f"--{key}={value}" for key, value in options.items())]
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + 300
                while not _is_ready(http_port):
                    if server.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise RuntimeError(f"tritonserver did not start:\n{log.read()[-4000:]}")
                    time.sleep(0.2)
                yield http_port, grpc_port
            finally:
                server.terminate()


def _environment(folder: Path) -> dict[str, str]:
    """Gives the backend this process's packages. It ignores PYTHONPATH, and takes the `python3` on PATH."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (packages / "parent.pth").write_text("\n".join(str(Path(path).absolute()) for path in sys.path))
    libraries = (
        HOME / "nvidia_pytriton.libs",
        sysconfig.get_config_var("LIBDIR"),
        os.getenv("LD_LIBRARY_PATH"),
    )
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(folder / "bin"), os.environ["PATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, libraries))),
    }


def _is_ready(port: int) -> bool:
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection,
    ):
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    return False
