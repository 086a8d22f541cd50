"""A variant, loaded on a device."""

from collections.abc import Callable, Sequence
from functools import partial

from tensorgraft.runtime.engine.call import Call
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.executor import Executor
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.variant import HostModel, Variant


class Runner:
    def __init__(self, variant: Variant, outputs: Sequence[str], resources: Resources) -> None:
        self.used = 0.0  # when it last served a call
        self.variant = variant
        self.steps = [
            resources.executor(step) if isinstance(step, Plan) else _host_step(step) for step in variant.steps
        ]
        reads = [
            [port.name for port in step.inputs] if isinstance(step, Plan) else step.inputs
            for step in variant.steps
        ]
        last_read = {
            name: index for index, names in enumerate(reads) for name in names if name not in outputs
        }
        self._spent = [[name for name in names if last_read.get(name) == i] for i, names in enumerate(reads)]
        on_host = {name for step in variant.steps if isinstance(step, HostModel) for name in step.inputs}
        self.read_only_on_device = last_read.keys() - on_host

    @property
    def only_executor(self) -> Executor | None:
        """The one plan that is the whole variant, if it is so."""
        match self.steps:
            case [Executor() as executor]:
                return executor
        return None

    def run(self, call: Call) -> None:
        spent: Sequence[str] = ()
        symbols = self.variant.symbols(call.shapes)
        for step, built, last_reads in zip(self.steps, self.variant.steps, self._spent, strict=True):
            call.forget(spent)
            if isinstance(step, Executor):
                call.launch(step, symbols)
            else:
                step(call)
            if isinstance(built, HostModel):
                symbols |= call.read_back(built.sizes)
            spent = last_reads


def _host_step(model: HostModel) -> Callable[[Call], None]:
    if model.crops:
        return lambda call: call.crop(model.crops)
    from tensorgraft.runtime import host  # an engine that is all GPU never pays for this import

    run = partial(host.run, host.session(model), outputs=model.outputs)

    def step(call: Call) -> None:
        results = run({name: call.host(name) for name in model.inputs})
        call.store(zip(model.outputs, results, strict=True))

    return step
