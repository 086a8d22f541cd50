"""ONNX's own tests of single nodes, through `tg.compile`, wherever ONNX Runtime passes them.

Most of them feed weights, axes and shapes as inputs, which keeps a node with the host. So each case runs
a second time with all inputs but the first made constant.

By default this takes a few cases of each operator that has a lowering. TENSORGRAFT_TEST_ALL=1 takes every
case of every operator; add `-s` to see how many ran in kernels, and why the others did not.
"""

import functools
import importlib
import os
import pkgutil
import random
import re
import warnings
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as suite

import tensorgraft as tg
from tensorgraft.ir.lowering import LOWERINGS
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir.checks import outlined

EVERYTHING = bool(os.environ.get("TENSORGRAFT_TEST_ALL"))
SAMPLE = 3

LOWERED = {op.lower() for op in LOWERINGS} | {"batchnorm", "instancenorm", "upsample"}
MODULES = [
    module.name
    for module in pkgutil.iter_modules(suite.__path__)
    if EVERYTHING or module.name.replace("_", "") in LOWERED
]


@functools.cache
def cases(module):
    """Importing a module makes its cases. Making all of them at once would take a minute."""
    known = len(suite._NodeTestCases)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module(f"{suite.__name__}.{module}")
    passed = [case for case in suite._NodeTestCases[known:] if host_passes(case, case.model, feeds(case))]
    return passed if EVERYTHING else random.Random(0).sample(passed, min(SAMPLE, len(passed)))


def host_passes(case, model, inputs):
    try:
        assert_passes(case, models.run(runnable(model), inputs).values())
    except Exception:
        return False
    return True


def runnable(model):
    """The onnx package may write a newer file format than ONNX Runtime reads."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.ir_version = min(model.ir_version, 10)
    return model


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def feeds(case):
    return {
        value.name: plain(data)
        for value, data in zip(case.model.graph.input, case.data_sets[0][0], strict=True)
    }


def forms(case):
    """The model and its inputs as given, and with constants if ONNX Runtime passes that too."""
    inputs = feeds(case)
    yield case.model, inputs
    if len(inputs) > 1 and all(isinstance(value, np.ndarray) for value in inputs.values()):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        first, *others = inputs.items()
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in others)
        del model.graph.input[1:]
        if host_passes(case, model, dict([first])):
            yield model, dict([first])


def assert_passes(case, outputs):
    def compare(actual, expected):
        if expected is None:
            assert actual is None
        elif isinstance(expected, list):
            for pair in zip(actual, expected, strict=True):
                compare(*pair)
        elif expected.dtype.kind == "f":
            # Layers store float16 where the model says so, and ONNX Runtime keeps float32 between nodes.
            rtol = case.rtol * (2 if expected.dtype == np.float16 else 1)
            np.testing.assert_allclose(actual, expected, rtol, case.atol, err_msg=case.name, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=case.name, strict=True)

    compare(list(outputs), [plain(value) for value in case.data_sets[0][1]])


@pytest.fixture(scope="module")
def tally():
    counts = Counter()
    yield counts
    print("", *(f"{count} {what}" for what, count in sorted(counts.items())), sep="\n")


@pytest.mark.parametrize("device", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("module", MODULES)
def test_node_cases_pass(module, device, tally, guarded_arena):
    target = resolve(device).target if device == "cuda" else None  # no timing of tactics
    for case in cases(module):
        in_kernels = False
        for model, inputs in forms(case):
            options = {"precision": "fp32", "device": device, "target": target, "min_segment_size": 1}
            with tg.compile(model, inputs, **options) as engine:
                guarded_arena.clear()
                assert_passes(case, engine.run(inputs).values())
                if device == "cpu" and isa.chosen():
                    assert bool(guarded_arena) == bool(engine.summary().segments)
                in_kernels |= bool(engine.summary().segments) and not engine.summary().fallbacks
        tally[f"{device}: passed"] += 1
        tally[f"{device}: wholly in segments"] += in_kernels


def is_numerical(case):
    """False for strings, sequences, optionals, training and random numbers."""
    graph = ir.from_proto(case.model).graph
    ports = (*graph.inputs, *graph.outputs)
    plain = all(isinstance(x.type, ir.TensorType) and x.dtype != ir.DataType.STRING for x in ports)
    others = r"(?<!Reverse)Sequence|Optional|Random|Bernoulli|String"
    return (
        plain
        and "training" not in case.name
        and not any(re.search(others, x.op_type) for x in graph.all_nodes())
    )


@pytest.mark.skipif(not EVERYTHING, reason="it needs every case")
def test_nearly_all_numerical_cases_need_no_host_node():
    numerical, left = [case for module in MODULES for case in cases(module) if is_numerical(case)], Counter()
    for case in numerical:
        fallbacks = [
            outlined(model, inputs, min_segment_size=1).partition.fallbacks for model, inputs in forms(case)
        ]
        if all(fallbacks):
            left[fallbacks[-1][0].op, re.sub("'.*'", "a value", fallbacks[-1][0].reason)] += 1
    print("", *(f"{count} {op}: {why}" for (op, why), count in left.most_common()), sep="\n")
    print(f"{len(numerical) - left.total()} of {len(numerical)} need no host node")
    assert left.total() <= 0.05 * len(numerical)
