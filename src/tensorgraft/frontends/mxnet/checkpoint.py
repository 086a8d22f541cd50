"""Finding a model's two files from the path of either, and reading them."""

import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from tensorgraft import files, limits
from tensorgraft.errors import ModelError
from tensorgraft.frontends.mxnet.convert import convert
from tensorgraft.frontends.mxnet.params import parse_params
from tensorgraft.frontends.mxnet.symbol import Malformed, parse_symbol

log = logging.getLogger(__name__)

Parsed = TypeVar("Parsed")


def read(path: Path, outputs: Sequence[str] | None = None) -> ir.Model:
    """`path` is `<prefix>-<epoch>.params`, or `<prefix>-symbol.json` for the newest epoch beside it."""
    if path.suffix.lower() == ".params":
        params_path = path
        arrays = _load(path, "parameter", parse_params)
        symbol = _load(_symbol_beside(path), "symbol", parse_symbol)
    else:
        symbol = _load(path, "symbol", parse_symbol)
        params_path = _newest_params(path)
        log.info("Reading the parameters in '%s'.", params_path)
        arrays = _load(params_path, "parameter", parse_params)
    return convert(symbol, arrays, params_path, outputs)


def _symbol_beside(params: Path) -> Path:
    prefixes = re.sub(r"-[0-9]+$", "", params.stem), params.stem
    paths = [params.with_name(prefix + ending) for prefix in prefixes for ending in ("-symbol.json", ".json")]
    if found := next(filter(Path.exists, paths), None):
        return found
    raise ModelError(f"'{params}' holds only weights. Put their graph, '{paths[0].name}', beside it.")


def _newest_params(symbol: Path) -> Path:
    prefix = symbol.stem.removesuffix("-symbol")
    pattern = re.compile(rf"{re.escape(prefix)}(?:-([0-9]+))?\.params")
    matches = filter(None, (pattern.fullmatch(path.name) for path in symbol.parent.glob("*.params")))
    if newest := max(matches, key=lambda match: (int(match[1] or -1), match[0]), default=None):
        return symbol.with_name(newest[0])
    raise ModelError(
        f"'{symbol}' holds only the graph. Put its weights beside it, named as in '{prefix}-0000.params'."
    )


def _load(path: Path, kind: str, parse: Callable[[bytes], Parsed]) -> Parsed:
    if not path.exists():
        raise ModelError(f"The {kind} file '{path}' does not exist. Check the path.")
    data = files.read(path, limits.TEXT if kind == "symbol" else limits.FILE, ModelError)
    try:
        return parse(data)
    except Malformed as error:
        raise ModelError(
            f"Cannot read '{path}' as an MXNet {kind} file: {error}. Export or download it again."
        ) from None
