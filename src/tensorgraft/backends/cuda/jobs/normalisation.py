"""Layer and RMS normalisation, alone or fused with a gather before it and a pointwise layer after it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from tensorgraft.backends.cuda.arguments import NormOperand, Number, Stored, Tactic
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.jobs.memory_bound import MemoryBound, NormalisationArguments
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.backends.scales import decoding
from tensorgraft.ir.expression import RESULT, Apply, Load, Result, loads
from tensorgraft.ir.layer import Copy, Layer, Lookup, Normalise, Pointwise, Resample
from tensorgraft.ir.passes.reshaping import keeps_order
from tensorgraft.ir.passes.rewriting import with_load_replaced
from tensorgraft.ir.tensor import FLOAT32
from tensorgraft.shapes.dim import (
    Dim,
    fixed,
    shape_at,
)

_BLOCK_ELEMENTS = 128 * 8  # one load by each thread
_MOST_HELD = 168  # values in one thread


class Normalisation(MemoryBound):
    """Each block holds whole rows in registers."""

    arguments: NormalisationArguments

    def grid(self, tactic: Tactic) -> Grid:
        return replace(super().grid(tactic), tiles_across=1)

    @property
    def in_place(self) -> list[tuple[Stored, Stored]]:
        layer, storage = self.layers[0], self.storage
        if isinstance(layer, Lookup):
            return []
        shape = storage.program.tensors[layer.output].shape
        whole = (name for name in layer.reads if storage.program.tensors[name].shape == shape)
        whole = (name for name in whole if name not in storage.inlined)
        alike = (name for name in whole if storage.is_packed(name) == storage.is_packed(layer.output))
        return [(storage.pointer(layer.output), storage.pointer(name)) for name in alike]


class GatherNormalisation(Normalisation):
    """A normalisation that gathers its rows, and so cannot run in place."""

    @property
    def in_place(self) -> list[tuple[Stored, Stored]]:
        return []

    @cached_property
    def traffic(self) -> Dim:
        move, layer = self.layers
        return self.storage.traffic([*move.reads, layer.output, *[move.output] * self.arguments.twice])


def normalise(
    storage: Storage, layer: Normalise, following: Pointwise | None = None, lookup: Lookup | None = None
) -> Normalisation:
    tensors = storage.program.tensors
    layers: tuple[Layer, ...] = (layer, following) if following else (layer,)
    tensor, width = tensors[layer.output], max(fixed(storage.width(each.output)) for each in layers)
    columns = _columns(tensor.features)
    parts, fewest_rows = -(-width // columns), max(_BLOCK_ELEMENTS // columns, 1)
    rows = with_load_replaced(layer.operand, lookup.output, lookup.epilogue) if lookup else layer.operand
    operand = epilogue.formula(storage, rows, tensor.shape, lookup, packed=storage.is_packed(layer.output))
    x = NormOperand(operand, tensor.features, parts, layer.centred, Number(float(layer.epsilon)))
    out, again = epilogue.output(storage, layer), None
    if following:
        of_result = replace(following, epilogue=with_load_replaced(following.epilogue, layer.output, RESULT))
        again = epilogue.output(storage, of_result, decoding(tensor))
    # More rows only give each thread more of the same places, so the order of the sums stays.
    vectors = len(out.epilogue.vectors) + (len(again.epilogue.vectors) if again else 0)
    choices = [
        Tactic(fewest_rows * n, columns, preload=preload)
        for preload in (True, False)
        for n in (1, 2, 4)
        if (n + preload * vectors) * parts * 8 <= _MOST_HELD or (n, preload) == (1, False)
    ]
    sources, results = (
        ", ".join(tensors[name].dtype.name for name in names)
        for names in ((lookup or layer).reads, [each.output for each in layers])
    )
    return Normalisation(
        kernel="normalisation.normalise",
        storage=storage,
        layers=(lookup, *layers) if lookup else layers,
        arguments=NormalisationArguments(x, out, again, again is not None),
        rows=tensor.rows,
        workload=lambda at: (
            f"{'layer' if layer.centred else 'rms'} norm {sources} > {results} "
            f"{shape_at(tensor.shape[1:], at)}"
        ),
        choices=tuple(choices),
        width=width,
        work=parts,
    )


def converted(jobs: Sequence[Job], target: Target) -> Iterator[Job]:
    """A normalisation, fused with the quantization or cast of its result."""
    if len(jobs) > 1 and (both := _with_following(jobs[0].storage, jobs[0].layers[0], jobs[1].layers[0])):
        yield both


def embedded(jobs: Sequence[Job], target: Target) -> Iterator[Job]:
    """An embedding lookup, fused with the normalisation that reads it."""
    storage = jobs[0].storage
    match [job.layers[0] for job in jobs]:
        case [Lookup() as lookup, Normalise(operand=Load()) as layer, *later]:
            program, name = storage.program, lookup.output
            private = program.readers[name] == [layer] and name not in (
                *program.outputs,
                *loads(layer.epilogue),
            )
            # Storing the rows must round nothing, not even a product that the next sum could absorb.
            scaled = isinstance(lookup.epilogue, Apply) and lookup.epilogue.operator != "Add"
            if private and not scaled and program.tensors[name].dtype == FLOAT32:
                yield normalise(storage, layer, lookup=lookup)
                if later and (both := _with_following(storage, layer, later[0], lookup)):
                    yield both


def _with_following(
    storage: Storage, layer: Layer, following: Layer, lookup: Lookup | None = None
) -> Normalisation | None:
    """Both in one kernel, if the second is a function of the first alone."""
    if not isinstance(layer, Normalise) or not isinstance(following, Pointwise):
        return None
    tensors = storage.program.tensors
    alone = (
        following.reads == (layer.output,) and tensors[following.output].shape == tensors[layer.output].shape
    )
    return (
        normalise(storage, layer, following, lookup)
        if alone and following.output not in storage.space_to_depth
        else None
    )


def gathered(jobs: Sequence[Job], target: Target) -> Iterator[Job]:
    """A reshape or row selection of floats, fused with the normalisation that reads it."""
    storage = jobs[0].storage
    match [job.layers[0] for job in jobs]:
        case [(Copy() | Resample()) as move, Normalise() as layer, *_]:
            pass
        case _:
            return
    program, sharing = storage.program, storage.aliases.buffers[move.output]
    source, moved, output = (program.tensors[name] for name in (move.input, move.output, layer.output))
    # Where an address divides the channel, this kernel would load one element at a time.
    plain = keeps_order(move) if isinstance(move, Copy) else move.selects and not (move.axes[-1] or move.fill)
    if not (plain and isinstance(move.epilogue, Result)) or source.dtype != moved.dtype or moved.encoding:
        return
    whole = all(program.tensors[name].channels == output.channels for name in sharing)
    alone = isinstance(layer.operand, Load) and layer.operand.tensor in sharing and not loads(layer.epilogue)
    if not (whole and alone) or moved.rows != output.rows or move.output in storage.space_to_depth:
        return
    others = {x.output for name in sharing for x in program.readers[name]} - {layer.output, *sharing}
    kept = bool(others) or move.output in storage.ports
    single, again = normalise(storage, layer), epilogue.output(storage, move)
    x, out = single.arguments.x, single.arguments.out
    if storage.width(move.output) > x.parts * single.choices[0].columns:
        return
    yield replace(
        GatherNormalisation(**vars(single)),
        layers=(move, layer),
        arguments=NormalisationArguments(
            x._replace(operand=again.epilogue), out, again if kept else None, kept
        ),
        workload=lambda at: f"{type(move).__name__.lower()}{', kept' * kept}, then {single.workload(at)}",
    )


def _columns(channels: int) -> int:
    """The channels in one part of a row: what a warp loads at once, or less if that wastes less."""
    if channels > 2048:  # all four warps share a row
        return _BLOCK_ELEMENTS
    sizes = [
        size for size in (256, 128, 64, 32) if channels <= 8 * size and size <= next_power_of_2(channels)
    ]
    return min(sizes, key=lambda size: -channels % size, default=32)
