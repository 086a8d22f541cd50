"""A user's kernel for a custom operator."""

import inspect
from typing import Any, NamedTuple

import numpy as np

from tensorgraft.backends.cuda.arguments import Formula, Number, Source, Tactic
from tensorgraft.backends.cuda.codegen.custom import calling, literal
from tensorgraft.backends.cuda.jobs import opaque
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.custom.definition import CustomOp
from tensorgraft.errors import ModelError
from tensorgraft.graph import custom_nodes
from tensorgraft.ir.layer import Opaque
from tensorgraft.shapes.dim import Expr


class CustomArguments(NamedTuple):
    call: Formula


def custom(storage: Storage, layer: Opaque, operator: CustomOp) -> Job:
    blocks, given = operator.launched(
        custom_nodes.input_types(layer.node), custom_nodes.attributes(layer.node)
    )
    named = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    tactic = Tactic(1, 1, warps=named.pop("num_warps", 4), stages=named.pop("num_stages", 3))
    pointers = *opaque.inputs(storage, layer), *opaque.outputs(storage, layer)
    try:
        bound = inspect.signature(operator.kernel.fn).bind(*pointers, **named)
    except TypeError as error:
        raise ModelError(
            f"The kernel of {operator} does not take {len(pointers)} pointers, for its inputs and outputs, "
            f"and then {sorted(named)} from `launch`: {error}."
        ) from None
    operands: list[Any] = []
    texts = []
    for name, value in bound.arguments.items():
        if name not in named and value is not None:
            operands.append(value)
        elif not operator.is_constexpr(name) and _fits_32_bits(value):
            operands.append(Number(value))
        elif text := literal(value):
            texts.append(f"{name}={text}")
            continue
        else:
            raise ModelError(f"`launch` of {operator} gives {name}={value!r:.40}; give a number or a string.")
        texts.append(f"{name}=operands[{len(operands) - 1}]")
    call = Formula(Source(calling(operator.kernel, texts)), (), tuple(operands), supplied=False)
    return opaque.job(storage, layer, "custom.custom", CustomArguments(call), blocks, tactic)


def _fits_32_bits(value: Any) -> bool:
    return isinstance(value, Expr | float) or (type(value) is int and abs(value) < 2**31)
