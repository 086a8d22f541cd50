"""Run a command with an H100 standing in for an older GPU.

    python benchmarks/emulate.py sm_80 python -m pytest -m gpu tests/backends
    python benchmarks/emulate.py sm_89 python benchmarks/speed.py resnet50 --batch 1 128

tensorgraft is told that the GPU has that compute capability, so it writes that target's PTX and keeps to its
shared memory. ptxas then assembles the PTX for sm_90, as the driver would on loading it. Engines that are
saved meanwhile run on neither GPU outside this script.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import triton

PTXAS = """#!/bin/sh
for argument; do
    shift
    case $argument in --gpu-name=sm_8?) argument=--gpu-name=sm_90;; esac
    set -- "$@" "$argument"
done
exec {ptxas} "$@"
"""

# Python imports this in every process that the command starts.
SITECUSTOMIZE = """from tensorgraft.runtime.cuda import driver

real, told = driver.device_attribute, {{"COMPUTE_CAPABILITY_MAJOR": 8, "COMPUTE_CAPABILITY_MINOR": {minor}}}
driver.device_attribute = lambda index, name: told[name] if name in told else real(index, name)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=["sm_80", "sm_86", "sm_89"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ptxas = Path(folder, "ptxas-as-sm90")
        ptxas.write_text(PTXAS.format(ptxas=shlex.quote(triton.knobs.nvidia.ptxas.path)))
        ptxas.chmod(0o700)
        Path(folder, "sitecustomize.py").write_text(SITECUSTOMIZE.format(minor=arguments.target[-1]))
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        # The kernel cache is keyed by the assembler's name, so these cubins never reach a real build.
        settings = {"TRITON_PTXAS_PATH": ptxas.name, "PYTHONPATH": path}
        settings["PATH"] = os.pathsep.join([folder, os.environ["PATH"]])
        return subprocess.call(arguments.command, env=os.environ | settings)


if __name__ == "__main__":
    sys.exit(main())
