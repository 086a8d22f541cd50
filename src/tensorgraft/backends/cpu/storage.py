"""How a program's tensors lie in host memory: dense and channels-last, unless they share a buffer's rows."""

from functools import reduce

from tensorgraft.backends import aliases
from tensorgraft.backends.concat_layout import with_concats_in_place
from tensorgraft.backends.non_finite import find_checks, with_flags
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import unused_name
from tensorgraft.ir.verify import verified
from tensorgraft.runtime.cpu.isa import Isa
from tensorgraft.shapes.dim import Dim, maximum


class Storage:
    def __init__(self, program: Program, isa: Isa) -> None:
        program = verified(with_concats_in_place(program), "laying out concatenations")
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
