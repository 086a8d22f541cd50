import numpy as np
import onnx
import pytest
from onnx import helper

from tensorgraft.errors import InputError
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.specialise import specialise
from tensorgraft.partition.onnx import host_model, partition
from tests import models
from tests.graph.checks import assert_same, prepared


def run_parts(model, parts, feeds):
    values = dict(feeds)
    for part in parts:
        host = host_model(model, part)
        values |= models.run(host.onnx, {name: values[name] for name in host.inputs})
    return {output.name: values[output.name] for output in model.graph.outputs}


def partitioned(proto, **options):
    """The partition, once its parts, run one after another, have given the model's answers."""
    model, feeds = prepared(proto), models.feeds(proto)
    result = partition(model, **options)
    assert_same(run_parts(model, result.parts, feeds), models.run(proto, feeds))
    assert not any(value.is_initializer() for part in result.parts for value in (*part.inputs, *part.outputs))
    left = {node.name for part in result.parts if not part.compiled for node in part.nodes}
    assert {fallback.node for fallback in result.fallbacks if fallback.reason} == left
    return result


def compiled(result):
    return [part.compiled for part in result.parts]


def test_a_resnet_with_a_free_batch_is_one_segment():
    assert compiled(partitioned(models.resnet())) == [True]


def test_excluding_an_operator_strands_the_stem():
    result = partitioned(models.resnet(), exclude_ops=["MaxPool"])
    assert compiled(result) == [False, True]
    assert [(fallback.op, "min_segment_size" in fallback.reason) for fallback in result.fallbacks] == [
        ("Conv", True),
        ("Relu", True),
        ("MaxPool", False),
    ]


def test_excluding_a_folded_node_excludes_the_node_that_does_its_work():
    result = partitioned(models.resnet(), exclude_nodes=["batchnormalization1"])
    assert [(fallback.node, fallback.reason) for fallback in result.fallbacks] == [
        ("conv0", "excluded by name")
    ]


def test_a_name_selects_every_node_that_had_it_and_none_if_they_are_gone():
    b = models.Builder()
    x = b.op(
        "Relu", b.op("Relu", b.op("Identity", b.input("x", (2, 2)), name="gone"), name="twin"), name="twin"
    )
    model = clean(read(b.model(x)))
    assert len(partition(model, exclude_nodes=["twin"]).fallbacks) == 2
    assert not partition(model, exclude_nodes=["gone"]).fallbacks


@pytest.mark.parametrize(
    ("options", "hint"),
    [({"exclude_nodes": ["maxpol3"]}, "maxpool3"), ({"exclude_ops": ["Maxpool"]}, "MaxPool")],
)
def test_an_exclusion_that_matches_nothing_gets_a_suggestion(options, hint):
    with pytest.raises(InputError, match=f"Did you mean '{hint}'"):
        partition(prepared(models.resnet()), **options)


def test_nodes_with_and_without_the_batch_share_a_segment():
    b = models.Builder()
    result = partitioned(
        b.model(b.op("Relu", b.input("x", ("N", 4))), b.op("Relu", b.input("table", (2, 4))))
    )
    assert compiled(result) == [True]


def test_a_constant_is_shared_across_parts():
    b = models.Builder()
    weight = b.weight(4)
    y = b.op("Add", b.op("Mul", b.op("Add", b.input("x", ("N", 4)), weight), weight), weight)
    assert compiled(partitioned(b.model(y), exclude_ops=["Mul"], min_segment_size=1)) == [True, False, True]


def test_outputs_that_are_constants_or_inputs_come_out():
    b = models.Builder()
    x, weight = b.input("x", ("N", 4)), b.weight(4)
    partitioned(
        b.model(x, weight, b.op("Add", x, weight), b.op("Neg", weight), b.op("Identity", x)),
        min_segment_size=1,
    )


def test_a_loop_gets_the_outer_values_its_body_reads():
    b = models.Builder()
    x = b.input("x", ("N", 4))
    info, kind = helper.make_tensor_value_info, onnx.TensorProto
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["go"], ["again"]),
            helper.make_node("Sum", ["old", b.op("Relu", x), b.weight(4)], ["new"]),
        ],
        "body",
        [info("step", kind.INT64, ()), info("go", kind.BOOL, ()), info("old", kind.FLOAT, None)],
        [info("again", kind.BOOL, ()), info("new", kind.FLOAT, None)],
    )
    assert compiled(partitioned(b.model(b.op("Loop", 3, True, x, body=body)), min_segment_size=1)) == [
        True,
        False,
    ]


def test_sequences_and_strings_pass_between_host_parts():
    b = models.Builder()
    x = b.input("x", ("N", 4))
    sequence, text = b.op("SequenceConstruct", x, x), b.op("Cast", x, to=onnx.TensorProto.STRING)
    y = b.op("Relu", b.op("Cast", text, to=onnx.TensorProto.FLOAT))
    joined = b.op("ConcatFromSequence", b.op("SequenceInsert", sequence, y), axis=1)
    both = b.op("Concat", text, b.op("Cast", y, to=onnx.TensorProto.STRING), axis=1)
    assert compiled(partitioned(b.model(joined, both), min_segment_size=1)) == [False, True, False]


def test_a_model_whose_opset_cannot_be_upgraded_stays_in_the_host():
    b = models.Builder(opset=9)
    y = b.op("Relu", b.op("Upsample", b.input("x", ("N", 1, 2, 2)), [1.0, 1.0, 2.0, 2.0]))
    assert all(
        "opset 9" in fallback.reason for fallback in partitioned(b.model(y), min_segment_size=1).fallbacks
    )


def test_the_stored_traps_give_their_values(shared):
    for folder in sorted((shared / "cases" / "onnx-traps").iterdir()):
        stored = dict(np.load(folder / "io.npz"))
        feeds = {key.removeprefix("in:"): array for key, array in stored.items() if key.startswith("in:")}
        model = specialise(clean(read(folder / "model.onnx")), {name: x.shape for name, x in feeds.items()})
        for index, actual in enumerate(run_parts(model, partition(model).parts, feeds).values()):
            np.testing.assert_allclose(
                actual, stored[f"out:{index}"], rtol=1e-4, atol=1e-4, err_msg=folder.name
            )
