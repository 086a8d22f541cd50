"""The one table of what kind of thing each standard operator is. Passes ask it, and keep no lists."""

from enum import Flag, auto

import onnx_ir as ir

from tensorgraft.graph.nodes import standard_op


class Trait(Flag):
    ELEMENTWISE = auto()  # its inputs broadcast to its output, each element of which needs only its own
    COMPARES = auto()
    RESHAPES = auto()  # its output has the first input's elements in the same order
    MOVES = auto()  # each element of its outputs is one of its first input
    WINDOWED = auto()  # it slides a window over an image, with the attributes of Conv
    POOLS = auto()
    RANDOM = auto()
    RECURRENT = auto()


_COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
_RESHAPES = "Flatten Identity Reshape Squeeze Unsqueeze"
_POOLS = "AveragePool LpPool MaxPool"
_OPERATORS = {
    Trait.ELEMENTWISE: f"""{_COMPARISONS} Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd
        BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Erf Exp Floor Gelu HardSigmoid
        HardSwish IsInf IsNaN LeakyRelu Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu
        Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where
        Xor""",
    Trait.COMPARES: _COMPARISONS,
    Trait.RESHAPES: _RESHAPES,
    Trait.MOVES: f"{_RESHAPES} Expand Gather GatherElements Slice Split Tile Transpose",
    Trait.WINDOWED: f"{_POOLS} Conv ConvInteger QLinearConv",
    Trait.POOLS: _POOLS,
    Trait.RECURRENT: "GRU LSTM RNN",
    Trait.RANDOM: """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike""",
}
# The first of the inputs that hold only sizes, places, axes or a type. Those after it do too, but for
# Pad's fill.
_FIRST_SIZE_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "EyeLike", "Range", "Shape", "Size"), 0),
    "CastLike": 1,
    **dict.fromkeys(
        ("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"), 1
    ),
}


def operators(trait: Trait) -> frozenset[str]:
    """The operators that have any of these traits."""
    return frozenset(name for each in trait for name in _OPERATORS[each].split())


_TRAITS = {trait: operators(trait) for trait in Trait}


def has(node: ir.Node | None, trait: Trait) -> bool:
    """Whether the node is a standard operator with any of these traits."""
    return any(standard_op(node) in _TRAITS[each] for each in trait)


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose elements the node computes with or moves."""
    op = standard_op(node) or ""
    fill = node.inputs[2:3] if op == "Pad" else ()
    return [value for value in (*node.inputs[: _FIRST_SIZE_INPUT.get(op)], *fill) if value]
