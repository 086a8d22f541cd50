"""Every kernel compiles without a GPU, for Ada, Hopper and Blackwell."""

import functools
import re
from pathlib import Path

import numpy as np
import pytest

from tensorgraft.backends.cuda import build, targets
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tests import models
from tests.backends.cuda import blocks, encoders, programs
from tests.ir import checks

pytest.importorskip("triton")

GLUON = {
    "tma_attention",
    "tma_gemm",
    "warp_specialised_conv",
}  # for sm_90 alone, and compiled by their own tests
CASES = [
    *blocks.KERNELS, programs.reductions, programs.products_of_activations, encoders.causal_attention,
    encoders.attention_in_a_sliding_window,
]  # fmt: skip


@functools.cache
def programs_of_operators():
    """Those that reach the kernels which have no hand-built program."""
    b = models.Builder()
    boxes, scores = b.input("boxes", (1, 20, 4)), b.input("scores", (1, 20, 20))
    image = b.conv(b.input("image", (1, 3, 4, 4)), 3, 32)
    limits = {"max_output_boxes": 5, "iou_threshold": 0.5, "score_threshold": 0.1, "background_class": -1}
    weights = np.ones((1, 32, 20), np.float32), np.ones((1, 32, 8), np.float32)
    model = b.model(
        *b.op("TopK", scores, [3], outputs=2),
        *b.op("EfficientNMS_TRT", boxes, scores, domain="TRT", outputs=4, **limits),
        b.op("NonMaxSuppression", boxes, scores, [4], [0.5]),
        b.op("Transpose", b.op("NonZero", scores)),
        b.op("CumSum", b.op("Cast", scores, to=7), 1),
        b.op("InstanceNormalization", scores, b.weight(20), b.weight(20)),
        b.conv(b.op("GroupNormalization", image, b.weight(32), b.weight(32), num_groups=2), 32, 4),
        b.op("LSTM", scores, *weights, hidden_size=8),
    )
    return [
        program for _, program in checks.outlined(model, models.feeds(model), min_segment_size=1).segments
    ]


def one_job_for_each_kernel(target, dtype):
    """Of that type where the kernel takes it, and otherwise of int8."""
    found = {}
    made = [programs.make(case, each) for each in (dtype, "int8") for case in CASES]
    for program in (*made, *programs_of_operators()):
        for jobs in options(build.storage_for(program), target):
            for job in jobs:
                found.setdefault(job.kernel.split(".")[1], job)
    return {name: job for name, job in found.items() if name not in GLUON}


def test_the_cases_reach_every_kernel():
    sources = "".join(path.read_text() for path in Path(build.__file__).with_name("kernels").glob("*.py"))
    launched = set(re.findall(r"\ndef (\w+)\([^)]*tactic: Tactic,\s+run: Run,?\s*\) -> None", sources))
    others = {*GLUON, "consume", "custom"}  # the last only calls a user's kernel
    others |= {"find_spans", "index_tokens"}  # the tests of packing compile them
    assert one_job_for_each_kernel(targets.find("sm_100"), "int8").keys() == launched - others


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
