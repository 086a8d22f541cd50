"""The launch of a user's kernel."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Formula, Run, Tactic
from tensorgraft.backends.cuda.kernels.tiles import await_inputs


@triton.jit
def custom(call: Formula, rows: tl.tensor, tactic: Tactic, run: Run) -> None:
    await_inputs(run)
    call.function(call.operands)
