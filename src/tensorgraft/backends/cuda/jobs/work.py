"""What a plan records of each job, for profiles."""

from collections.abc import Callable

from tensorgraft.backends.cuda.arguments import Packed, Tactic, pointers
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.runtime.plan import Work
from tensorgraft.shapes.dim import Dim, Values


def tiling(tactic: Tactic) -> str:
    return f"{tactic.rows}x{tactic.columns}x{tactic.depth} w{tactic.warps} s{tactic.stages}"


def work(job: Job, tactic: Tactic, at: Values, sizes: Callable[[Dim], int]) -> Work:
    program = job.storage.program
    tiles = tiling(tactic)
    writes = tuple(layer.output for layer in job.layers)
    largest = max(job.layers, key=program.macs)
    if not program.macs(largest):  # of a table, such a job reads no more than it writes
        return Work(job.workload(at), tiles, writes, sizes(job.traffic))
    dtype = program.tensors[largest.reads[0]].dtype
    return Work(
        job.workload(at),
        tiles,
        writes,
        sizes(job.traffic),
        weight_bytes=sum(
            leaf.array.nbytes for leaf in set(pointers(job.arguments)) if isinstance(leaf, Packed)
        ),
        macs=sizes(sum(map(program.symbolic_macs, job.layers))),
        factors="tf32" if dtype == FLOAT32 and program.tf32 else dtype.name,
    )
