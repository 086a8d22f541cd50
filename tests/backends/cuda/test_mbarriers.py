"""An mbarrier that no partition uses shares its memory with a buffer, which preemption then corrupts."""

import re

import pytest

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tests.backends.cuda import blocks, programs, test_long_attention, test_tma_gemm

triton = pytest.importorskip("triton")
HOPPER = targets.find("sm_90")


@pytest.mark.parametrize(
    ("case", "dtype", "workload"),
    [
        (test_tma_gemm.product_of_one_step, "float16", "cooperative"),
        (test_tma_gemm.gated_unit_of_ragged_width, "int8", "ping-pong.*gated"),
        (test_long_attention.padding_by_a_moderate_number, "float16", "attention"),
        (blocks.bottleneck_with_a_shortcut, "int8", "then"),
    ],
)
def test_every_mbarrier_lives_as_long_as_the_partitions(case, dtype, workload, monkeypatch, tmp_path):
    from tensorgraft.backends.cuda.kernels.serve import compile_kernel

    jobs = (job for start in options(Storage(programs.make(case, dtype)), HOPPER) for job in start)
    job = next(job for job in jobs if job.optional and re.search(workload, job.workload({})))
    compile_, compiled = triton.compile, []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton, "compile", lambda *given: compiled.append(compile_(*given)) or compiled[-1])
    with triton.knobs.runtime.scope():
        compile_kernel(job.description(job.tactics(HOPPER)[0]), HOPPER.name)

    ir = compiled[0].asm["ttgir"]
    barriers = re.findall(r"(%\w+) = ttg\.local_alloc .*x1xi64", ir)
    assert barriers
    assert set(barriers) <= set(re.search(r"ttg\.warp_specialize\((.*?)\)", ir)[1].split(", "))
