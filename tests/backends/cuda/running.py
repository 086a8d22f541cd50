"""Running plans, on the interpreter or on a GPU."""

from tensorgraft.engine.engine import Engine
from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.variant import BATCH, Spec, Variant


def run(plan, inputs, device):
    def specs(ports):
        return tuple(Spec(port.name, (BATCH, *port.shape[1:]), port.dtype) for port in ports)

    built = [(plan.target, Variant(specs(plan.inputs), (plan,)), None)]
    with Engine(None, resolve(device), specs(plan.inputs), specs(plan.outputs), built) as engine:
        return list(engine.run(tuple(inputs)).values())
