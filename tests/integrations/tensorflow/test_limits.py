import pytest

import tensorgraft as tg
from tests.capped import claim_size, memory_cap, sparse_file
from tests.integrations.tensorflow.graphs import Sandwich, graph_def, keras, layers, tf, v1

pytest.importorskip("tensorgraft.integrations.tensorflow.compile")  # before memory is capped


def refused(model, message):
    with pytest.raises(tg.ModelError, match=message), memory_cap():
        tg.compile(model, device="cpu")


def adding():
    return graph_def(lambda: v1.placeholder(tf.float32, (1,), name="x") + tf.constant([1.0], name="one"))


@pytest.mark.parametrize("name", ["a.pb", "saved_model.pb", "a.keras"])
def test_file_size(tmp_path, name):
    refused(sparse_file(tmp_path / name, 65 << 30), "bytes, past the limit")


def test_a_keras_file_that_expands(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Dense(2)]).save(tmp_path / "a.keras")
    refused(claim_size(tmp_path / "a.keras", 3 << 30), "would expand")


def test_node_count():
    definition = adding()
    definition.MergeFromString(v1.GraphDef(node=[{"op": "NoOp"}]).SerializeToString() * 1_000_000)
    refused(definition, "1,000,003 nodes")


@pytest.mark.parametrize(
    ("levels", "calls", "message"), [(31, 1, "levels of nesting"), (12, 10, "nodes, past")]
)
def test_functions_count_as_they_would_be_inlined(levels, calls, message):
    definition = adding()
    definition.node.add(name="call", op="f0")
    for level in range(levels):
        definition.library.function.add(
            signature={"name": f"f{level}"}, node_def=[{"op": f"f{level + 1}"}] * calls
        )
    refused(definition, message)


@pytest.mark.parametrize(
    ("size", "message"), [(2**40, "Node 'one'.*past the limit"), (2**29, "would expand")]
)
def test_a_constant_given_by_one_value(size, message):
    definition = adding()
    definition.node[1].attr["value"].tensor.tensor_shape.dim[0].size = size
    refused(definition, message)


def test_a_declared_input():
    refused(
        graph_def(lambda: -v1.placeholder(tf.float32, (None, 2**40), name="x")), "Node 'x'.*past the limit"
    )


def test_a_graph_does_not_read_files(tmp_path):
    (tmp_path / "private").write_text("7")

    def build():
        return v1.placeholder(tf.float32, (1,)) + tf.strings.to_number(
            tf.io.read_file(str(tmp_path / "private"))
        )

    refused(graph_def(build), "ReadFile.*any file")


def test_restoring_variables_does_not_write_files(tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    path = Sandwich().save(tmp_path / "model") / "saved_model.pb"
    model = SavedModel.FromString(path.read_bytes())
    meta = model.meta_graphs[0]
    meta.graph_def.node.extend(
        graph_def(lambda: tf.io.write_file(str(tmp_path / "made"), "", name="write")).node
    )
    next(node for node in meta.graph_def.node if node.name == meta.saver_def.restore_op_name).input.append(
        "^write"
    )
    path.write_bytes(model.SerializeToString())
    refused(path, "WriteFile.*any file")
    assert not (tmp_path / "made").exists()
