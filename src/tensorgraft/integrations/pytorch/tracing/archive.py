"""Reading a `.pt2` file as data.

`torch.export.load` unpickles the sample inputs and some constants, evaluates the text of each symbolic size,
and executes the file's guards as Python. This reads the graph's JSON and the raw tensors, and nothing else.
"""

import inspect
import json
import math
import re
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from tensorgraft import files, limits
from tensorgraft.errors import ModelError
from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.tracing.replay import DTYPES, Replay, Unreadable, tagged
from tensorgraft.integrations.pytorch.tracing.sizes import at_least_two, plain
from tensorgraft.runtime.conditions import is_readable, size_text

_SCHEMA = 8
_SIZE = re.compile(r"L((?:\[[^]]*\]|\.\w+)+?)\.size\(\)\[(\d+)\]")  # as in L['extras']['bias'].size()[0]
_STORED = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


class Archived(torch.nn.Module):
    """Takes the program's tensors one by one, under their names in the file."""

    def __init__(
        self, program: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], device: torch.device
    ) -> None:
        super().__init__()
        module = program["graph_module"]
        self._graph, self._ranges = module["graph"], program["range_constraints"]
        self._stored: dict[str, str] = {}
        self._inputs: dict[str, Any] = {}
        for kind, spec in map(tagged, module["signature"]["input_specs"]):
            if kind in _STORED:
                self._stored[spec["arg"]["name"]] = slot = f"tensor_{len(self._stored)}"
                self.register_buffer(slot, tensors[spec[_STORED[kind]]].to(device))
            elif kind == "user_input" and "as_tensor" in spec["arg"]:
                name = spec["arg"]["as_tensor"]["name"]
                self._inputs[name] = self._graph["tensor_values"][name]
            elif kind != "constant_input":
                raise Unreadable(f"it has an input that is not a tensor ({kind})")
        self._results = list(map(tagged, module["signature"]["output_specs"]))
        self._targets = _targets(module["signature"]["input_specs"])
        self._nesting = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
        self._replay = Replay(next(iter(self._inputs.values()))["device"], device)
        self._replay.verify(self._graph)

        for name, meta in self._inputs.items():
            limits.require_tensor(_sizes(meta["sizes"]), DTYPES[meta["dtype"]].itemsize, f"Input '{name}'")
        self.example = tuple(
            torch.zeros(_sizes(meta["sizes"]), dtype=DTYPES[meta["dtype"]], device=device)
            for meta in self._inputs.values()
        )
        self.free = [
            [i for i, size in enumerate(m["sizes"]) if "as_expr" in size] for m in self._inputs.values()
        ]
        self.guards = [text for guard in program.get("guards_code", ()) for text in self._conditions(guard)]
        self.forward = _with_parameters(self._run, list(self._inputs))
        self.eval()

    def _run(self, *inputs: torch.Tensor) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True))
        for tensor, meta in zip(inputs, self._inputs.values(), strict=True):
            for size, declared in zip(tensor.shape, meta["sizes"], strict=True):
                self._keep_in_range(size, declared)
        values |= {name: getattr(self, slot) for name, slot in self._stored.items()}
        returned = []
        for (kind, spec), result in zip(self._results, self._replay.run(self._graph, values), strict=True):
            if kind == "user_output":
                returned.append(result)
            else:
                (target,) = (name for key, name in spec.items() if key != "arg")
                values[self._targets.get(target, target)].copy_(result)
        return _nested(self._nesting, iter(returned))

    def _conditions(self, guard: str) -> list[str]:
        """A guard that speaks of sizes, as a condition. One that cannot be read fixes them all."""
        fixed = {
            size_text(name, axis): size
            for name, tensor, axes in zip(self._inputs, self.example, self.free, strict=True)
            for axis, size in enumerate(tensor.shape)
            if axis in axes
        }

        def spelled(found: re.Match[str]) -> str:
            path = re.findall(r"\w+", found[1].lower())
            # An input is named for its path, but one of `**keywords` for its key alone.
            for name in filter(self._inputs.__contains__, map("_".join, (path, path[1:]))):
                text = size_text(name, int(found[2]))
                return at_least_two(text) if text in fixed else text
            return found[0]

        text, count = _SIZE.subn(spelled, plain(guard))
        if not count:
            return []
        return [text] if is_readable(text) else [f"{size} == {traced}" for size, traced in fixed.items()]

    def _keep_in_range(self, size: int, declared: Mapping[str, Any]) -> None:
        if "as_expr" in declared:
            symbol = declared["as_expr"]["expr_str"].removeprefix("Symbol('").partition("'")[0]
            bounds = self._ranges.get(symbol, {})
            if (bounds.get("min_val") or 0) > 2:  # PyTorch writes 2 for a size that has no least
                internals.assume(size >= bounds["min_val"])
            if bounds.get("max_val") is not None:
                internals.assume(size <= bounds["max_val"])


def read(path: Path, device: torch.device) -> Archived:
    """The program, with its tensors on the device."""
    try:
        with files.reading(path, limits.FILE, ModelError) as file, zipfile.ZipFile(file) as archive:
            limits.require_archive(archive, f"'{path}'")
            members = {str(PurePosixPath(name)).partition("/")[2]: name for name in archive.namelist()}
            if "models/model.json" not in members:
                raise Unreadable("it holds no exported program, or is of a format before PyTorch 2.9")

            def member(name: str) -> bytes:
                if name.endswith(".json"):
                    limits.TEXT.require(archive.getinfo(members[name]).file_size, f"'{name}' in '{path}'")
                return archive.read(members[name])

            program = json.loads(member("models/model.json"))
            if (version := program["schema_version"]["major"]) != _SCHEMA:
                raise Unreadable(f"its schema has version {version}, not {_SCHEMA}")
            limits.NODES.require(_count(program["graph_module"]["graph"], 0, f"'{path}'"), f"'{path}'")
            return Archived(program, _tensors(member, "weights") | _tensors(member, "constants"), device)
    except Unreadable as error:
        raise ModelError(
            f"Cannot read '{path}': {error}. If you trust the file, compile the module that it was made from."
        ) from None
    except (zipfile.BadZipFile, zlib.error, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"'{path}' is not a .pt2 file, or is damaged ({error!r}). Write it again with torch.export.save."
        ) from error


def _count(graph: Mapping[str, Any], depth: int, label: str) -> int:
    limits.NESTING.require(depth, label)
    limits.NODES.require(len(graph["nodes"]), label)
    bodies = (item["arg"].get("as_graph") for node in graph["nodes"] for item in node["inputs"])
    return len(graph["nodes"]) + sum(_count(body["graph"], depth + 1, label) for body in bodies if body)


def _tensors(member: Callable[[str], bytes], folder: str) -> dict[str, torch.Tensor]:
    tensors, stored, expanded = {}, {}, 0
    for name, entry in json.loads(member(f"data/{folder}/model_{folder}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise Unreadable(f"'{name}' is stored as a pickle, which could run any code")
        meta, data = entry["tensor_meta"], bytearray(member(f"data/{folder}/{entry['path_name']}"))
        dtype = DTYPES[meta["dtype"]]
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        (offset,) = _sizes([meta["storage_offset"]])
        limits.require_tensor(_sizes(meta["sizes"]), dtype.itemsize, f"Tensor '{name}'")
        stored[entry["path_name"]] = len(data)
        expanded += math.prod(_sizes(meta["sizes"])) * dtype.itemsize  # a stride of 0 repeats an element
        limits.require_growth(sum(stored.values()), expanded, f"The program, up to tensor '{name}',")
        tensors[name] = flat.as_strided(_sizes(meta["sizes"]), _sizes(meta["strides"]), offset).clone()
    return tensors


def _sizes(sizes: list[Any]) -> list[int]:
    """A free size is the one that the program was traced at."""
    return [(size["as_expr"]["hint"] if "as_expr" in size else size)["as_int"] for size in sizes]


def _targets(specs: list[Any]) -> dict[str, str]:
    """The graph's name for each stored tensor."""
    return {spec[_STORED[kind]]: spec["arg"]["name"] for kind, spec in map(tagged, specs) if kind in _STORED}


def _nested(spec: Mapping[str, Any], leaves: Iterator[Any]) -> Any:
    """Containers other than dicts and lists become tuples: finding their classes would mean importing."""
    if spec["type"] is None:
        return next(leaves)
    children = [_nested(child, leaves) for child in spec["children_spec"]]
    keys = json.loads(spec["context"]) if str(spec["context"]).startswith("[") else None
    if keys is not None and len(keys) == len(children) and all(isinstance(key, str | int) for key in keys):
        return (dict if spec["type"] == "builtins.dict" else OrderedDict)(zip(keys, children, strict=True))
    return children if spec["type"] == "builtins.list" else tuple(children)


def _with_parameters(function: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    def forward(*inputs: torch.Tensor) -> Any:
        return function(*inputs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return forward
