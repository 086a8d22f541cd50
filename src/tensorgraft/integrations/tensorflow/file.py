"""The file of a model that runs partly in TensorFlow: its graph, its stages and an engine for each region."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError

from tensorgraft.frontends.tensorflow.bounds import require_graph, require_no_files
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.quiet import quietly, tf
from tensorgraft.frontends.tensorflow.state import require_inference
from tensorgraft.integrations.tensorflow.calls import EngineFunction
from tensorgraft.integrations.tensorflow.stages import Stage, Staged
from tensorgraft.runtime.engine import archive, codec, file
from tensorgraft.runtime.engine.contents import Contents, Policy, damaged
from tensorgraft.runtime.engine.engine import Engine

_GRAPH, _LAYOUT, _ENGINE = "graph.pb", "stages.json", "engines/{}.tge"


@dataclass(frozen=True)
class Layout:
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    stages: tuple[Stage, ...]


def write(path: str | os.PathLike[str], staged: Staged, engines: Sequence[Engine]) -> None:
    frozen = staged.frozen
    layout = codec.encode(Layout(frozen.inputs, frozen.outputs, staged.stages), lambda field, _: field)
    members = {
        _GRAPH: frozen.definition.SerializeToString(deterministic=True),
        _LAYOUT: json.dumps(layout).encode(),
        **{_ENGINE.format(index): file.to_bytes(engine) for index, engine in enumerate(engines)},
    }
    policy = Policy({}, 1, build_at_runtime=False, fallback=False)  # each engine has its own
    archive.write(path, Contents(tuple(frozen.specs()), (), policy, (), members), archive.TENSORFLOW)


def read(path: str | os.PathLike[str], device: str) -> EngineFunction:
    members = archive.read(path, archive.TENSORFLOW).recipe_files
    try:
        layout = codec.decode(Layout, json.loads(bytes(members[_LAYOUT])), str.encode)
        frozen = Frozen(tf.compat.v1.GraphDef.FromString(members[_GRAPH]), layout.inputs, layout.outputs)
        require_graph(frozen.definition, f"'{path}'")
        require_no_files(frozen.definition.node, frozen.definition.library)
        require_inference(frozen)
        with quietly(), tf.init_scope():
            staged, inputs = Staged(frozen, layout.stages), frozen.specs()
        count = sum(stage.compiled for stage in layout.stages)
        saved = [members[_ENGINE.format(index)] for index in range(count)]
    except (DecodeError, LookupError, RecursionError, TypeError, ValueError, tf.errors.OpError) as error:
        raise damaged(path, error) from error
    regions = [file.from_bytes(bytes(data), device).run for data in saved]
    return EngineFunction(inputs, frozen, lambda _, tensors: staged(regions, tensors))
