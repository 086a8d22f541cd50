"""Reductions and global pools. Each has one tactic alone, since the order of a float sum depends on it."""

import math

from tensorgraft.backends.cuda.arguments import Formula, Number, Reduction, Tactic
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.codegen.function import FormulaWriter
from tensorgraft.backends.cuda.jobs.job import next_power_of_2
from tensorgraft.backends.cuda.jobs.memory_bound import MemoryBound, ReductionArguments
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.scales import Affine, decoding
from tensorgraft.ir.expression import apply
from tensorgraft.ir.layer import Layer, Pool, Reduce
from tensorgraft.ir.size import Size

_TYPICAL_LENGTH = 256  # stands in for the real one in a flexible kernel, whose tactic cannot depend on it


def _assumed(storage: Storage, length: int) -> int:
    return _TYPICAL_LENGTH if isinstance(storage.size(length), Number) else length


def is_global(storage: Storage, pool: Pool) -> bool:
    source, output = (storage.program.tensors[name] for name in (pool.input, pool.output))
    return not pool.window.padded and pool.window.size == source.image[1:3] and output.image[1:3] == (1, 1)


def global_pool(storage: Storage, pool: Pool) -> MemoryBound:
    source, pixels = storage.program.tensors[pool.input], pool.window.taps
    f = FormulaWriter(storage, source.shape, len(source.shape) - 1, exact=True)
    pointer, pitch, _ = storage.rows(pool.input)
    value, decode = f.load(pointer, f"row * {f.operand(pitch)} + channel"), decoding(source)
    if pool.kind == "average" and isinstance(pixels, Size):  # which no packed scale can hold
        value = f"{value} * (1.0 / {f.size(pixels)})"
    elif pool.kind == "average":
        decode = Affine(decode.scale / pixels, decode.offset)
    return _down_rows(
        storage, pool, f.returning(value), pixels, 1, "max" if pool.kind == "max" else "sum", decode
    )


def reduce(storage: Storage, layer: Reduce) -> MemoryBound:
    negated = layer.kind in ("min", "argmin")
    operand = epilogue.formula(
        storage, apply("Neg", layer.operand) if negated else layer.operand, layer.shape
    )
    kind, result = layer.kind.replace("min", "max"), Affine(-1.0 if layer.kind == "min" else 1.0)
    length = math.prod(layer.shape[axis] for axis in layer.axes)
    if layer.axes.stop < len(layer.shape):
        return _down_rows(
            storage, layer, operand, length, math.prod(layer.shape[layer.axes.stop : -1]), kind, result
        )
    depth = min(next_power_of_2(_assumed(storage, length)), 256)
    tactic = Tactic(
        min(1024 // depth, 256), 16 // storage.program.tensors[layer.output].dtype.itemsize, depth
    )
    reduction = Reduction(operand, storage.size(length), 1, 1)
    return _job(storage, layer, "across_channels", reduction, kind, result, tactic, length)


def _down_rows(
    storage: Storage, layer: Layer, operand: Formula, length: int, inner: int, kind: str, result: Affine
) -> MemoryBound:
    itemsize = min(storage.program.tensors[name].dtype.itemsize for name in layer.reads)
    assumed = _assumed(storage, length)
    # Long reductions have few outputs, so narrow tiles spread them over more SMs.
    line_bytes, warps = (32, 16) if assumed >= 2048 else (64, 8) if assumed >= 128 else (256, 4)
    width = storage.channel_size(layer.output, storage.width(layer.output))
    columns = min(line_bytes // itemsize, next_power_of_2(width) if isinstance(width, int) else 32)
    lines = min(32 * warps * 16 // (columns * itemsize), 32 * warps)
    depth = min(lines, next_power_of_2(-(-assumed // 4)))
    reduction = Reduction(operand, storage.size(length), storage.size(inner), min(-(-assumed // depth), 8))
    tactic = Tactic(lines // depth, columns, depth, warps)
    return _job(storage, layer, "down_rows", reduction, kind, result, tactic, length)


def _job(
    storage: Storage,
    layer: Layer,
    kernel: str,
    x: Reduction,
    kind: str,
    result: Affine,
    tactic: Tactic,
    length: int,
) -> MemoryBound:
    output = storage.program.tensors[layer.output]
    return MemoryBound(
        kernel=f"reductions.{kernel}",
        storage=storage,
        layers=(layer,),
        arguments=ReductionArguments(x, kind, epilogue.output(storage, layer, result)),
        rows=storage.size(output.rows),
        workload=f"{kernel} {kind} of {length} > {output.dtype} {output.shape[1:]}",
        choices=(tactic,),
        width=storage.width(layer.output),
        work=length,
    )
