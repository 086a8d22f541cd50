"""Every kernel compiles without a GPU, for Ada, Hopper and Blackwell."""

import re
from pathlib import Path

import pytest

from tensorgraft.backends.cuda import build, targets
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tests.backends.cuda import blocks, encoders, programs

pytest.importorskip("triton")

GLUON = {"tma_gemm", "warp_specialised_conv"}  # for sm_90 alone, and compiled by their own tests
CASES = [
    *blocks.KERNELS, programs.reductions, programs.products_of_activations, encoders.causal_attention,
]  # fmt: skip


def one_job_for_each_kernel(target, dtype):
    """Of that type where the kernel takes it, and otherwise of int8."""
    found = {}
    for each, case in ((each, case) for each in (dtype, "int8") for case in CASES):
        for jobs in options(build.storage_for(programs.make(case, each)), target):
            for job in jobs:
                found.setdefault(job.kernel.split(".")[1], job)
    return {name: job for name, job in found.items() if name not in GLUON}


def test_the_cases_reach_every_kernel():
    sources = "".join(path.read_text() for path in Path(build.__file__).with_name("kernels").glob("*.py"))
    launched = set(re.findall(r"\ndef (\w+)\([^)]*tactic: Tactic,\s+run: Run,?\s*\) -> None", sources))
    assert one_job_for_each_kernel(targets.find("sm_100"), "int8").keys() == launched - GLUON - {"consume"}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sm_89", "bfloat16"),
        ("sm_90", "int8"),
        ("sm_100", "int8"),
        ("sm_110", "float16"),
        ("sm_120", "int8"),
    ],
)
def test_every_kernel_compiles_and_fits(name, dtype):
    target = targets.find(name)
    texts = [
        job.description(job.tactics(target)[0]) for job in one_job_for_each_kernel(target, dtype).values()
    ]
    kernels = compile_all(texts, target)
    assert list(kernels) == texts
    assert all(kernel.code.startswith(b"\x7fELF") for kernel in kernels.values())
