"""The GPU's side of `backends.non_finite`: a flag for each sample, set and read in epilogues.

A thread that meets a non-finite value writes the complement of its index into the sample's flag. Flags lie in
the arena, so they start as garbage. Where a check has a `source`, the index is an offset into that input, and
the reader looks there: garbage can only point at a finite value, so nothing has to clear the flags. Other
checks take a launch that does.
"""

from collections.abc import Callable

from tensorgraft.backends.cuda.codegen import movement
from tensorgraft.backends.cuda.codegen.function import FormulaWriter
from tensorgraft.backends.non_finite import Check
from tensorgraft.ir.expression import RESULT, Expression, Load
from tensorgraft.ir.layer import Copy, Layer
from tensorgraft.shapes.dim import (
    Dim,
    product,
)


def test(f: FormulaWriter, layer: Layer, real: Callable[[Expression], str]) -> None:
    """Write the test of the layer's values, if they are tested. `real` gives the code of an expression."""
    for check, flags in f.storage.flags.items():
        if layer.output not in check.tested:
            continue
        if check.source is None:
            value, index, size = (
                f"tl.where(mask, {real(layer.epilogue)}, 0.0)",
                f.row(),
                f.size(_rows(f, check)),
            )
        else:  # masked loads give 0
            source, size = f.storage.program.tensors[check.source], _elements(f, check.source, check)
            if isinstance(layer, Copy):
                value, index = real(RESULT), movement.copy_address(f, layer)
            else:
                value, index = (
                    real(Load(check.source)),
                    f.broadcast(source.shape, source.channels),
                )
        f.assign(f"flag_non_finite({value}, {f.operand(f.storage.pointer(flags))}, {index}, {size})")


def failed(f: FormulaWriter, check: Check) -> str:
    """Code for whether each row's sample failed the check."""
    flags, sample = f.operand(f.storage.pointer(f.storage.flags[check])), f.quotient(f.row(), _rows(f, check))
    if check.source is None:
        return f.assign(f"read_flag({flags}, {sample}, exists) != 0")
    source, size = f.operand(f.storage.pointer(check.source)), _elements(f, check.source, check)
    return f.assign(f"points_at_non_finite({flags}, {sample}, exists, {source}, {size})")


def _rows(f: FormulaWriter, check: Check) -> Dim:
    return product(f.shape[: f.split]) // check.samples


def _elements(f: FormulaWriter, name: str, check: Check) -> str:
    return f.size(product(f.storage.program.tensors[name].shape) // check.samples)
