"""The native code of the thread pool, which runs a whole segment with the GIL released.

A job is a list of steps, and a step is one kernel over a grid that is cut into parts. Each thread takes the
parts of its own share, so that it meets the rows that it wrote in the step before, and then steals what is
left. A step ends when its parts are done, not when all threads have arrived, so a thread may come late or
leave at any time.

A kernel is `void(arguments, bases, first row, end row, first column, end column, scratch)`. Its argument `i`
is `bases[arguments[2 * i]] + arguments[2 * i + 1]`. Every field of every record here is a 64-bit integer.
"""

from collections.abc import Sequence
from enum import IntEnum

from tensorgraft.runtime.cpu.builder import I32, I64, Function, Int, Pointer, Value, Variable
from tensorgraft.runtime.cpu.isa import Isa

KERNEL_PARAMETERS = 7
Step = IntEnum("Step", "KERNEL ARGUMENTS ROWS COLUMNS ROW_PARTS COLUMN_PARTS", start=0)
# A job's record is followed by its bases. Its counters have a row for each thread, and one for parts done.
Job = IntEnum("Job", "STEPS COUNT THREADS COUNTERS PITCH SCRATCH SCRATCH_PITCH", start=0)
Base = IntEnum("Base", "ZERO WEIGHTS EXPANDED ARENA FAULT PORTS", start=0)
# The arguments of the `slices` kernel, which are followed by each base's bytes for a slice.
Slices = IntEnum("Slices", "STEPS COUNT BASES HEADER_BYTES ARENA_BYTES", start=0)


class Shared(IntEnum):
    """The pool's state. What idle threads spin on has a cache line to itself."""

    GENERATION = 0  # counts the jobs, and its low half is the futex
    JOB = 8  # the one that workers may join, or 0
    OWNED = 9
    INSIDE = 10  # workers that may be reading the job
    SLEEPERS = 11
    WORKERS = 12
    ARRIVED = 16  # calls, ever
    FINISHED = 17  # its low half is the futex of callers that wait
    SIZE = 24


_IDLE_SPINS = 8000  # a few hundred microseconds, which bridges the Python between two calls
_SPINS_TO_YIELD = 1024
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129  # private to the process
_EVERYONE = 2**31 - 1


def functions(isa: Isa) -> dict[str, tuple[str, str]]:
    """The symbol and the source of `run(pool, job, limit)`, `worker(pool)` and the kernel `slices`."""
    return {write.__name__[1:]: write(isa).source("pool") for write in (_run, _worker, _slices)}


def _run(isa: Isa) -> Function:
    """One caller at a time has the workers. The others run alone, and as many workers stand back.

    Callers beyond the limit wait their turn here, where no KeyboardInterrupt can leave the count wrong.
    """
    f = Function(3)
    pool, job = (f.pointer(address, I64) for address in f.parameters[:2])
    ticket, finished = _add(pool + Shared.ARRIVED, 1), Variable(_read(pool + Shared.FINISHED))
    for _ in f.while_(lambda: ticket - finished.value >= f.parameters[2]):
        _futex(isa, pool + Shared.FINISHED, _FUTEX_WAIT, finished.value)
        finished.value = _read(pool + Shared.FINISHED)
    owns = Variable(f.value(0))
    with f.if_(_field(job, Job.THREADS) > 1):
        owns.value = 1 - _atomic("xchg", pool + Shared.OWNED, 1)
    for together in f.branches(owns.value > 0):
        if not together:
            steps, count, scratch = (_field(job, field) for field in (Job.STEPS, Job.COUNT, Job.SCRATCH))
            _alone(f, steps, count, job + len(Job), scratch)
            continue
        counters = f.pointer(_field(job, Job.COUNTERS), I64)
        for index in f.range(0, (_field(job, Job.THREADS) + 1) * _field(job, Job.PITCH)):
            (counters + index).store(0)
        _atomic("xchg", pool + Shared.JOB, job.address())
        _add(pool + Shared.GENERATION, 1)
        with f.if_(_read(pool + Shared.SLEEPERS) > 0):
            _futex(isa, pool + Shared.GENERATION, _FUTEX_WAKE, _EVERYONE)
        _take_part(isa, pool, job, 0)
        _atomic("xchg", pool + Shared.JOB, 0)
        spins = Variable(f.value(0))
        for _ in f.while_(lambda: _read(pool + Shared.INSIDE) > 0):
            _pause(f, isa, spins)
        _atomic("xchg", pool + Shared.OWNED, 0)
    finished.value = _add(pool + Shared.FINISHED, 1) + 1
    with f.if_(_read(pool + Shared.ARRIVED) > finished.value):
        _futex(isa, pool + Shared.FINISHED, _FUTEX_WAKE, _EVERYONE)
    return f


def _worker(isa: Isa) -> Function:
    f = Function(1)
    pool = f.pointer(f.parameters[0], I64)
    thread, seen, spins = _add(pool + Shared.WORKERS, 1) + 1, Variable(f.value(0)), Variable(f.value(0))
    for _ in f.while_(lambda: thread > 0):
        for _ in f.while_(lambda: _read(pool + Shared.GENERATION).equals(seen.value)):
            _pause(f, isa, spins)
            with f.if_(spins.value > _IDLE_SPINS):
                _add(pool + Shared.SLEEPERS, 1)
                _futex(isa, pool + Shared.GENERATION, _FUTEX_WAIT, seen.value)
                _add(pool + Shared.SLEEPERS, -1)
        seen.value = _read(pool + Shared.GENERATION)
        _add(pool + Shared.INSIDE, 1)
        with f.if_((address := _read(pool + Shared.JOB)) > 0):
            job = f.pointer(address, I64)
            with f.if_(thread < _field(job, Job.THREADS)):
                _take_part(isa, pool, job, thread)
                spins.value = f.value(0)
        _add(pool + Shared.INSIDE, -1)
    return f


def _slices(isa: Isa) -> Function:
    """A kernel whose rows are slices of the batch. It runs every step on each, in an arena in its scratch."""
    f = Function(KERNEL_PARAMETERS)
    arguments, bases, own = (f.pointer(f.parameters[index], I64) for index in (0, 1, -1))
    steps, count, base_count, header_bytes, arena_bytes = (_field(arguments, field) for field in Slices)
    arena = own.address() + header_bytes
    for number in f.range(*f.parameters[2:4]):
        for base in f.range(0, base_count):
            (own + base).store(_field(bases, base) + number * _field(arguments, base + len(Slices)))
        (own + Base.ARENA).store(arena)
        _alone(f, steps, count, own, arena + arena_bytes)
    return f


def _alone(f: Function, steps: Value, count: Value, bases: Pointer, scratch: Value) -> None:
    for index in f.range(0, count):
        step = f.pointer(steps, I64) + index * len(Step)
        _call(step, bases, (0, _field(step, Step.ROWS), 0, _field(step, Step.COLUMNS)), scratch)


def _take_part(isa: Isa, pool: Pointer, job: Pointer, thread: Int) -> None:
    f = job.f
    steps, count, threads, address, pitch, scratch, scratch_pitch = (_field(job, field) for field in Job)
    counters, index, spins = f.pointer(address, I64), Variable(f.value(0)), Variable(f.value(0))

    def has_a_core() -> Value | bool:
        if isinstance(thread, int):
            return True
        return thread + _read(pool + Shared.ARRIVED) - _read(pool + Shared.FINISHED) <= threads

    for _ in f.while_(lambda: has_a_core() & (index.value < count)):
        step = f.pointer(steps, I64) + index.value * len(Step)
        rows, columns, row_parts, column_parts = (_field(step, field) for field in list(Step)[2:])
        parts, done, turn = (
            row_parts * column_parts,
            counters + threads * pitch + index.value,
            Variable(f.value(0)),
        )
        for _ in f.while_(lambda: (turn.value < threads) & (_read(done) < parts)):  # noqa: B023
            owner = (thread + turn.value) % threads
            first, end = ((parts * share + threads - 1) // threads for share in (owner, owner + 1))
            taken, part = counters + owner * pitch + index.value, Variable(end)
            with f.if_(first + _read(taken) < end):
                part.value = first + _add(taken, 1)
            for claimed in f.branches(part.value < end):
                if claimed:
                    row, column = part.value // column_parts, part.value % column_parts
                    bounds = [rows * (row + past) // row_parts for past in (0, 1)]
                    bounds += [columns * (column + past) // column_parts for past in (0, 1)]
                    _call(step, job + len(Job), bounds, scratch + scratch_pitch * thread)
                    _add(done, 1)
                else:
                    turn.value += 1
        for _ in f.while_(lambda: _read(done) < parts):  # noqa: B023
            _pause(f, isa, spins)
        index.value += 1


def _call(step: Pointer, bases: Pointer, bounds: Sequence[Int], scratch: Value) -> None:
    f = step.f
    kernel = f.pointer(_field(step, Step.KERNEL), I64)
    values = _field(step, Step.ARGUMENTS), bases.address(), *map(f.value, bounds), scratch
    with f.if_((f.value(bounds[0]) < bounds[1]) & (f.value(bounds[2]) < bounds[3])):
        f.line(f"call void {kernel.text}({', '.join(map(str, values))})")


def _pause(f: Function, isa: Isa, spins: Variable) -> None:
    """One turn of a spin. Now and then it yields, in case the thread that it waits for needs this core."""
    f.call(*(("llvm.x86.sse2.pause", []) if isa.is_x86 else ("llvm.aarch64.isb", ["i32 15"])), None)
    spins.value += 1
    with f.if_((spins.value % _SPINS_TO_YIELD).equals(0)):
        f.call("sched_yield", [], I32)


def _futex(isa: Isa, place: Pointer, operation: int, value: Int) -> None:
    f = place.f
    f.call("syscall", [*map(f.value, (202 if isa.is_x86 else 98, place.address(), operation, value, 0))], I64)


def _field(record: Pointer, field: Int) -> Value:
    return (record + field).load()


def _read(place: Pointer) -> Value:
    return place.f.emit(f"load atomic i64, {place} seq_cst, align 8", I64)


def _atomic(operation: str, place: Pointer, value: Int) -> Value:
    return place.f.emit(f"atomicrmw {operation} {place}, {place.f.value(value)} seq_cst", I64)


def _add(place: Pointer, amount: int) -> Value:
    return _atomic("add", place, amount)
