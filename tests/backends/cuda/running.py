"""Running plans, on the interpreter or on a GPU."""

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.assembly import assemble, kernel_key
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.variant import Spec, Variant
from tensorgraft.shapes.dim import BATCH


def run(plan, inputs, device):
    names = {-1 - index: text for index, text in enumerate(plan.formulas) if text in plan.symbols}

    def specs(ports):
        return tuple(
            Spec(port.name, tuple(names.get(d, "?") if d < 0 else d for d in port.shape), port.dtype)
            for port in ports
        )

    built = [(plan.target, Variant(specs(plan.inputs), (plan,)), None)]
    with Engine(None, resolve(device), specs(plan.inputs), specs(plan.outputs), built) as engine:
        return list(engine.run(tuple(inputs)).values())


def answer(route, inputs, device):
    """What these jobs give with these tactics."""
    target = targets.find(resolve(device).target)
    compiled = compile_all((job.description(tactic) for job, tactic in route), target)
    kernels = {kernel_key(text): kernel for text, kernel in compiled.items()}
    return run(
        assemble(route[0][0].storage, [({BATCH: len(inputs[0])}, route)], kernels, target.name),
        inputs,
        device,
    )
