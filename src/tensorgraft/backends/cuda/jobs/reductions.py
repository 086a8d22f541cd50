"""Reductions and global pools. Each has one tactic alone, since the order of a float sum depends on it."""

from tensorgraft.backends.cuda.arguments import Formula, Reduction, Tactic
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.codegen.function import FormulaWriter
from tensorgraft.backends.cuda.inlining import fits_a_tile
from tensorgraft.backends.cuda.jobs.job import next_power_of_2
from tensorgraft.backends.cuda.jobs.memory_bound import MemoryBound, ReductionArguments
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.scales import Affine, decoding
from tensorgraft.ir.expression import apply
from tensorgraft.ir.layer import Layer, Pool, Reduce
from tensorgraft.shapes.dim import Dim, evaluate, fixed, is_free, per_sample, product, shape_at

_WARP_TILE = 2048  # elements of whole rows. One warp loads them at once, and needs no barrier to add them
_LONG_ROW = 4096  # elements. Such rows are often few, so each gets a block, and many loads in flight
_SHORTEST_ASSUMED = 128  # a kernel for a free length has one tactic, and an example is often short


def _assumed(length: Dim) -> int:
    return length if isinstance(length, int) else max(per_sample(length), _SHORTEST_ASSUMED)


def is_global(storage: Storage, pool: Pool) -> bool:
    source, output = (storage.program.tensors[name] for name in (pool.input, pool.output))
    covers = not pool.window.padded and pool.window.size == source.image[1:3] and output.image[1:3] == (1, 1)
    return pool.whole or covers


def global_pool(storage: Storage, pool: Pool) -> MemoryBound:
    source = storage.program.tensors[pool.input]
    pixels = product(source.image[1:3])
    f = FormulaWriter(storage, source.shape, len(source.shape) - 1, exact=True)
    pointer, pitch, _ = storage.rows(pool.input)
    value, decode = f.load(pointer, f"row * {f.operand(pitch)} + channel"), decoding(source)
    if pool.kind == "average" and is_free(pixels):  # which no packed scale can hold
        value = f"{value} * (1.0 / {f.size(pixels)})"
    elif pool.kind == "average":
        decode = Affine(decode.scale / fixed(pixels), decode.offset)
    return _down_rows(
        storage, pool, f.returning(value), pixels, 1, "max" if pool.kind == "max" else "sum", decode
    )


def reduce(storage: Storage, layer: Reduce) -> MemoryBound:
    negated = layer.kind in ("min", "argmin")
    values = apply("Neg", layer.operand) if negated else layer.operand
    operand = epilogue.formula(storage, values, layer.shape, packed=storage.is_packed(layer.output))
    kind, result = layer.kind.replace("min", "max"), Affine(-1.0 if layer.kind == "min" else 1.0)
    length = product(layer.shape[axis] for axis in layer.axes)
    if layer.axes.stop < len(layer.shape):
        return _down_rows(
            storage, layer, operand, length, product(layer.shape[layer.axes.stop : -1]), kind, result
        )
    depth = min(next_power_of_2(_assumed(length)), 256)
    tactic = Tactic(
        min(1024 // depth, 256), 16 // storage.program.tensors[layer.output].dtype.itemsize, depth
    )
    if (fits_a_tile(length) and length > depth) or storage.inlining.access(layer).whole_rows:
        depth = next_power_of_2(_assumed(length))
        tactic = Tactic(
            min(max(_WARP_TILE // depth, 1), 32), tactic.columns, depth, warps=-(-depth // _WARP_TILE)
        )
    elif _assumed(length) >= _LONG_ROW:
        tactic = Tactic(1, tactic.columns, _LONG_ROW, warps=8)
    reduction = Reduction(operand, storage.size(length), 1, 1)
    return _job(storage, layer, "across_channels", reduction, kind, result, tactic, length)


def _down_rows(
    storage: Storage, layer: Layer, operand: Formula, length: Dim, inner: Dim, kind: str, result: Affine
) -> MemoryBound:
    itemsize = min((storage.program.tensors[name].dtype.itemsize for name in layer.reads), default=4)
    assumed = _assumed(length)
    # Long reductions have few outputs, so narrow tiles spread them over more SMs.
    line_bytes, warps = (32, 16) if assumed >= 2048 else (64, 8) if assumed >= 128 else (256, 4)
    width = storage.width(layer.output)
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
    length: Dim,
) -> MemoryBound:
    output = storage.program.tensors[layer.output]
    return MemoryBound(
        kernel=f"reductions.{kernel}",
        storage=storage,
        layers=(layer,),
        arguments=ReductionArguments(x, kind, epilogue.output(storage, layer, result)),
        rows=output.rows,
        workload=lambda at: (
            f"{kernel} {kind} of {evaluate(length, at)} > {output.dtype} {shape_at(output.shape[1:], at)}"
        ),
        choices=(tactic,),
        width=storage.width(layer.output),
        work=length,
    )
