"""Operators that make a tensor from sizes alone. With fixed sizes they are folded before lowering."""

import numpy as np
import onnx_ir as ir

from tensorgraft.ir.expression import RESULT, apply, count
from tensorgraft.ir.layer import Iota
from tensorgraft.ir.operators.program_builder import ProgramBuilder
from tensorgraft.ir.operators.table import lowers, sizes


@lowers("Range")
def count_up(builder: ProgramBuilder, node: ir.Node) -> None:
    """Whole numbers, between bounds that follow from the inputs' shapes."""
    (start,), (step,) = sizes(node, 0, "start"), sizes(node, 2, "step")
    scaled = RESULT if step == 1 else apply("Mul", RESULT, count(step))
    epilogue = scaled if start == 0 else apply("Add", scaled, count(start))
    builder.add(Iota(nodes=(str(node.name),), output=builder.write(node.outputs[0], (0,)), epilogue=epilogue))


@lowers("ConstantOfShape")
def fill(builder: ProgramBuilder, node: ir.Node) -> None:
    """A shape that follows from the inputs' shapes."""
    given = node.attributes.get_tensor("value")
    builder.fill(
        node, node.outputs[0], np.zeros((), np.float32) if given is None else given.numpy().reshape(())
    )
