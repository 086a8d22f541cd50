"""Takes an image's mean before a widening 1x1 convolution, where only another such reads that mean.

In squeeze-and-excitation after a bottleneck, the gate is then known before the wide tensor is computed, and
scaling it can be that convolution's epilogue.
"""

from dataclasses import replace

from tensorgraft.ir.expression import Result, loads
from tensorgraft.ir.layer import Conv, Pool
from tensorgraft.ir.passes.rewriting import multiplied
from tensorgraft.ir.program import Program


def with_means_taken_early(program: Program) -> Program:
    """The program itself if there are none. Otherwise its layers are yet to be fused again."""
    tensors, writer = dict(program.tensors), dict(program.writer)
    for pool in program.layers:
        if not isinstance(pool, Pool) or not _is_mean(program, pool):
            continue
        match writer.get(pool.input), program.readers[pool.output]:
            case Conv() as first, [Conv() as second] if first.is_product and second.is_product:
                wide, narrow = (tensors[name] for name in (first.output, first.input))
                linear = isinstance(first.epilogue, Result) and pool.output not in loads(second.epilogue)
                alike = (
                    wide.dtype == narrow.dtype == tensors[pool.output].dtype
                    and wide.image[:3] == narrow.image[:3]
                )
                if (
                    linear
                    and alike
                    and narrow.features < wide.features
                    and (both := multiplied(first, second))
                ):
                    writer[pool.output], writer[second.output] = replace(pool, input=first.input), both
                    mean = tensors[pool.output]
                    tensors[pool.output] = replace(
                        mean, shape=(*mean.shape[:-1], narrow.channels), origin=None
                    )
    if writer == program.writer:
        return program
    return replace(program, tensors=tensors, layers=tuple(writer.values()))


def _is_mean(program: Program, pool: Pool) -> bool:
    whole = pool.whole or (
        not pool.window.padded and pool.window.size == program.tensors[pool.input].image[1:3]
    )
    inner = pool.output not in program.outputs
    return whole and inner and pool.kind == "average" and isinstance(pool.epilogue, Result)
