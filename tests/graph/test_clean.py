import numpy as np
import onnx
import pytest
from onnx import helper

from tensorgraft.errors import InputError
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.signature import signature
from tensorgraft.runtime.variant import Spec
from tests import models
from tests.graph.checks import assert_same, ops, output_shape, prepared
from tests.models import to_bytes


def branch(op, *inputs, name, **attributes):
    output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    return helper.make_graph([helper.make_node(op, inputs, [name], **attributes)], name, [], [output])


def test_cleaning_is_deterministic_and_leaves_its_argument_alone():
    model = read(models.resnet(opset=11))
    before = to_bytes(model)
    assert to_bytes(clean(model)) == to_bytes(clean(model))
    assert to_bytes(model) == before


def test_surviving_values_keep_their_names_and_contents():
    proto = models.resnet()
    names = [value.name for node in clean(read(proto)).graph for value in node.outputs]
    exposed = clean(read(proto), outputs=names)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    assert_same(models.run(to_bytes(exposed), models.feeds(proto)), models.run(proto, models.feeds(proto)))


def test_nodes_get_unique_names_without_taking_anothers():
    b = models.Builder()
    x = b.input("x", (2,))
    for name in ("a", "a", "", "a_1", ""):
        x = b.op("Neg", x, name=name)
    names = [node.name for node in clean(read(b.model(x))).graph]
    assert len(set(names)) == 5 and all(names) and (names[0], names[3]) == ("a", "a_1")


def test_weights_in_constant_nodes_or_listed_as_inputs_are_constants():
    b = models.Builder()
    x = b.op("Add", b.input("x", ("N", 2)), b.op("Constant", value_floats=[1.0, 2.0]))
    weight = b.input(b.weight(2, 3), (2, 3))
    model = prepared(b.model(b.op("MatMul", x, b.op("Neg", b.op("Identity", weight)))))
    assert ops(model) == ["Add", "MatMul"]
    assert [value.name for value in model.graph.inputs] == ["x"]


def test_outputs_that_repeat_inputs_constants_or_each_other_keep_their_names():
    b = models.Builder()
    x = b.input("x", ("N", 2))
    y = b.op("Relu", x)
    folded = b.op("Neg", [1.0, 2.0])
    outputs = [
        x,
        y,
        b.op("Identity", y),
        b.op("Identity", x),
        b.op("Constant", value_int=3),
        folded,
        b.weight(2),
    ]
    prepared(b.model(*outputs, b.op("Dropout", b.op("Add", x, folded))))


def test_random_nodes_quantized_weights_and_large_fills_are_not_folded():
    b = models.Builder()
    noise = b.op("RandomNormal", shape=[2])
    dropped = b.op("Dropout", [1.0, 2.0], 0.5, True)
    weight = b.op("DequantizeLinear", b.op("QuantizeLinear", [1.0, 2.0], 0.1), 0.1)
    fill = b.op("ConstantOfShape", [1 << 20, 2])
    proto = b.model(b.op("Sum", b.input("x", (2,)), noise, dropped, weight, fill))
    assert ops(clean(read(proto))) == [node.op_type for node in proto.graph.node]


def test_constants_fold_to_what_onnx_runtime_computes():
    b = models.Builder()
    window = {
        "kernel_shape": [3, 3],
        "strides": [2, 2],
        "pads": [1] * 4,
        "ceil_mode": 1,
        "count_include_pad": 1,
    }
    pooled = b.op("AveragePool", b.weight(1, 1, 6, 6), **window)
    assert ops(prepared(b.model(b.op("Add", b.input("x", (1,)), pooled)))) == ["Add"]


def test_stale_declared_shapes_are_ignored():
    b = models.Builder()
    inner = b.op("Relu", b.input("x", ("N", 4)))
    proto = b.model(b.op("Neg", inner))
    stale = b.model(proto.graph.output[0].name)
    stale.graph.value_info.append(helper.make_tensor_value_info(inner, onnx.TensorProto.INT8, (1, 9, 9)))
    stale.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert output_shape(prepared(stale, like=proto)) == ("batch", 4)


def test_free_dimensions_without_a_real_name_are_unnamed():
    b = models.Builder()
    proto = b.model(b.op("Relu", b.input("x", (-1, None, "None", "width", 0, 3), np.float16)))
    assert signature(clean(read(proto)))[0] == (Spec("x", ("?", "?", "?", "width", 0, 3), "float16"),)


def test_functions_are_inlined():
    b = models.Builder()
    proto = b.model(b.op("Twice", b.input("x", ("N", 2)), domain="local"))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    proto.functions.append(
        helper.make_function("local", "Twice", ["a"], ["b"], body, [helper.make_opsetid("", 17)])
    )
    assert ops(prepared(proto)) == ["Add"]


def test_bodies_keep_the_outer_values_they_read():
    b = models.Builder()
    x = b.input("x", ("N", 2))
    passed, folded = b.op("Identity", b.op("Relu", x)), b.op("Neg", [1.0, 2.0])
    positive = b.op("Greater", b.op("ReduceSum", x, keepdims=0), 0.0)
    y = b.op(
        "If",
        positive,
        then_branch=branch("Add", passed, folded, name="t"),
        else_branch=branch("Identity", x, name="e"),
    )
    assert output_shape(prepared(b.model(y))) == ("batch", 2)


def test_a_branch_that_the_shapes_rule_out_is_dropped():
    b = models.Builder()
    x = b.input("x", ("N", "length"))
    single = b.op("Equal", b.op("Gather", b.op("Shape", x), [1]), [1])
    squeeze = branch("Squeeze", x, b.constant([1]), name="t")
    y = b.op("If", single, then_branch=squeeze, else_branch=branch("Identity", x, name="e"))
    proto = b.model(b.op("Relu", y))
    assert ops(prepared(proto, free=8)) == ["Relu"]
    assert ops(prepared(proto, free=1)) == ["Squeeze", "Relu"]


def test_shapes_pass_through_onnx_runtimes_own_operators():
    b = models.Builder()
    proto = b.model(b.op("Relu", b.op("Gelu", b.input("x", ("N", 4)), domain="com.microsoft")))
    assert output_shape(prepared(proto)) == ("batch", 4)


def test_a_model_is_cut_between_named_tensors():
    b = models.Builder()
    first, second = b.op(
        "Split", b.op("Exp", b.input("x", ("N", 4))), axis=1, num_outputs=2, outputs=["a", "b"]
    )
    proto = b.model(b.op("Relu", b.op("Sub", first, second, outputs=["difference"])))
    model = clean(read(proto), inputs=["b", "a"], outputs=["difference"])
    assert signature(model)[0] == (Spec("b", ("N", 2), "float32"), Spec("a", ("N", 2), "float32"))
    ones = np.ones((1, 2), np.float32)
    assert_same(models.run(to_bytes(model), {"a": 3 * ones, "b": ones}), {"difference": 2 * ones})
    with pytest.raises(InputError, match="also depend on input 'x'"):
        clean(read(proto), inputs=["a"])
    with pytest.raises(InputError, match=r"no tensor named 'diference'\. Did you mean 'difference'"):
        clean(read(proto), outputs=["diference"])
