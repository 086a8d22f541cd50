"""How a program's tensors lie in host memory: dense and channels-last, unless they share a buffer's rows."""

from dataclasses import replace
from functools import reduce

from tensorgraft.backends import aliases
from tensorgraft.backends.concat_layout import with_concats_in_place
from tensorgraft.backends.non_finite import find_checks, with_flags
from tensorgraft.ir.layer import Copy
from tensorgraft.ir.passes.reshaping import only_reshapes
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import unused_name
from tensorgraft.ir.verify import verified
from tensorgraft.runtime.cpu.isa import Isa
from tensorgraft.shapes.dim import Dim, maximum, usual

_WIDE = 16  # channels. A layer of fewer is slow to put NaN back, and a copy is not


def _without_output_reshapes(program: Program) -> Program:
    """An output that only reshapes a wide tensor has its bytes, so that tensor is written in its place."""
    for name in program.outputs:
        copy, ports = program.writer.get(name), (*program.inputs, *program.outputs)
        if not isinstance(copy, Copy) or not only_reshapes(copy) or program.readers[name]:
            continue
        source, output = program.tensors[copy.input], program.tensors[name]
        alike = source.dtype == output.dtype and not (source.encoding or output.encoding)
        if alike and usual(source.channels) >= _WIDE and copy.input not in ports and ports.count(name) == 1:
            program = replace(
                program,
                tensors={each: tensor for each, tensor in program.tensors.items() if each != name},
                layers=tuple(layer for layer in program.layers if layer is not copy),
                outputs=tuple(copy.input if each == name else each for each in program.outputs),
            )
    return program


class Storage:
    def __init__(self, program: Program, isa: Isa) -> None:
        program = verified(
            with_concats_in_place(_without_output_reshapes(program)), "laying out concatenations"
        )
        checks = find_checks(program)
        # For each check for NaN and infinity, the tensor of its flags.
        self.flags = {check: unused_name(f"flags {n}", program.tensors) for n, check in enumerate(checks)}
        self.program = with_flags(program, self.flags, cleared=checks)
        self.tensors, self.isa = self.program.tensors, isa
        self.ports = (*program.inputs, *program.outputs)
        self.aliases = aliases.find(self.program, apart=self.ports)

    def buffer(self, name: str) -> tuple[str, int]:
        """The name of the buffer that holds the tensor, and its first channel there."""
        members = self.aliases.buffers[name]
        return next(iter(members)), members[name]

    def pitch(self, name: str) -> Dim:
        """The elements in a row of that buffer."""
        members = self.aliases.buffers[name].items()
        return reduce(maximum, (start + self.tensors[member].channels for member, start in members))

    def buffer_bytes(self, name: str) -> Dim:
        return self.tensors[name].rows * self.pitch(name) * self.tensors[name].dtype.itemsize
