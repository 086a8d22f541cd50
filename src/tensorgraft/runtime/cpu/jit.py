"""LLVM, through llvmlite: from IR to object code, and from object code to addresses."""

import functools
import threading
from collections.abc import Mapping

import llvmlite.binding as llvm

from tensorgraft.runtime import fork
from tensorgraft.runtime.cpu.isa import Isa

_REMEMBERED = 4096  # kernels, of a few kilobytes each
_compiling = fork.safe(threading.Lock())  # a target machine is not for two threads at once


def target_machine(isa: Isa) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{name}" for name in sorted(isa.features))
    return llvm.Target.from_triple(isa.triple).create_target_machine(
        isa.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _compiler(isa: Isa) -> tuple[llvm.TargetMachine, llvm.PipelineTuningOptions]:
    return target_machine(isa), llvm.PipelineTuningOptions()


def optimised(source: str, isa: Isa) -> llvm.ModuleRef:
    """The kernels are vectorised and unrolled as they are written, so few passes have anything to do."""
    machine, options = _compiler(isa)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = isa.triple, str(machine.target_data)
    module.verify()  # the code generator would abort the process
    passes = llvm.ModulePassManager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_dead_code_elimination_pass()
    passes.run(module, llvm.PassBuilder(machine, options))
    return module


@functools.lru_cache(_REMEMBERED)
def compiled(source: str, isa: Isa) -> bytes:
    """An ELF object file."""
    with fork.postponed(), _compiling:
        return bytes(_compiler(isa)[0].emit_object(optimised(source, isa)))


class Library:
    """Object files, each by its function's name, in executable memory that is freed with this.

    JITLink maps each object in one piece. MCJIT may put code over 2 GiB from its constants, and then aborts.
    """

    def __init__(self, objects: Mapping[str, bytes], isa: Isa) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for function, code in objects.items():
            builder.add_object_img(code).export_symbol(function)
        with fork.postponed():
            self._linker = llvm.create_lljit_compiler(_compiler(isa)[0], use_jit_link=True)
            self._linked = builder.link(self._linker, "kernels")

    def address(self, function: str) -> int:
        return int(self._linked[function])
