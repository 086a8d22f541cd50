"""Reading one signature of a SavedModel.

The graph is read as TensorFlow Serving reads it. `tf.saved_model.load` rebuilds the Python objects too, and
fails on many that Keras 2 wrote.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorgraft import files, limits, sources
from tensorgraft.errors import InputError, ModelError
from tensorgraft.frontends.tensorflow.bounds import require_graph, require_no_files
from tensorgraft.frontends.tensorflow.frozen import Frozen, cpu_session, upstream
from tensorgraft.frontends.tensorflow.library import all_nodes, with_own_functions
from tensorgraft.frontends.tensorflow.quiet import loader, problem, tf
from tensorgraft.frontends.tensorflow.source import SAVED_MODEL_FILES, SavedModel, is_saved_model
from tensorgraft.frontends.tensorflow.state import VARIABLES, require_no_writes
from tensorgraft.frontends.tensorflow.variables import freeze

_CHOOSE = "Choose with `tensorgraft.tensorflow.SavedModel(path, {}=...)`, or `--{}` on the command line."


def read(source: SavedModel) -> Frozen:
    path = Path(source.path).absolute()
    folder = path.parent if path.name in SAVED_MODEL_FILES else path
    meta = _tagged(_parse(folder), source)
    require_graph(meta.graph_def, f"'{source.path}'")
    if restore := meta.saver_def.restore_op_name:
        require_no_files(upstream(meta.graph_def, [restore], (), control=True), meta.graph_def.library)
    signature = _signature(meta, source)
    inputs, outputs = _ports(signature.inputs), _ports(signature.outputs)
    nodes = upstream(meta.graph_def, outputs.values(), inputs.values(), control=True)
    require_no_writes(nodes, meta.graph_def.library)

    whole = Frozen(meta.graph_def, inputs, outputs)
    values = _restore(whole.graph, meta.saver_def, nodes, folder)
    part = whole.part(inputs | {tensor: tensor for tensor in values}, outputs)
    definition = with_own_functions(part.definition)
    # A loop passes a variable on as a scalar handle and, once that is frozen, as the whole array.
    for node in all_nodes(definition.node, definition.library):
        if node.op == "While":
            node.attr.pop("_output_shapes", None)
    with tf.device("/CPU:0"):
        held = [
            tf.Variable(v) if whole.tensor(name).dtype == tf.resource else v for name, v in values.items()
        ]

    def call(*arguments: Any) -> Any:
        given = dict(zip(part.inputs.values(), (*arguments, *map(_captured, held)), strict=True))
        return tf.import_graph_def(definition, given, list(part.outputs.values()), name="")

    specs = [tf.TensorSpec(signature.inputs[n].tensor_shape, signature.inputs[n].dtype) for n in inputs]
    function = tf.function(call, autograph=False).get_concrete_function(*specs)
    return freeze(function, list(inputs), list(outputs))


def _captured(value: Any) -> Any:
    """A variable's handle, or a constant, as a tensor of the function being traced."""
    if not isinstance(value, tf.Variable):
        return tf.constant(value)
    tf.compat.v1.get_default_graph().watch_variable(value)
    return tf.convert_to_tensor(value.handle)


def _parse(folder: Path) -> Sequence[Any]:
    if not is_saved_model(folder):
        raise ModelError(f"'{folder}' is not a SavedModel: it holds no saved_model.pb. Check the path.")
    sources.note(*folder.glob("variables/*"), *folder.glob("assets/*"), folder / "fingerprint.pb")
    for path in filter(Path.is_file, (folder / name for name in SAVED_MODEL_FILES)):
        with files.reading(path, limits.PROTOBUF, ModelError):
            pass  # TensorFlow reads it, once it is known to be fit
    try:
        graphs: Sequence[Any] = loader.parse_saved_model(str(folder)).meta_graphs
    except OSError:
        graphs = ()
    if not graphs:
        raise ModelError(
            f"The saved_model.pb in '{folder}' is truncated or damaged. Export or download it again."
        )
    return graphs


def _tagged(graphs: Sequence[Any], source: SavedModel) -> Any:
    by_tags = {frozenset(meta.meta_info_def.tags): meta for meta in graphs}
    if source.tags is None and len(graphs) == 1:
        return graphs[0]
    tags = "serve" if source.tags is None else source.tags
    wanted = frozenset(tags.split(",") if isinstance(tags, str) else tags)
    if wanted not in by_tags:
        raise InputError(
            f"'{source.path}' has no graph with the tags {sorted(wanted)}; it has "
            f"{' and '.join(str(sorted(known)) for known in by_tags)}. {_CHOOSE.format('tags', 'tag')}"
        )
    return by_tags[wanted]


def _signature(meta: Any, source: SavedModel) -> Any:
    names = sorted(name for name in meta.signature_def if not name.startswith("__saved_model_"))
    if not names:
        raise ModelError(f"'{source.path}' has no signatures. Save it again with `signatures=`.")
    wanted = source.signature or (names[0] if len(names) == 1 else "serving_default")
    if wanted not in names:
        raise InputError(
            f"'{source.path}' has no signature '{wanted}'; it has {', '.join(map(repr, names))}. "
            + _CHOOSE.format("signature", "signature")
        )
    return meta.signature_def[wanted]


def _ports(tensors: Mapping[str, Any]) -> dict[str, str]:
    """A signature's tensors in natural order (output_2 before output_10), since it stores no order."""
    for name, tensor in tensors.items():
        if not tensor.name:
            raise ModelError(f"'{name}' is a sparse or ragged tensor. Export a signature of dense ones.")
    names = sorted(tensors, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    return {name: tensors[name].name for name in names}


def _restore(graph: Any, saver: Any, nodes: Sequence[Any], folder: Path) -> dict[str, Any]:
    """The values of the variables among the nodes, by tensor name. The model's initialisers are not run."""
    reads = {}
    with graph.as_default():
        for node in (node for node in nodes if node.op in VARIABLES):
            tensor = graph.get_tensor_by_name(f"{node.name}:0")
            reads[tensor.name] = tensor
            if tensor.dtype == tf.resource:
                reads[tensor.name] = tf.raw_ops.ReadVariableOp(resource=tensor, dtype=node.attr["dtype"].type)
    if not reads or not saver.restore_op_name:
        return {}
    with cpu_session(graph) as session:
        try:
            session.run(
                saver.restore_op_name, {saver.filename_tensor_name: str(folder / "variables" / "variables")}
            )
            return dict(session.run(reads))
        except tf.errors.OpError as error:
            raise ModelError(
                f"The files in '{folder / 'variables'}' are missing, truncated or damaged: {problem(error)}. "
                "Export or download the model again."
            ) from error
