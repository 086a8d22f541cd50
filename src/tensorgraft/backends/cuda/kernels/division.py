"""Dividing indices by sizes, which may be compiled in or passed at run time."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Axis


@triton.jit
def divide(number: tl.tensor, divisor: tl.tensor, reciprocal: tl.tensor = 0) -> tuple[tl.tensor, ...]:
    """The quotient and the remainder of a number that is not negative.

    A GPU has no integer division. The high word of a product by `reciprocal`, which is `(2**32 - 1) //
    divisor`, is the quotient or one less. If the host does not pass it, it is computed here.
    """
    if isinstance(divisor, tl.tensor):
        if not isinstance(reciprocal, tl.tensor):
            reciprocal = tl.cast(2**32 - 1, tl.uint32) // divisor.to(tl.uint32)
        wide, factor = tl.broadcast(number.to(tl.uint32), reciprocal.to(tl.uint32))
        quotient = tl.umulhi(wide, factor).to(tl.int32)
        remainder = number - quotient * divisor
        short = remainder >= divisor
        quotient, remainder = quotient + short.to(tl.int32), tl.where(short, remainder - divisor, remainder)
    else:
        quotient, remainder = number // divisor, number % divisor
    return quotient, remainder


@triton.jit
def pixel_of(row: tl.tensor, down: Axis, across: Axis) -> tuple[tl.tensor, ...]:
    """The image, the line and the column of a row of a window's output."""
    line, column = divide(row, across.steps, across.reciprocal)
    image, line = divide(line, down.steps, down.reciprocal)
    return image, line, column
